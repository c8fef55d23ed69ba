-- `SET … IFEQ`, for a server that lacks it. It does without `group.lua`, since each miss runs it.
local KEYS, ARGV, calls = KEYS, ARGV, #KEYS
local holders, answers = redis.call('MGET', unpack(KEYS)), {}
for call = 1, calls do
  local at = 5 + call
  answers[call] = holders[call] == ARGV[at] and 1 or 0
  if answers[call] == 1 and ARGV[at + 2 * calls] == '0' then
    redis.call('SET', KEYS[call], ARGV[at + calls])
  elseif answers[call] == 1 then
    redis.call('SET', KEYS[call], ARGV[at + calls], 'PX', ARGV[at + 2 * calls])
  end
end
return answers
