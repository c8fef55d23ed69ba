-- Sets the mode of all processes, or removes it. After a first write, a script may go on writing on a server that is full.
redis.call('UNLINK', KEYS[1])
if ARGV[1] ~= '' then
  redis.call('SET', KEYS[1], ARGV[1])
end
