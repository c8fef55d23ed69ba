-- Tries each command on a key of our own, and returns those that the ACL denies. Rights are checked
-- after the number of arguments and before their sense, so only the number has to be right.
local key = KEYS[1]
local COUNTS = {
  set = 1, append = 1, getrange = 2, setrange = 2, pexpire = 1, getbit = 1, setbit = 2, rename = 1, hget = 1,
  hset = 2, hdel = 1, hexists = 1, xadd = 3, xack = 2, xdel = 1, xautoclaim = 4, xreadgroup = 5,
}

local denied = {}
for _, command in ipairs(ARGV) do
  local call = {command, key}
  for _ = 1, COUNTS[command] or 0 do
    call[#call + 1] = key
  end
  local answer = redis.pcall(unpack(call))
  local problem = type(answer) == 'table' and answer.err or ''
  if problem:find("can't run") or problem:find('no permissions to run') then
    denied[#denied + 1] = command
  end
end
redis.pcall('UNLINK', key)
return denied
