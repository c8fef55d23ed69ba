-- Writes pieces of a shard's next generation. The header is in the first piece only, so a key that
-- Redis evicts halfway cannot pass for whole.
for index = 2, #ARGV, 2 do
  stage(KEYS[1], ARGV[index], ARGV[index + 1])
end
redis.call('PEXPIRE', KEYS[1], ARGV[1])
