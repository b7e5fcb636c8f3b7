--- Small tensor operations that autograd does not see, for the engine and for the insides of ops.
local dtypes = require("rille.tensor.dtypes")
local errors = require("rille.base.errors")
local ffi = require("ffi")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local shapes = require("rille.tensor.shapes")
local transfer = require("rille.tensor.transfer")

local raw = {}

local binary, copy = kernels.get("binary"), kernels.get("copy")

--- A view that repeats the tensor to fill `shape`, as NumPy broadcasts.
---@param tensor rille.Tensor
---@param shape integer[]
---@param what string
---@return rille.Tensor
function raw.expanded(tensor, shape, what)
  local added, strides = #shape - #tensor._shape, shapes.new(#shape)
  local fits = added >= 0
  for d = 1, #shape do
    local size = tensor._shape[d - added] or 1
    fits = fits and (size == 1 or size == shape[d])
    strides[d] = size == shape[d] and tensor._strides[d - added] or 0
  end
  if not fits then
    errors.raise("%s: cannot broadcast %s to %s", what, shapes.text(tensor._shape), shapes.text(shape))
  end
  return handle.view(tensor, shape, strides)
end

--- One number seen at every place of `shape`. It is stored as f32, or as i64 for an integer dtype.
---@param value number
---@param shape integer[]
---@param dtype rille.Dtype
---@param device rille.Device
---@return rille.Tensor
function raw.constant(value, shape, dtype, device)
  local scalar, element = handle.to_fill({}, dtypes.is_floating(dtype) and "f32" or "i64")
  element[0] = value
  scalar = transfer.placed(scalar, device)
  local view = raw.expanded(scalar, shape, "constant")
  scalar:free()
  return view
end

---@param value number
---@param shape integer[]
---@param dtype rille.Dtype
---@param device rille.Device
---@return rille.Tensor
function raw.full(value, shape, dtype, device)
  local tensor, constant = handle.empty(shape, dtype, device), raw.constant(value, shape, dtype, device)
  copy(tensor, constant)
  constant:free()
  return tensor
end

--- A contiguous tensor in `dtype`: a view where the tensor is that already, and else a copy.
---@param tensor rille.Tensor
---@param dtype? rille.Dtype
---@return rille.Tensor
function raw.contiguous(tensor, dtype)
  local as_it_is = tensor:is_contiguous() and tensor._dtype == (dtype or tensor._dtype)
  return as_it_is and handle.view(tensor) or kernels.copy_of(tensor, dtype)
end

--- The same elements in another shape: a view where the tensor is contiguous.
---@param tensor rille.Tensor
---@param shape integer[]
---@return rille.Tensor
function raw.reshaped(tensor, shape)
  if tensor:is_contiguous() then
    return handle.view(tensor, shape)
  end
  local copied = kernels.copy_of(tensor)
  local view = handle.view(copied, shape)
  copied:free()
  return view
end

---@param tensor rille.Tensor
---@param dim integer
---@param first integer from 1
---@param count integer
---@return rille.Tensor
function raw.narrowed(tensor, dim, first, count)
  local offset = tensor._offset + (first - 1) * tensor._strides[dim]
  return handle.view(tensor, shapes.with(tensor._shape, dim, count), tensor._strides, offset)
end

--- The elements in order, as a string.
---@param tensor rille.Tensor
---@return string
function raw.bytes_of(tensor)
  local near = raw.contiguous(transfer.to(tensor, "cpu"))
  return ffi.string(handle.pointer(near), near._count * dtypes.INFO[near._dtype].size)
end

--- The inverse, on the CPU.
---@param bytes string
---@param shape? integer[] by default a vector of u8
---@param dtype? rille.Dtype
---@return rille.Tensor
function raw.from_bytes(bytes, shape, dtype)
  local tensor, elements = handle.to_fill(shape or { #bytes }, dtype or "u8")
  ffi.copy(elements, bytes, #bytes)
  return tensor
end

--- a + b of one shape, in `out`, which may be either of them.
---@param out rille.Tensor
---@param a rille.Tensor
---@param b rille.Tensor
---@return rille.Tensor out
function raw.add(out, a, b)
  binary(out, a, b, "add")
  return out
end

return raw
