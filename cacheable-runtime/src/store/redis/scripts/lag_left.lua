-- The milliseconds left of each of a key's marks, oldest first.
local stored, time, answers = read(1, 1), now(), {}
for call = 1, CALLS do
  local marks, left = (stored[call] or ''):sub(-8 * 6), {}
  for at = 1, #marks - 5, 6 do
    left[#left + 1] = math.max(struct.unpack('>I6', marks, at) - time, 0)
  end
  answers[call] = left
end
return answers
