-- Removes an entry only if it is still the one with this write id.
local write_id, channel, message = ARGV[1], ARGV[2], ARGV[3]

if redis.pcall('GETRANGE', KEYS[1], WRITE_ID, WRITE_ID + 7) ~= write_id then
  return 0
end
redis.call('UNLINK', KEYS[1], KEYS[2])
redis.pcall('PUBLISH', channel, message)
return 1
