-- A bitmap shard is a hash: the header, and 32 bytes for each run of 256 ids that has a member.
-- A member is "run:bit".
local EMPTY = string.rep('\0', 32)

local function open(key)
  return parse(redis.pcall('HGET', key, 'header'))
end

local function save(key, shard)
  redis.call('HSET', key, 'header', pack(shard))
end

local function stage(key, field, bytes)
  redis.call('HSET', key, field, bytes)
end

local function locate(key, member)
  local run, offset = member:match('(%d+):(%d+)')
  local bytes = redis.call('HGET', key, run) or EMPTY
  return run, bytes, math.floor(offset / 8) + 1, bit.rshift(128, offset % 8)
end

local function has(key, _, member)
  local _, bytes, at, mask = locate(key, member)
  return #bytes ~= 32 or bit.band(bytes:byte(at), mask) ~= 0
end

local function set(key, shard, member, is_present)
  if has(key, shard, member) ~= is_present then
    local run, bytes, at, mask = locate(key, member)
    bytes = bytes:sub(1, at - 1) .. string.char(bit.bxor(bytes:byte(at), mask)) .. bytes:sub(at + 1)
    if bytes == EMPTY then
      redis.call('HDEL', key, run)
    else
      redis.call('HSET', key, run, bytes)
    end
    shard.members = math.max(shard.members + (is_present and 1 or -1), 0)
  end
end
