-- Joins a shard's journal, which collects changes until the last rebuild leaves it.
local journal, rebuild, life = KEYS[1], ARGV[1], ARGV[2]

if type(redis.pcall('HLEN', journal)) ~= 'number' then
  redis.call('UNLINK', journal)
end
redis.call('HSET', journal, rebuild, '')
redis.call('PEXPIRE', journal, life)
