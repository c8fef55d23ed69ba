-- Gives a new lease to each lock that its token still holds, and says which those were.
local holders, answers = read(1, 1), {}
for call = 1, CALLS do
  local token, lease = arguments(call)
  local holds = holders[call] and holders[call]:sub(1, TOKEN) == token
  answers[call] = holds and redis.call('PEXPIRE', key(1, call), lease) or 0
end
return answers
