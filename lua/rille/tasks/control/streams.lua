--- Which of a seed's random streams serves what. Those below 2^32 are left to weights and to the recipe.
local streams = { TRAINING = 0, EVALUATION = 1 } -- of the environments

---@param step integer
---@return integer
function streams.of_actions(step)
  return 2 ^ 32 + step
end

---@param step integer
---@param epoch integer
---@return integer
function streams.of_shuffle(step, epoch)
  return (1 + epoch) * 2 ^ 32 + step
end

return streams
