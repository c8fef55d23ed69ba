-- Gives a new lease to each lock that its token still holds.
for index, lock in ipairs(KEYS) do
  local holder = redis.pcall('GET', lock)
  if type(holder) == 'string' and holder:sub(1, TOKEN) == ARGV[2 * index - 1] then
    redis.call('PEXPIRE', lock, ARGV[2 * index])
  end
end
