-- Gives the follower's record and the time. Only its head is given if its answers have the known version, or for `*`.
-- With new bytes, it first replaces a record that has the expected version, and announces that.
local known, expected, new, channel, message = ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5]
local HEAD_BYTES, WEEK = 1024, 7 * 24 * 3600 * 1000

local head = redis.pcall('GETRANGE', KEYS[1], 0, HEAD_BYTES - 1)
head = type(head) == 'string' and head or ''
if new and head:sub(1, 16) == expected then
  -- After a first write, a script may go on writing on a server that is full.
  if #new == HEAD_BYTES then
    redis.call('PEXPIRE', KEYS[1], WEEK)
    redis.call('SETRANGE', KEYS[1], 0, new)
  else
    redis.call('UNLINK', KEYS[1])
    redis.call('SET', KEYS[1], new, 'PX', WEEK)
  end
  redis.pcall('PUBLISH', channel, message)
  head = new:sub(1, HEAD_BYTES)
end
local is_enough = head == '' or known == '*' or head:sub(17, 32) == known
return {is_enough and head or redis.call('GET', KEYS[1]), now()}
