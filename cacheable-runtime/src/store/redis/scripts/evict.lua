-- A user without channel rights must still be able to evict, hence `pcall`.
redis.call('UNLINK', unpack(KEYS))
redis.pcall('PUBLISH', ARGV[1], ARGV[2])
