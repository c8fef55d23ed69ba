-- Stores a value if its token still holds the lock, and frees the lock. The keys are the entry, its backup, the place of its
-- lock, and any tags that go with the old entry. The value comes in two parts, without the header's times.
local locks, answers, removed = read(3, 3), {}, {}
-- For each entry, the last call that has freed its lock. Only that call's value would survive.
local freed_by = {}

for call = 1, CALLS do
  local entry, token, writer = key(1, call), arguments(call)
  local holder = not freed_by[entry] and locks[call] or ''
  local holds = holder == token or holder:sub(1, TOKEN) == token
  -- A put that lost its lock cannot know whose value is newer, so it leaves none.
  if holds or writer == 'put' then
    freed_by[entry] = call
    for column = 1, #KEYS / CALLS do
      removed[#removed + 1] = key(column, call)
    end
    if writer ~= 'load' or #holder > TOKEN then
      announce(writer == 'load' and 'w' or 'e', entry)
    end
  end
  answers[call] = holds and 1 or 0
end
if #removed > 0 then
  redis.call('UNLINK', unpack(removed))
end

local function set(name, value, ttl)
  if ttl == '0' then
    redis.call('SET', name, value)
  else
    redis.call('SET', name, value, 'PX', ttl)
  end
end

local time = now()
for call = 1, CALLS do
  local token, _, head, tail, ttl, fallback = arguments(call)
  -- The token ends in the time when the lock was granted, in microseconds. A negative TTL counts from then.
  local locked_at = math.min(tonumber(token:sub(17, TOKEN - 3)), time)
  if ttl:sub(1, 1) == '-' then
    local left = locked_at - time - ttl
    head, ttl = left > 0 and head or '', string.format('%.0f', left)
  end
  if answers[call] == 1 and head ~= '' and freed_by[key(1, call)] == call then
    local value = head .. struct.pack('>I6I6', locked_at, ttl == '0' and 0 or time + ttl) .. tail
    set(key(1, call), value, ttl)
    if fallback ~= '0' then
      set(key(2, call), value, ttl == '0' and ttl or string.format('%.0f', ttl + fallback))
    end
  end
end
return answers
