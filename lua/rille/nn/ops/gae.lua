--- Generalised advantage estimation over packed sequences.
local check = require("rille.base.check")
local create = require("rille.tensor.create")
local device = require("rille.tensor.device")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local raw = require("rille.tensor.raw")
local scope = require("rille.tensor.scope")
local transfer = require("rille.tensor.transfer")

local gae = kernels.get("gae")

---@class rille.GaeArguments
---@field rewards rille.Tensor|number[] those of all sequences, end to end
---@field values rille.Tensor|number[] one more than rewards in each sequence
---@field cu_seqlens rille.Tensor|integer[] where each sequence's rewards start, and their total
---@field bootstrap? rille.Tensor|(boolean|integer)[] whether each sequence's last value counts; none does by default
---@field gamma? number the discount; 1 by default
---@field lambda? number the trace decay; 0.95 by default

---@param value any
---@param dtype rille.Dtype
---@param place rille.Device
---@param name string
---@return rille.Tensor
local function vector(value, dtype, place, name)
  local what = "gae: " .. name
  if handle.is_tensor(value) and (dtype == "f32" or value._dtype == dtype) then
    local plain = raw.contiguous(handle.checked(value, what), dtype)
    return dtype == "f32" and plain or transfer.to(plain, place)
  end
  -- Offsets and flags of another dtype go through a list, which refuses those that are not whole numbers.
  local list = handle.is_tensor(value) and value:totable() or value
  return errors.at(what, create.tensor, check.list(list, what), { dtype = dtype, device = place })
end

---@param arguments rille.GaeArguments
---@return rille.Tensor
---@return rille.Tensor
local function estimate(arguments)
  local given = handle.is_tensor(arguments.rewards) and arguments.rewards or arguments.values
  local place = handle.is_tensor(given) and given._device or device.default()
  local rewards = vector(arguments.rewards, "f32", place, "rewards")
  local values = vector(arguments.values, "f32", place, "values")
  local offsets = vector(arguments.cu_seqlens, "i32", place, "cu_seqlens")
  local sequences = math.max(0, offsets._count - 1)
  if values._count ~= rewards._count + sequences then
    local text = "gae: %d rewards in %d sequences need %d values, one more in each; got %d"
    errors.raise(text, rewards._count, sequences, rewards._count + sequences, values._count)
  end
  local bootstrap = arguments.bootstrap and vector(arguments.bootstrap, "bool", place, "bootstrap")
    or raw.full(0, { sequences }, "bool", place)
  local gamma = check.number(arguments.gamma or 1, "gae: gamma", 0, 1)
  return gae(rewards, values, offsets, bootstrap, gamma, check.number(arguments.lambda or 0.95, "gae: lambda", 0, 1))
end

--- Generalised advantage estimation over packed sequences: f32 advantages and returns, one for each reward. No gradient
--- flows through them.
---@param arguments rille.GaeArguments
---@return rille.Tensor advantages
---@return rille.Tensor returns
return function(arguments)
  local names = { "rewards", "values", "cu_seqlens", "bootstrap", "gamma", "lambda" }
  return scope(estimate, check.options(check.type(arguments, "table", "gae: its argument"), names, "gae"))
end
