-- Writes a field, or removes it if it has no text. Returns -1 if the hash is full, or else whether
-- the field existed.
local hash, field, text, life, limit, version = KEYS[1], ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4]), ARGV[5]
local announces_renewals, life_of_hash = ARGV[6] == '1', ARGV[7]

open(hash)
local existed = redis.call('HEXISTS', hash, field)
if text == '' then
  redis.call('HDEL', hash, field)
elseif existed == 0 and redis.call('HLEN', hash) > limit and #fields(hash) >= limit then
  return -1
else
  redis.call('HSET', hash, field, string.format('%.0f ', life > 0 and now() + life or 0) .. text)
end
if existed == 0 or text == '' or announces_renewals then
  redis.call('HSET', hash, '', version)
end
if life_of_hash ~= '0' then
  redis.call('PEXPIRE', hash, life_of_hash)
end
return existed
