-- Gives an entry `ttl` more milliseconds, or no expiry for 0. The backup still outlives it by as much.
-- With `max_age`, it only extends a value's TTL, and not past that age. A provisional entry is left alone.
local function set_ttl(entry, backup, ttl, max_age)
  local header = redis.pcall('GETRANGE', entry, 0, HEADER - 1)
  if type(header) ~= 'string' or #header < HEADER or header:byte(1) < 1 or header:byte(1) > 2 or header:byte(2) >= 128 then
    return 0
  end
  local time = now()
  local written, expiry = struct.unpack('>I6I6', header, TIMES + 1)
  if max_age > 0 then
    ttl = math.min(ttl, written + max_age - time)
    if header:byte(3) == 1 or expiry == 0 or ttl <= 0 or time + ttl <= expiry then
      return 0
    end
  end

  local backup_left = redis.call('PTTL', backup)
  local lead = math.max(backup_left - redis.call('PTTL', entry), 0)
  redis.call('SETRANGE', entry, TIMES + 6, struct.pack('>I6', ttl > 0 and time + ttl or 0))
  if ttl == 0 then
    redis.call('PERSIST', entry)
  else
    redis.call('PEXPIRE', entry, string.format('%.0f', ttl))
    if backup_left > 0 then
      redis.call('PEXPIRE', backup, string.format('%.0f', ttl + lead))
    end
  end
  if max_age == 0 then
    announce('e', entry)
  end
  return 1
end

local answers = {}
for call = 1, CALLS do
  local ttl, max_age = arguments(call)
  answers[call] = set_ttl(key(1, call), key(2, call), tonumber(ttl), tonumber(max_age))
end
return answers
