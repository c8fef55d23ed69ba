-- Removes the keys of each call, and announces the call's event. This text travels with every command, so it does
-- without `group.lua`. A user without channel rights must still be able to evict, hence `pcall`.
redis.call('UNLINK', unpack(KEYS))
for call = 1, ARGV[1] do
  redis.pcall('PUBLISH', ARGV[3], ARGV[5 + call] .. ARGV[4] .. KEYS[call]:match('{(.*)}'))
end
