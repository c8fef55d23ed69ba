-- Looks at the entry once more, and takes the lock beside it if nobody holds that or a claim. Answers with the token, or
-- with the obstacle. The keys are the entry, its hold and its lock. A `!` after the token tells of a hold.
-- The flag `l` looks at the entry, and the others are for `obstacle`.
local time = redis.call('TIME')
local granted_at = string.format('%010d%06d', time[1], time[2])
local values, answers = read(1, 2), {}
for call = 1, CALLS do
  local value, entry, lock, name, rejected, flags = values[call], key(1, call), key(3, call), arguments(call)
  local is_claim, token = value and is_token(value), name .. granted_at
  local granted = values[CALLS + call] and redis.call('PTTL', key(2, call)) > 0 and token .. '!' or token
  -- A put takes a claim from its holder. The caller's own has met a hold, a lock or a backup.
  if is_claim and (flags:find('s') or value:sub(1, #name) == name) then
    redis.call('UNLINK', entry)
    if #value > TOKEN then
      announce('w', entry)
    end
  elseif is_claim then
    -- A claim that has met a lock is about to be undone.
    answers[call] = obstacle(lock, flags) or obstacle(entry, flags)
  elseif value and flags:find('l') and value:sub(1, HEADER) ~= rejected then
    answers[call] = {'found', value}
  end
  if not answers[call] then
    local is_free = (redis.pcall('SET', lock, token, 'NX', 'PX', LEASE) or {}).ok
    answers[call] = is_free and granted or obstacle(lock, flags) or (redis.call('SET', lock, token, 'PX', LEASE) and granted)
  end
end
return answers
