local function is_token(text)
  return (#text == TOKEN and text:find('^%x+$')) or (#text == TOKEN + 1 and text:find('^%x+%+$'))
end

-- What stands in the way of a lock, if anything.
-- Flags: `w` will wait, `r` respects a cooldown, and `s` takes the lock from its holder.
local function obstacle(lock, flags)
  local holder = not flags:find('s') and redis.pcall('GET', lock)
  -- Anything but a token or a cooldown is garbage, and is overwritten.
  local left = type(holder) == 'string' and redis.call('PTTL', lock) or -1
  if left >= 0 and holder == 'resting' and flags:find('r') then
    return {'cooling', left}
  elseif left >= 0 and is_token(holder) then
    -- The mark asks the holder for a wake-up, which most locks never need.
    if flags:find('w') and #holder == TOKEN then
      redis.pcall('APPEND', lock, '+')
    end
    return {'held', left}
  end
end
