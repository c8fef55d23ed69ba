-- Frees a lock without storing. With a cooldown, reloads hold off for that long.
local lock, token, cooldown, channel, message = KEYS[1], ARGV[1], ARGV[2], ARGV[3], ARGV[4]

local holder = redis.pcall('GET', lock)
if type(holder) == 'string' and holder:sub(1, #token) == token then
  redis.call('UNLINK', lock)
  if cooldown ~= '0' then
    redis.call('SET', lock, 'resting', 'PX', cooldown)
  end
  if #holder > TOKEN then
    redis.pcall('PUBLISH', channel, message)
  end
end
