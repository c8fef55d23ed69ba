-- Without channel rights this does nothing, where a bare PUBLISH would fail.
redis.pcall('PUBLISH', ARGV[1], ARGV[2])
