--- What an environment shows and takes: the part of its definition that a policy needs too.
local check = require("rille.base.check")
local errors = require("rille.base.errors")

local spaces = {}

---@class rille.Spaces
---@field observation_size integer
---@field action_count? integer of discrete actions, which count from 0
---@field action_low? number[] the bounds of a continuous action
---@field action_high? number[]

local LARGEST_SIZE, LARGEST_BOUND = 2 ^ 24, 1e37

--- The checked spaces of a table that may hold more.
---@param from table
---@return rille.Spaces
function spaces.of(from)
  local size = check.integer(from.observation_size, "observation_size", 1, LARGEST_SIZE)
  if (from.action_count == nil) == (from.action_low == nil and from.action_high == nil) then
    errors.raise("give either action_count, for discrete actions, or action_low and action_high, for continuous ones")
  elseif from.action_count ~= nil then
    return { observation_size = size, action_count = check.integer(from.action_count, "action_count", 1, LARGEST_SIZE) }
  end
  local low, high = check.list(from.action_low, "action_low"), check.list(from.action_high, "action_high")
  if #low ~= #high or #low == 0 then
    errors.raise("action_low and action_high must be equally long and not empty, got %d and %d numbers", #low, #high)
  end
  for i = 1, #low do
    check.number(low[i], ("action_low[%d]"):format(i), -LARGEST_BOUND, LARGEST_BOUND)
    check.number(high[i], ("action_high[%d]"):format(i), low[i], LARGEST_BOUND)
  end
  return { observation_size = size, action_low = low, action_high = high }
end

--- The shape and dtype of so many actions.
---@param self rille.Spaces
---@param count integer
---@return integer[]
---@return rille.Dtype
function spaces.actions(self, count)
  if self.action_count then
    return { count }, "i32"
  end
  return { count, #self.action_low }, "f32"
end

return spaces
