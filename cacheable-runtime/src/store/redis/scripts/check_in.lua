-- Notes a process's position in this server's register, and finds out whether the server has gone back in time.
-- The field `state` is the register's own. Each other field is a process: its era, its position, and when it checked in.
local register, process, known_era, purpose = KEYS[1], ARGV[1], ARGV[2], ARGV[6]
local expected, position, known_void_until = tonumber(ARGV[3]), ARGV[4], tonumber(ARGV[5])
-- A process counts as running this long after a check-in. After a change of server, it has GRACE to replay.
local RUNNING, GRACE, FORGOTTEN = 3000, 5000, 3600000
local time = now()

-- After a first write, a script may go on writing on a server that is full.
local first_write = redis.pcall('HDEL', register, '')
if type(first_write) == 'table' and first_write.err:find('WRONGTYPE') then
  redis.call('UNLINK', register)
end

local info = redis.pcall('INFO', 'server')
info = type(info) == 'string' and info or ''
local server = info:match('run_id:(%w+)') or ''

local function parse_member(text)
  local era, at, seen = (text or ''):match('^(%d+) (%d+) (%d+)$')
  return era, tonumber(at), tonumber(seen) or 0
end

-- Counts the processes that were running when the data was last written, and forgets those of long ago.
local function count_running(data_at)
  local fields, count = redis.call('HGETALL', register), 0
  for index = 1, #fields, 2 do
    local _, _, seen = parse_member(fields[index + 1])
    if seen >= data_at - RUNNING then
      count = count + 1
    elseif fields[index] ~= 'state' and seen < time - FORGOTTEN then
      redis.call('HDEL', register, fields[index])
    end
  end
  return count
end

local era, last_server, numbers = (redis.call('HGET', register, 'state') or ''):match('^(%d+) (%w*) ([%d ]+)$')
local state = {}
for number in (numbers or ''):gmatch('%d+') do
  state[#state + 1] = tonumber(number)
end
local seen, data_at, deadline, awaited, is_void, void_until = unpack(state, 1, 6)

local function give_up()
  void_until, awaited, is_void = math.max(time, seen), 0, 1
end

local function new_era()
  local clock = redis.call('TIME')
  return string.format('%d%06d', clock[1], clock[2])
end

if not void_until then
  era, seen, data_at, deadline, awaited, void_until = new_era(), time, time, time, 0, 0
  is_void = redis.pcall('DBSIZE') == 0 and 1 or 0
elseif server ~= last_server and server ~= '' and last_server ~= '' then
  era, is_void = new_era(), 0
  -- Both are whole seconds, so this is the latest that the server can have started.
  local started = (math.floor(time / 1000) - (tonumber(info:match('uptime_in_seconds:(%d+)')) or 0) + 1) * 1000
  if started >= seen then
    -- Its data came from a file. A process that it does not list may have evicted since.
    give_up()
  else
    data_at, deadline = awaited > 0 and data_at or seen, time + GRACE
    awaited = count_running(data_at)
  end
end
if awaited > 0 and time > deadline then
  give_up()
end

local own_era, own_position, own_seen = parse_member(redis.call('HGET', register, process))
local is_in_step = known_era == '*' or (known_era == era and (own_position or 0) >= expected)
if is_in_step then
  if awaited > 0 and own_era ~= era and own_seen >= data_at - RUNNING then
    awaited = awaited - 1
  end
  if purpose == 'loss' then
    give_up()
  end
  if purpose == 'leave' then
    redis.call('HDEL', register, process)
  else
    redis.call('HSET', register, process, string.format('%s %s %.0f', era, position, time))
  end
  if not own_era then
    count_running(time)
  end
end

-- A time far ahead is garbage, and would void every entry until then.
void_until = math.max(void_until, known_void_until)
void_until = void_until > time + 60000 and time or void_until
local text = string.format('%.0f %.0f %.0f %d %d %.0f', time, data_at, deadline, awaited, is_void, void_until)
redis.call('HSET', register, 'state', era .. ' ' .. (server ~= '' and server or last_server or '') .. ' ' .. text)
return {era, server, is_in_step and 1 or 0, own_position or -1, awaited, is_void, void_until, time}
