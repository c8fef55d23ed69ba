-- Looks at the entry once more, and takes the lock if nobody holds it. Answers with the token, or with the obstacle.
-- The keys are the entry, its hold and its lock. A `!` after the token tells of a hold.
-- The flag `l` looks at the entry, and the others are for `obstacle`.

-- With Redis's own nonce in it, a second run cannot restore a token that an eviction revoked.
local time = redis.call('TIME')
local nonce = string.format('%010d%06d', time[1], time[2])
local values, answers = read(1, 2), {}
for call = 1, CALLS do
  local value, lock, name, rejected, flags = values[call], key(3, call), arguments(call)
  local token = name .. nonce
  local granted = values[CALLS + call] and redis.call('PTTL', key(2, call)) > 0 and token .. '!' or token
  if value and flags:find('l') and value:sub(1, HEADER) ~= rejected then
    answers[call] = {'found', value}
  elseif (redis.pcall('SET', lock, token, 'NX', 'PX', LEASE) or {}).ok then
    answers[call] = granted
  else
    answers[call] = obstacle(lock, flags) or (redis.call('SET', lock, token, 'PX', LEASE) and granted)
  end
end
return answers
