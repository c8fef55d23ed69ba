-- Raises or lowers one writer's share of a fence, and removes the other keys. While a fence stands, its entry is not
-- stored and its tag gets no token. The fence holds the ids of its writers, one after another.
local fence = KEYS[1]
local channel, message, writer, ttl = ARGV[1], ARGV[2], ARGV[3], ARGV[4]

if #KEYS > 1 then
  redis.call('UNLINK', unpack(KEYS, 2))
  redis.pcall('PUBLISH', channel, message)
end

local writers = redis.call('PTTL', fence) > 0 and redis.pcall('GET', fence)
if type(writers) ~= 'string' then
  writers = ''
end
if ttl ~= '0' then
  -- A later writer leaves the expiry alone, or steady writes would keep a dead writer's share for ever.
  if writers == '' then
    redis.pcall('SET', fence, writer, 'PX', ttl)
  else
    redis.pcall('APPEND', fence, writer)
  end
  return 1
end

local others, shares = writers:gsub(writer, '', 1)
if others == '' then
  redis.call('UNLINK', fence)
else
  redis.pcall('SET', fence, others, 'KEEPTTL')
end
return shares
