-- 0 only if the shard is whole and ready, was built after the last loss of data, and lacks the member.
local shard = open(KEYS[1])
local is_ready = shard and shard.lapses > now() and shard.built >= tonumber(ARGV[2])
return (not is_ready or has(KEYS[1], shard, ARGV[1])) and 1 or 0
