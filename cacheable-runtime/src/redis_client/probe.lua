-- Gives the time. It fails on a server that would refuse an eviction, but not on one that is only full.
-- With an argument, it also tries what else every load needs.
redis.call('UNLINK', KEYS[1])
if ARGV[1] then
  redis.call('MGET', KEYS[1])
  redis.call('PTTL', KEYS[1])
  redis.sha1hex(struct.pack('>I6', bit.band(1, 1)))
end
return redis.call('TIME')
