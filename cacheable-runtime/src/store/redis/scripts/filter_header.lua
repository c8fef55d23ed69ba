-- The 32 bytes that describe one shard of a filter. Without them the shard is not ready.
local LAYOUT = '>c2I2I4I6I6I6I6'

local function parse(bytes)
  if type(bytes) ~= 'string' or #bytes ~= 32 or bytes:sub(1, 2) ~= 'F1' then
    return nil
  end
  local shard, _ = {}
  _, shard.hashes, shard.bits, shard.built, shard.lapses, shard.members, shard.capacity = struct.unpack(LAYOUT, bytes)
  return shard
end

local function pack(shard)
  return struct.pack(LAYOUT, 'F1', shard.hashes, shard.bits, shard.built, shard.lapses, shard.members, shard.capacity)
end
