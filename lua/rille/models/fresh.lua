--- Random weights for a model that is made from a config alone. It stands in for a checkpoint's.
local Weights = require("rille.models.weights")
local create = require("rille.tensor.create")
local meta = require("rille.tensor.meta")
local shapes = require("rille.tensor.shapes")

---@class rille.FreshWeights: rille.Weights
---@field package seed integer
---@field package streams table<string, integer>
---@field package count integer
local Fresh = setmetatable({}, Weights)
Fresh.__index = Fresh

--- Clear of the streams of adapters, and of those that shuffle the data under the same seed.
local FIRST_STREAM = 2 ^ 38

---@param seed integer
---@param dtype rille.Dtype
---@param device rille.Device
---@return rille.FreshWeights
function Fresh.new(seed, dtype, device)
  local fields = { seed = seed, dtype = dtype, device = device, count = 0, aliases = {} }
  fields.taken, fields.linears, fields.streams, fields.unread, fields.paths = {}, {}, {}, {}, {}
  return setmetatable(fields, Fresh)
end

---@param name string
---@param shape integer[]
---@return rille.Tensor
function Fresh:take(name, shape)
  self.count = self.count + 1
  self.taken[name] = meta.new(shape, self.dtype, self.device):requires_grad(true)
  self.streams[name] = FIRST_STREAM + self.count
  return self.taken[name]
end

--- A bias starts at 0, a norm's weight at 1, and all else uniform within ±1/sqrt(a row's elements).
---@param name string
---@return rille.Tensor
function Fresh:read(name)
  local shape = self.taken[name]._shape
  if #shape == 1 then
    return create.full(shape, name:match("bias$") and 0 or 1, { dtype = self.dtype, device = self.device })
  end
  local uniform = create.rand(shape, { seed = self.seed, stream = self.streams[name], device = self.device })
  return ((uniform * 2 - 1) / math.sqrt(shapes.count(shape, 2, #shape))):to(self.dtype)
end

return Fresh
