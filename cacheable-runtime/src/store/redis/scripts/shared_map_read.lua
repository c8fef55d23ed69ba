-- The hash's version, and its fields unless the caller has seen that version.
open(KEYS[1])
local version = redis.call('HGET', KEYS[1], '') or 'empty'
return {version, version ~= ARGV[1] and fields(KEYS[1]) or {}}
