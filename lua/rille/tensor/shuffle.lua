--- Random orders that depend on a seed and a stream alone.
local tensors = require("rille.tensor")

local shuffle = {}

--- The numbers from 1 to #uniforms, in the order that these draws from [0, 1) decide.
---@param uniforms number[]
---@return integer[]
function shuffle.by(uniforms)
  local order = {}
  for i, uniform in ipairs(uniforms) do
    local j = math.floor(uniform * i) + 1
    order[i] = order[j] or i
    order[j] = i
  end
  return order
end

--- A function from a number, which counts through all passes over `count` items, to the item. Each pass has its own
--- order, so a checkpoint needs to hold no position.
---@param count integer
---@param seed integer
---@param first_stream integer that of the first pass
---@return fun(number: integer): integer
function shuffle.passes(count, seed, first_stream)
  local current, order
  return function(number)
    local pass = math.floor((number - 1) / count)
    if pass ~= current then
      local uniforms = tensors.rand({ count }, { seed = seed, stream = first_stream + pass, device = "cpu" })
      current, order = pass, shuffle.by(uniforms:totable())
    end
    return order[(number - 1) % count + 1]
  end
end

return shuffle
