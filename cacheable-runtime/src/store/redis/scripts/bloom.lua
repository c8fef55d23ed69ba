-- A Bloom shard is a string: the header, then the bits. A member is two hashes, "start:step".
local function open(key)
  local shard = parse(redis.pcall('GETRANGE', key, 0, 31))
  return shard and shard.bits > 0 and shard.hashes <= 64 and redis.call('STRLEN', key) == 32 + shard.bits / 8 and shard
end

local function save(key, shard)
  redis.call('SETRANGE', key, 0, pack(shard))
end

local function stage(key, offset, bytes)
  redis.call('SETRANGE', key, offset, bytes)
end

local function position(shard, member, index)
  local start, step = member:match('(%d+):(%d+)')
  return 256 + (start + index * step + (index * index * index - index) / 6) % shard.bits
end

local function has(key, shard, member)
  for index = 0, shard.hashes - 1 do
    if redis.call('GETBIT', key, position(shard, member, index)) == 0 then
      return false
    end
  end
  return true
end

local function set(key, shard, member)
  local is_new = false
  for index = 0, shard.hashes - 1 do
    is_new = redis.call('SETBIT', key, position(shard, member, index), 1) == 0 or is_new
  end
  shard.members = shard.members + (is_new and 1 or 0)
end
