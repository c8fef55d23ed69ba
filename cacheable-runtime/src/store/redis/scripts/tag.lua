-- Returns a tag's token, and makes the tag last at least `ttl`, or for ever for 0.
-- A missing tag takes the token offered, if there is one. The keys are the tag and its hold.
-- A `!` after the token tells of a hold.
local tags_and_holds, answers, nonce = read(1, 2), {}, nil
-- What this run knows of each tag, since many calls can name the same one.
local tokens, lives = {}, {}

local function extend(tag, ttl)
  local left = lives[tag] or redis.call('PTTL', tag)
  if left >= 0 and ttl == '0' then
    redis.call('PERSIST', tag)
    left = -1
  elseif left >= 0 and left < tonumber(ttl) then
    redis.call('PEXPIRE', tag, ttl)
    left = tonumber(ttl)
  end
  lives[tag] = left
end

for call = 1, CALLS do
  local tag, offered, ttl = key(1, call), arguments(call)
  local token = tokens[tag] or tags_and_holds[call]
  if tokens[tag] or (token and #token == 16 and not token:find('%X')) then
    tokens[tag] = token
    extend(tag, ttl)
  elseif offered == '' then
    token = false
  else
    -- Redis's own nonce keeps a second run from restoring an evicted token.
    nonce = nonce or table.concat(redis.call('TIME'))
    token = redis.sha1hex(offered .. nonce):sub(1, 16)
    redis.call('SET', tag, token, 'PX', ttl)
    tokens[tag], lives[tag] = token, tonumber(ttl)
  end
  local is_on_hold = token and tags_and_holds[CALLS + call] and redis.call('PTTL', key(2, call)) > 0
  answers[call] = is_on_hold and token .. '!' or token
end
return answers
