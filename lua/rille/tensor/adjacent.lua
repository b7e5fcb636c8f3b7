--- Tensors that lie one after another in memory, so that a kernel can read them as one. Each has a storage of its own,
--- and so a write to one does not count as a write to the others.
local dtypes = require("rille.tensor.dtypes")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local meta = require("rille.tensor.meta")
local native = require("rille.base.native")
local shapes = require("rille.tensor.shapes")
local tables = require("rille.base.tables")

local C = native.declare("tensor")

local adjacent = {}

--- The tensors joined along a dimension, only to be read; nil unless they lie as `make` leaves them.
---@param tensors rille.Tensor[]
---@param dim integer before which all sizes are 1
---@return rille.Tensor?
function adjacent.whole(tensors, dim)
  local first, size, count = tensors[1], 0, 0
  for _, tensor in ipairs(tensors) do
    local whole = handle.checked(tensor, "a weight")._storage.whole
    if whole == nil or whole ~= first._storage.whole or not tensor:is_contiguous() then
      return nil
    elseif handle.address(tensor) - count ~= whole.data then
      return nil
    end
    size, count = size + tensor._shape[dim], count + tensor._count
  end
  local shape, storage = shapes.with(first._shape, dim, size), C.rille_storage_retain(first._storage.whole)
  return handle.wrap(storage, 0, shape, shapes.strides(shape), first._dtype, first._device)
end

--- Moves the tensors' elements into one allocation, unless they are in one. Older views keep the old elements.
---@param tensors rille.Tensor[] of one dtype and device
function adjacent.make(tensors)
  local dtype, device = tensors[1]._dtype, tensors[1]._device
  if tensors[1]._storage.whole ~= nil then
    return
  end
  local whole, skipped = handle.empty({ tables.sum(tables.pluck(tensors, "_count")) }, dtype, device), 0
  for _, tensor in ipairs(tensors) do
    local storage = C.rille_storage_part(whole._storage, skipped * dtypes.INFO[dtype].size)
    assert(storage ~= nil, "out of memory")
    local part = handle.wrap(storage, 0, tensor._shape, shapes.strides(tensor._shape), dtype, device)
    kernels.get("copy")(part, tensor)
    meta.settle(tensor, part)
    part:free()
    skipped = skipped + tensor._count
  end
  whole:free()
end

return adjacent
