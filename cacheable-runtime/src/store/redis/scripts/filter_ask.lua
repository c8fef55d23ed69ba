-- 0 only if the shard is whole and ready, and lacks the member.
local shard = open(KEYS[1])
return (not shard or shard.lapses <= now() or has(KEYS[1], shard, ARGV[1])) and 1 or 0
