--- Meta tensors: weights with a shape and no storage. Their elements can come and go while the handle stays, so that
--- layers and the tape can hold on to it. Without elements, one is a view of a void: one NaN, which kernels refuse.
local handle = require("rille.tensor.handle")
local raw = require("rille.tensor.raw")

---@class rille.Tensor
---@field _is_meta? boolean it may lose its elements, so the tape saves this very handle and not a view

local meta = {}

---@type table<string, rille.Tensor> by dtype and device
local voids = {}

---@param shape integer[]
---@param dtype rille.Dtype
---@param device rille.Device
---@return rille.Tensor
local function void(shape, dtype, device)
  if not voids[dtype .. device] then
    voids[dtype .. device] = raw.full(0 / 0, {}, dtype, device):keep()
    voids[dtype .. device]._storage.is_void = true
  end
  return raw.expanded(voids[dtype .. device], shape, "meta")
end

---@param tensor rille.Tensor
---@param view rille.Tensor which is used up
local function become(tensor, view)
  tensor:free()
  tensor._storage, tensor._offset, tensor._strides = view._storage, view._offset, view._strides
  view._storage = false
end

---@param shape integer[]
---@param dtype rille.Dtype
---@param device rille.Device
---@return rille.Tensor
function meta.new(shape, dtype, device)
  local tensor = void(shape, dtype, device):keep()
  tensor._is_meta = true
  return tensor
end

--- Lets go of the tensor's elements.
---@param tensor rille.Tensor
function meta.empty(tensor)
  become(tensor, void(tensor._shape, tensor._dtype, tensor._device))
  tensor._is_meta = true
end

--- Makes the tensor a view of the first elements of `values`.
---@param tensor rille.Tensor
---@param values rille.Tensor contiguous, and of the tensor's dtype and device
function meta.fill(tensor, values)
  become(tensor, handle.view(values, tensor._shape))
end

--- As `fill`, for good: it is an ordinary tensor from now on.
---@param tensor rille.Tensor
---@param values rille.Tensor
function meta.settle(tensor, values)
  meta.fill(tensor, values)
  tensor._is_meta = nil
end

return meta
