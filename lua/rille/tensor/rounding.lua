--- How an f32 weight becomes a bf16 one. Rounding to nearest would drop each change below half a step, as most of a
--- short run's are. So it is stochastic, with random bits that depend only on the parameter's name and the element's
--- index in it: the optimizer, merging and loading all give the same bits, on any rank and device.
local digest = require("rille.base.digest")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local raw = require("rille.tensor.raw")

local rounding = {}

local copy, stochastic_round = kernels.get("copy"), kernels.get("stochastic_round")
local join_master = kernels.get("join_master")

---@class rille.Tensor
---@field _parameter_name? string in its model, whatever an optimizer calls it

--- Where a tensor's elements lie in their parameter, as kernels/signatures.h describes it.
---@alias rille.RoundingKeys { key: integer, skipped: integer, run: integer, gap: integer }

--- For a parameter's elements in order.
---@param name string
---@param skipped? integer how many come before the tensor's first
---@return rille.RoundingKeys
function rounding.keys(name, skipped)
  local key = tonumber(digest.of("sha256", name):sub(1, 8), 16)
  return { key = key, skipped = skipped or 0, run = 0, gap = 0 }
end

--- Writes values of any dtype into a weight, outside autograd.
---@param weight rille.Tensor
---@param values rille.Tensor
---@param keys rille.RoundingKeys
---@param remainder? rille.Tensor gets what a bf16 weight lacks of f32 values
function rounding.copy(weight, values, keys, remainder)
  if weight._dtype == "bf16" and values._dtype == "f32" then
    stochastic_round(weight, values, keys.key, keys.skipped, keys.run, keys.gap, remainder)
  else
    copy(weight, values)
  end
end

--- The f32 values that `copy` was given.
---@param weight rille.Tensor
---@param remainder rille.Tensor
---@param keys rille.RoundingKeys
---@return rille.Tensor
function rounding.master(weight, remainder, keys)
  return join_master(weight, remainder, keys.key, keys.skipped, keys.run, keys.gap)
end

--- A parameter's values as a contiguous weight of that dtype: a view where they are that already.
---@param values rille.Tensor
---@param dtype rille.Dtype
---@param name string the parameter's, in its model
---@param skipped? integer how many of its elements come before these
---@return rille.Tensor
function rounding.to(values, dtype, name, skipped)
  if values._dtype == dtype then
    return raw.contiguous(values)
  end
  local weight = handle.empty(values._shape, dtype, values._device)
  rounding.copy(weight, values, rounding.keys(name, skipped))
  return weight
end

return rounding
