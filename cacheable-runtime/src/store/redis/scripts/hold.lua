-- Makes each hold last at least the call's time.
for call = 1, CALLS do
  local hold, time = key(1, call), arguments(call)
  if redis.call('PTTL', hold) < tonumber(time) then
    -- After a first write, a script may go on writing on a server that is full.
    redis.call('UNLINK', hold)
    redis.call('SET', hold, '', 'PX', time)
  end
end
