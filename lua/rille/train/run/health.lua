--- Whether training has broken down, or has never got going.
local check = require("rille.base.check")
local deferred = require("rille.tensor.deferred")
local json = require("rille.base.json")
local scope = require("rille.tensor.scope")

---@class rille.RunHealth
---@field broken_steps integer the latest ones in a row whose gradient was not finite
---@field package idle_steps? integer so far, while every gradient has been exactly 0
---@field package checked_step integer up to which the weights are known to be finite
local Health = {}
Health.__index = Health

--- One such step may be one bad batch, whose update is skipped.
local MOST_BROKEN_STEPS = 5
local IDLE_STEPS_TO_WARN = 5

---@param number any
---@return boolean
local function is_nan_or_infinite(number)
  return type(number) == "number" and not check.is_finite(number)
end
Health.is_nan_or_infinite = is_nan_or_infinite

---@param entry rille.Tensor|rille.DeferredTensor
---@return number
local function sum_of(entry)
  return deferred.made(entry):detach():sum():item()
end

---@param step integer where the run starts
---@return rille.RunHealth
function Health.new(step)
  return setmetatable({ broken_steps = 0, idle_steps = step == 0 and 0 or nil, checked_step = step }, Health)
end

--- Takes in a step's metrics.
---@param metrics table<string, any>
---@param is_last boolean
---@return string? failure
---@return string? warning
function Health:observe(metrics, is_last)
  local norm = metrics.grad_norm
  if type(norm) ~= "number" then
    return nil, nil
  end
  self.broken_steps = is_nan_or_infinite(norm) and self.broken_steps + 1 or 0
  self.idle_steps = norm == 0 and self.idle_steps and self.idle_steps + 1 or nil
  if self.broken_steps >= MOST_BROKEN_STEPS then
    return ("the gradient was not finite in %d steps in a row"):format(self.broken_steps), nil
  elseif is_last and self.broken_steps > 0 and is_nan_or_infinite(metrics.loss) then
    return "the last step's loss is not finite", nil
  elseif self.idle_steps == IDLE_STEPS_TO_WARN or self.idle_steps and is_last then
    return nil, "the gradient was exactly 0 in every step so far, so the model has learned nothing"
  end
end

--- The name of a weight in the optimizer that is not finite, if there is one.
---@param optimizer rille.AdamW
---@return string?
local function broken_weight(optimizer)
  local state = optimizer:_deferred_state()
  for _, key in ipairs(json.keys(state)) do
    local name = key:match("^weight%.(.*)")
    if name and is_nan_or_infinite(scope(sum_of, state[key])) then
      return name
    end
  end
end

--- Says what is wrong if an optimizer's weights are not finite. Call it on rank 0.
---@param step integer
---@param parts rille.RunParts
---@return string?
function Health:check_weights(step, parts)
  if step <= self.checked_step then
    return nil
  end
  for _, part in ipairs(json.keys(parts)) do
    local name = parts[part].slots and parts[part].load_state and scope(broken_weight, parts[part])
    if name then
      return ("after step %d, %s holds NaN or an infinity"):format(step, name)
    end
  end
  self.checked_step = step
end

return Health
