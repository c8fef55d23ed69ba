-- Writes a note, or removes it if it has no text. Returns -1 if the board is full, or else whether
-- the field had a note.
local board, field, text, life, limit, stamp = KEYS[1], ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4]), ARGV[5]

open(board)
local existed = redis.call('HEXISTS', board, field)
if text == '' then
  redis.call('HDEL', board, field)
elseif existed == 0 and redis.call('HLEN', board) > limit and #notes(board) >= limit then
  return -1
else
  redis.call('HSET', board, field, string.format('%.0f ', life > 0 and now() + life or 0) .. text)
end
redis.call('HSET', board, '', stamp)
return existed
