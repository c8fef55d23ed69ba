-- For `replica_lag`, in front of a grouped script. Adds a mark to each key of the last column, for the time that is the
-- last argument. Such a key holds the ends of its last 8 marks. The script behind this one does not see those keys.
for index = #KEYS - ARGV[1] + 1, #KEYS do
  local earlier = redis.pcall('GETRANGE', KEYS[index], -7 * 6, -1)
  earlier = type(earlier) == 'string' and #earlier % 6 == 0 and earlier or ''
  -- After a first write, a script may go on writing on a server that is full.
  redis.call('UNLINK', KEYS[index])
  redis.call('SET', KEYS[index], earlier .. struct.pack('>I6', now() + ARGV[#ARGV]), 'PX', ARGV[#ARGV])
end
local KEYS = {unpack(KEYS, 1, #KEYS - ARGV[1])}
