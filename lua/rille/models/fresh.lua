--- Random weights for a model that is made from a config alone. It stands in for a checkpoint's.
local Weights = require("rille.models.weights")
local create = require("rille.tensor.create")
local meta = require("rille.tensor.meta")
local shapes = require("rille.tensor.shapes")

---@class rille.FreshWeights: rille.Weights
---@field package seed integer
---@field package starts table<string, { shape: integer[], stream: integer, options: rille.WeightOptions }>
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
  local self = setmetatable(Weights.of_files("a new model", {}, dtype, device), Fresh) --[[@as rille.FreshWeights]]
  self.seed = seed
  self.starts = {}
  self.count = 0
  return self
end

function Fresh:find(name, shape, options)
  self.count = self.count + 1
  self.starts[name] = { shape = shape, stream = FIRST_STREAM + self.count, options = options }
end

function Fresh:constant(name, shape)
  self:find(name, shape, {})
  self.constants[name] = meta.new(shape, self.dtype, self.device)
  self.carried[self.naming:stored(name)] = self.constants[name]
  return self.constants[name]
end

--- A bias starts at 0, a norm's weight at 1, and all else uniform within ±1/sqrt(a row's elements).
---@param name string
---@return rille.Tensor
function Fresh:read(name)
  local start = self.starts[name]
  local shape = start.shape
  if #shape == 1 then
    local fill = start.options.fill or name:match("bias$") and 0 or 1
    return create.full(shape, fill, { dtype = self.dtype, device = self.device })
  end
  local uniform = create.rand(shape, { seed = self.seed, stream = start.stream, device = self.device })
  return ((uniform * 2 - 1) / math.sqrt(start.options.fan_in or shapes.count(shape, 2, #shape))):to(self.dtype)
end

return Fresh
