-- Removes an entry, its backup and the token of its use, only if it is still the one with this write id.
local answers = {}
for call = 1, CALLS do
  local entry, write_id = key(1, call), arguments(call)
  answers[call] = redis.pcall('GETRANGE', entry, WRITE_ID, WRITE_ID + 7) == write_id and 1 or 0
  if answers[call] == 1 then
    redis.call('UNLINK', entry, key(2, call), key(3, call))
    announce('e', entry)
  end
end
return answers
