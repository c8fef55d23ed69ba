-- Gives the follower's record and the time. With a new record, it first replaces one that has the expected version.
local expected, new, record = ARGV[1], ARGV[2], redis.pcall('GET', KEYS[1])
record = type(record) == 'string' and record or ''
if new ~= '' and record:sub(1, 16) == expected then
  -- After a first write, a script may go on writing on a server that is full.
  redis.call('UNLINK', KEYS[1])
  redis.call('SET', KEYS[1], new)
  record = new
end
return {record, now()}
