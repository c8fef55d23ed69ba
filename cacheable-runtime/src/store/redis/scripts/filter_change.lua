-- Adds or removes a member, and notes that for any rebuild under way.
local live, journal, member, is_present = KEYS[1], KEYS[2], ARGV[1], ARGV[2]

-- What cannot be written, as when Redis is full, is deleted: a missing key hides no row.
local shard = open(live)
if shard and not pcall(function()
  set(live, shard, member, is_present == '1')
  save(live, shard)
end) then
  redis.call('UNLINK', live)
end

local length = redis.pcall('HLEN', journal)
if length ~= 0 and (type(length) ~= 'number' or length > 10000
    or type(redis.pcall('HSET', journal, member, is_present)) ~= 'number') then
  redis.call('UNLINK', journal)
end
