-- Stores a value if its token still holds the lock and no fence stands, and frees the lock.
-- The keys are the entry, its backup, its lock and its fence. The value comes in two parts, without the header's times.
local locks_and_fences, answers, removed = read(3, 4), {}, {}
-- For each lock, the last call that has freed it. Only that call's value would survive.
local freed_by = {}

for call = 1, CALLS do
  local lock, token, writer = key(3, call), arguments(call)
  local holder = not freed_by[lock] and locks_and_fences[call] or ''
  local holds = holder == token or holder:sub(1, TOKEN) == token
  -- A put that lost its lock cannot know whose value is newer, so it leaves none.
  if holds or writer == 'put' then
    freed_by[lock] = call
    local count = #removed
    removed[count + 1], removed[count + 2], removed[count + 3] = key(1, call), key(2, call), lock
    if writer ~= 'load' or #holder > TOKEN then
      announce(writer == 'load' and 'w' or 'e', lock)
    end
  end
  local is_fenced = locks_and_fences[CALLS + call] and redis.call('PTTL', key(4, call)) > 0
  answers[call] = (holds and not is_fenced) and 1 or 0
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

local written = now()
for call = 1, CALLS do
  local token, _, head, tail, ttl, fallback = arguments(call)
  -- A negative TTL counts from when the lock was granted. The token ends in that time, in microseconds.
  if ttl:sub(1, 1) == '-' then
    local left = math.min(tonumber(token:sub(17, TOKEN - 3)) - written, 0) - ttl
    head, ttl = left > 0 and head or '', string.format('%.0f', left)
  end
  if answers[call] == 1 and head ~= '' and freed_by[key(3, call)] == call then
    local value = head .. struct.pack('>I6I6', written, ttl == '0' and 0 or written + ttl) .. tail
    set(key(1, call), value, ttl)
    if fallback ~= '0' then
      set(key(2, call), value, ttl == '0' and ttl or string.format('%.0f', ttl + fallback))
    end
  end
end
return answers
