-- A board is a small hash that all processes read. Each value starts with its expiry.
local function open(board)
  if type(redis.pcall('HLEN', board)) ~= 'number' then
    redis.call('UNLINK', board)
  end
end

-- The live notes as field, milliseconds left or 0, text. Expired ones are removed.
local function notes(board)
  local stored, live, time = redis.call('HGETALL', board), {}, now()
  for index = 1, #stored, 2 do
    local expiry, text = stored[index + 1]:match('^(%d+) (.*)$')
    expiry = tonumber(expiry)
    if expiry and (expiry == 0 or expiry > time) then
      live[#live + 1] = {stored[index], expiry > 0 and expiry - time or 0, text}
    elseif stored[index] ~= '' then
      redis.call('HDEL', board, stored[index])
    end
  end
  return live
end
