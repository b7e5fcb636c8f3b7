--- Tensors that are made only when they are needed, so that saving many takes the memory of one.
local shapes = require("rille.tensor.shapes")

local deferred = {}

--- Stands for a tensor that `safetensors.save` makes when its turn comes, and frees after writing it.
---@class rille.DeferredTensor
---@field _shape integer[]
---@field _dtype rille.Dtype
---@field _count integer
---@field make fun(): rille.Tensor
local Deferred = {}

---@param shape integer[]
---@param dtype rille.Dtype
---@param make fun(): rille.Tensor
---@return rille.DeferredTensor
function deferred.new(shape, dtype, make)
  return setmetatable({ _shape = shape, _dtype = dtype, _count = shapes.count(shape), make = make }, Deferred)
end

---@param entry any
---@return boolean
function deferred.is(entry)
  return getmetatable(entry) == Deferred
end

---@param entry rille.Tensor|rille.DeferredTensor
---@return rille.Tensor
function deferred.made(entry)
  return deferred.is(entry) and entry.make() or entry --[[@as rille.Tensor]]
end

return deferred
