-- Applies the journal to a shard's next generation, and makes that the live one.
local live, journal, staged, rebuild, max_age = KEYS[1], KEYS[2], KEYS[3], ARGV[1], ARGV[2]

local shard = open(staged)
if not shard or redis.pcall('HDEL', journal, rebuild) ~= 1 then
  redis.call('UNLINK', staged)
  return 0
end

local changes, is_shared = redis.call('HGETALL', journal), false
for index = 1, #changes, 2 do
  if changes[index + 1] == '' then
    is_shared = true
  else
    set(staged, shard, changes[index], changes[index + 1] == '1')
  end
end
if not is_shared then
  redis.call('UNLINK', journal)
end

shard.built = now()
shard.lapses = shard.built + max_age
save(staged, shard)
redis.call('UNLINK', live)
redis.call('RENAME', staged, live)
redis.call('PERSIST', live)
return 1
