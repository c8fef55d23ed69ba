-- A small hash that all processes read, whose fields expire. Each value starts with its expiry.
local function open(hash)
  if type(redis.pcall('HLEN', hash)) ~= 'number' then
    redis.call('UNLINK', hash)
  end
end

-- The live fields as field, milliseconds left or 0, text. Expired ones are removed.
local function fields(hash)
  local stored, live, time = redis.call('HGETALL', hash), {}, now()
  for index = 1, #stored, 2 do
    local expiry, text = stored[index + 1]:match('^(%d+) (.*)$')
    expiry = tonumber(expiry)
    if expiry and (expiry == 0 or expiry > time) then
      live[#live + 1] = {stored[index], expiry > 0 and expiry - time or 0, text}
    elseif stored[index] ~= '' then
      redis.call('HDEL', hash, stored[index])
    end
  end
  return live
end
