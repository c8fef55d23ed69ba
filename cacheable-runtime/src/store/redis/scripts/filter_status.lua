-- Whether a shard is ready, its age, its members and its capacity.
local shard, time = open(KEYS[1]), now()
if not shard then
  return {0, 0, 0, 0}
end
return {shard.lapses > time and 1 or 0, math.max(time - shard.built, 0), shard.members, shard.capacity}
