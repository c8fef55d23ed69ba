-- Stores a value if its token still holds the lock and no fence stands, and frees the lock.
local entry, backup, lock, fence = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local token, value, channel, message = ARGV[1], ARGV[2], ARGV[5], ARGV[6]
local ttl, fallback, is_put = tonumber(ARGV[3]), tonumber(ARGV[4]), ARGV[7] == '1'

local holder = redis.pcall('GET', lock)
local holds = type(holder) == 'string' and holder:sub(1, TOKEN) == token
-- A put that lost its lock cannot know whose value is newer, so it leaves none.
if not holds and not is_put then
  return 0
end

redis.call('UNLINK', entry, backup, lock)
holds = holds and redis.call('PTTL', fence) <= 0
if holds and value ~= '' then
  local written = now()
  value = value:sub(1, TIMES) .. struct.pack('>I6I6', written, ttl > 0 and written + ttl or 0) .. value:sub(HEADER + 1)
  local function set(key, extra)
    if ttl > 0 then
      redis.call('SET', key, value, 'PX', string.format('%.0f', ttl + extra))
    else
      redis.call('SET', key, value)
    end
  end
  set(entry, 0)
  if fallback > 0 then
    set(backup, fallback)
  end
end
if is_put or #holder > TOKEN then
  redis.pcall('PUBLISH', channel, message)
end
return holds and 1 or 0
