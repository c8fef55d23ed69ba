-- Looks at the entry once more, and takes the lock if nobody holds it.
-- Flags: `l` looks at the entry, `w` will wait, `r` respects a cooldown, and `s` takes the lock from its holder.
local entry, lock = KEYS[1], KEYS[2]
local name, lease, rejected, flags = ARGV[1], ARGV[2], ARGV[3], ARGV[4]

if flags:find('l') then
  local value = redis.pcall('GET', entry)
  if type(value) == 'string' and value:sub(1, HEADER) ~= rejected then
    return {'found', value}
  end
end

local holder = not flags:find('s') and redis.pcall('GET', lock)
if type(holder) == 'string' then
  local left = redis.call('PTTL', lock)
  -- Anything else at the key is garbage, and is overwritten.
  if left >= 0 and holder == 'resting' and flags:find('r') then
    return {'cooling', left}
  elseif left >= 0 and #holder >= TOKEN and holder:find('^%x+%+?$') then
    -- The mark asks the holder for a wake-up, which most locks never need.
    if flags:find('w') and #holder == TOKEN then
      redis.pcall('APPEND', lock, '+')
    end
    return {'held', left}
  end
end

-- With Redis's own nonce in it, a second run cannot restore a token that an eviction revoked.
local time = redis.call('TIME')
local token = name .. string.format('%010d%06d', time[1], time[2])
redis.call('SET', lock, token, 'PX', lease)
return {'granted', token}
