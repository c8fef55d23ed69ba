-- Returns a tag's token, and makes the tag last at least `ttl`, or for ever for 0.
-- A missing tag takes the token offered, if there is one.
local tag, fence, offered, ttl = KEYS[1], KEYS[2], ARGV[1], ARGV[2]

local token = redis.pcall('GET', tag)
if type(token) ~= 'string' or #token ~= 16 or token:find('%X') then
  if offered == '' then
    return false
  elseif redis.call('PTTL', fence) > 0 then
    -- It is not kept, so no reader will accept the entry that carries it.
    return offered
  end
  -- Redis's own nonce keeps a second run from restoring an evicted token.
  local time = redis.call('TIME')
  token = redis.sha1hex(offered .. time[1] .. time[2]):sub(1, 16)
  redis.call('SET', tag, token, 'PX', ttl)
elseif ttl == '0' then
  redis.call('PERSIST', tag)
else
  local left = redis.call('PTTL', tag)
  if left >= 0 and left < tonumber(ttl) then
    redis.call('PEXPIRE', tag, ttl)
  end
end
return token
