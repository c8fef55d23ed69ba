-- A grouped script serves many calls at once. Its keys and arguments come in columns: the first of each call, then the
-- second of each, and so on. It answers with a list that has an item for each call, or with nothing.
local CALLS, CHANNEL, RANGE_CHANNEL, ORIGIN, LEASE = tonumber(ARGV[1]), ARGV[2], ARGV[3], ARGV[4], ARGV[5]
local KEYS, ARGV = KEYS, ARGV

local function key(column, call)
  return KEYS[(column - 1) * CALLS + call]
end

-- The values of all keys in these columns. A key of the wrong type reads as missing.
local function read(first, last)
  return redis.call('MGET', unpack(KEYS, (first - 1) * CALLS + 1, last * CALLS))
end

local function arguments(call)
  local at = 5 + call
  return ARGV[at], ARGV[at + CALLS], ARGV[at + 2 * CALLS], ARGV[at + 3 * CALLS], ARGV[at + 4 * CALLS], ARGV[at + 5 * CALLS]
end

-- Tells other processes about the key in this name. A user without channel rights must still get on, hence `pcall`.
local function announce(event, name)
  redis.pcall('PUBLISH', event == 'w' and CHANNEL or RANGE_CHANNEL, event .. ORIGIN .. name:match('{(.*)}'))
end
