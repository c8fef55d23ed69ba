-- Whether a shard is ready, its age, its members and its capacity. The argument is the time of the last loss of data.
local shard, time = open(KEYS[1]), now()
if not shard then
  return {0, 0, 0, 0}
end
local is_ready = shard.lapses > time and shard.built >= tonumber(ARGV[1])
return {is_ready and 1 or 0, math.max(time - shard.built, 0), shard.members, shard.capacity}
