-- The board's stamp, and its notes unless the caller has seen that stamp.
open(KEYS[1])
local stamp = redis.call('HGET', KEYS[1], '') or 'empty'
return {stamp, stamp ~= ARGV[1] and notes(KEYS[1]) or {}}
