-- Gives an entry `life` more milliseconds, or no expiry for 0. The backup keeps its lead.
-- With `oldest`, it only lengthens a value's life, and not past that age.
local primary, backup = KEYS[1], KEYS[2]
local life, oldest, channel, message = tonumber(ARGV[1]), tonumber(ARGV[2]), ARGV[3], ARGV[4]

local header = redis.pcall('GETRANGE', primary, 0, 35)
if type(header) ~= 'string' or #header < 36 or header:byte(1) ~= 1 then
  return 0
end
local time = now()
local written, expiry = struct.unpack('>I6I6', header, 25)
if oldest > 0 then
  life = math.min(life, written + oldest - time)
  if header:byte(3) == 1 or expiry == 0 or life <= 0 or time + life <= expiry then
    return 0
  end
end

local backup_left = redis.call('PTTL', backup)
local lead = math.max(backup_left - redis.call('PTTL', primary), 0)
redis.call('SETRANGE', primary, 30, struct.pack('>I6', life > 0 and time + life or 0))
if life == 0 then
  redis.call('PERSIST', primary)
else
  redis.call('PEXPIRE', primary, string.format('%.0f', life))
  if backup_left > 0 then
    redis.call('PEXPIRE', backup, string.format('%.0f', life + lead))
  end
end
if oldest == 0 then
  redis.pcall('PUBLISH', channel, message)
end
return 1
