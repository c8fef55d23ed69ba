-- Looks at the entry once more, and takes the lock if nobody holds it. Answers with the token, or with the obstacle.
-- The keys are the entry, its hold, and the place for a lock beside an entry. A `!` after the token tells of a hold.
-- The flag `l` looks at the entry, and the others are for `obstacle`.
local time = redis.call('TIME')
local granted_at = string.format('%010d%06d', time[1], time[2])
local values, answers = read(1, 2), {}
for call = 1, CALLS do
  local value, entry, beside, name, rejected, flags = values[call], key(1, call), key(3, call), arguments(call)
  local has_entry = value and not (is_token(value) or value == 'resting')
  -- The caller's own claim, which met a hold or a lock beside it.
  if value and value:sub(1, #name) == name then
    redis.call('UNLINK', entry)
  end
  if has_entry and flags:find('l') and value:sub(1, HEADER) ~= rejected then
    answers[call] = {'found', value}
  else
    answers[call] = obstacle(beside, flags) or (not has_entry and obstacle(entry, flags))
  end
  if not answers[call] then
    local token = name .. granted_at
    local granted = values[CALLS + call] and redis.call('PTTL', key(2, call)) > 0 and token .. '!' or token
    redis.call('SET', has_entry and beside or entry, token, 'PX', LEASE)
    if not has_entry then
      redis.call('UNLINK', beside)
    end
    answers[call] = has_entry and {'beside', granted} or granted
  end
end
return answers
