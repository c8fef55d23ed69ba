-- Takes a lock that guards no entry. Answers with the token, or with the obstacle.
-- The token ends in a number that rises. It is the time in microseconds, so it also rises if the counter is lost. The
-- counter covers a clock that goes back by less than its hour.
local time, answers = redis.call('TIME'), {}
for call = 1, CALLS do
  local lock, counter, name, _, flags = key(1, call), key(2, call), arguments(call)
  answers[call] = obstacle(lock, flags)
  if not answers[call] then
    local last = redis.pcall('GET', counter)
    last = type(last) == 'string' and #last == 16 and last:find('^[0-8]%d+$') and tonumber(last) or 0
    local number = string.format('%016.0f', math.max(time[1] * 1000000 + time[2], last + 1))
    redis.call('SET', counter, number, 'PX', 3600000)
    redis.call('SET', lock, name .. number, 'PX', LEASE)
    answers[call] = name .. number
  end
end
return answers
