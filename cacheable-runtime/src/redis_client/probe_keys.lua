-- Removes the keys, and says how many there were. With an argument, it then sets each for a short time.
-- After a first write, a script may go on writing on a server that is full.
local count = redis.call('UNLINK', unpack(KEYS))
for index = 1, ARGV[1] and #KEYS or 0 do
  redis.call('SET', KEYS[index], '', 'PX', 60000)
end
return count
