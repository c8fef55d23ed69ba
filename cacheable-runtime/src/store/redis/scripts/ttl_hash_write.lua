-- Writes a field, or removes it if it has no text. Returns -1 if the hash is full, or else whether
-- the field existed.
local hash, field, text, life, limit, version = KEYS[1], ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4]), ARGV[5]

open(hash)
local existed = redis.call('HEXISTS', hash, field)
if text == '' then
  redis.call('HDEL', hash, field)
elseif existed == 0 and redis.call('HLEN', hash) > limit and #fields(hash) >= limit then
  return -1
else
  redis.call('HSET', hash, field, string.format('%.0f ', life > 0 and now() + life or 0) .. text)
end
redis.call('HSET', hash, '', version)
return existed
