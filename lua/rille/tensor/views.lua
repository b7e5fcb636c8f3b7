--- Views and conversions. Each result is a new handle, and shares its storage with the tensor where it can.
local autograd = require("rille.tensor.autograd")
local check = require("rille.base.check")
local device = require("rille.tensor.device")
local dtypes = require("rille.tensor.dtypes")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local raw = require("rille.tensor.raw")
local shapes = require("rille.tensor.shapes")
local transfer = require("rille.tensor.transfer")

---@class rille.Tensor
local Tensor = handle.Tensor

local views = {}

local copy = kernels.get("copy")

--- A dimension of a live tensor, from 1.
---@param tensor rille.Tensor
---@param dim any
---@param what string
---@return integer
function views.dimension(tensor, dim, what)
  return shapes.position(dim, #handle.checked(tensor, what .. ": the tensor")._shape, what .. ": dim")
end

--- Undoes broadcasting in a gradient: sums over the dimensions that `shape` lacks or has as 1.
---@param grad rille.Tensor
---@param shape integer[]
---@return rille.Tensor
function views.sum_to(grad, shape)
  local added = #grad._shape - #shape
  for d = 1, #grad._shape do
    if grad._shape[d] ~= (shape[d - added] or 1) then
      grad = grad:sum(d, { keepdim = true, dtype = "f32" })
    end
  end
  return added > 0 and raw.reshaped(grad, shape) or grad
end

local reshape = autograd.op({
  name = "reshape",
  forward = function(context, x, shape, strides)
    context.shape = x._shape
    return strides and handle.view(x, shape, strides) or raw.reshaped(x, shape)
  end,
  backward = function(context, grad)
    return raw.reshaped(grad, context.shape)
  end,
})

--- The same elements in another shape, in which one size may be -1. Copies if the tensor is not contiguous.
---@param shape integer[]
---@return rille.Tensor
function Tensor:reshape(shape)
  local sizes = shapes.checked(shape, "reshape", -1)
  local open
  local known = 1
  for d, size in ipairs(sizes) do
    if size ~= -1 then
      known = known * size
    elseif open then
      errors.raise("reshape: only one size may be -1, got %s", shapes.text(sizes))
    else
      open = d
    end
  end
  local count = handle.checked(self, "reshape: the tensor")._count
  if open and known > 0 and count % known == 0 then
    sizes[open] = count / known
  elseif open or known ~= count then
    errors.raise("reshape: %s does not fit the shape %s", handle.describe(self), shapes.text(sizes))
  end
  return reshape(self, sizes)
end

--- Adds a dimension of size 1, which becomes number `dim`.
---@param dim integer
---@return rille.Tensor
function Tensor:unsqueeze(dim)
  local shape, strides = shapes.copy(handle.checked(self, "unsqueeze: the tensor")._shape), shapes.copy(self._strides)
  dim = shapes.position(dim, #shape + 1, "unsqueeze: dim")
  table.insert(shape, dim, 1)
  table.insert(strides, dim, 1)
  return reshape(self, shape, strides)
end

--- A view of a matrix's rows, cut into pieces of this width: [N, D] as [N, D / width, width].
---@param matrix rille.Tensor
---@param width integer
---@return rille.Tensor
function views.unflattened(matrix, width)
  local shape, strides = matrix._shape, matrix._strides
  return reshape(matrix, { shape[1], shape[2] / width, width }, { strides[1], width * strides[2], strides[2] })
end

--- Removes a dimension of size 1.
---@param dim integer
---@return rille.Tensor
function Tensor:squeeze(dim)
  dim = views.dimension(self, dim, "squeeze")
  if self._shape[dim] ~= 1 then
    errors.raise("squeeze: dimension %d of %s is not of size 1", dim, handle.describe(self))
  end
  return reshape(self, shapes.without(self._shape, dim), shapes.without(self._strides, dim))
end

local permute = autograd.op({
  name = "permute",
  forward = function(context, x, order)
    local shape, strides = {}, {}
    context.inverse = {}
    for d, from in ipairs(order) do
      shape[d], strides[d] = x._shape[from], x._strides[from]
      context.inverse[from] = d
    end
    return handle.view(x, shape, strides)
  end,
  backward = function(context, grad)
    return grad:permute(context.inverse)
  end,
})

--- A view in which dimension d is the tensor's dimension `order[d]`.
---@param order integer[]
---@return rille.Tensor
function Tensor:permute(order)
  local dims, used, distinct = {}, {}, 0
  for d, dim in ipairs(check.type(order, "table", "permute: the order")) do
    dims[d] = views.dimension(self, dim, "permute")
    distinct = distinct + (used[dims[d]] and 0 or 1)
    used[dims[d]] = true
  end
  if #dims ~= #self._shape or distinct ~= #dims then
    errors.raise("permute: %s does not name each dimension of %s once", shapes.text(order), handle.describe(self))
  end
  return permute(self, dims)
end

--- A view with two dimensions swapped.
---@param first integer
---@param second integer
---@return rille.Tensor
function Tensor:transpose(first, second)
  first, second = views.dimension(self, first, "transpose"), views.dimension(self, second, "transpose")
  local order = {}
  for d = 1, #self._shape do
    order[d] = d == first and second or d == second and first or d
  end
  return permute(self, order)
end

local narrow = autograd.op({
  name = "narrow",
  forward = function(context, x, dim, first, count)
    context.shape, context.dim, context.first = x._shape, dim, first
    return raw.narrowed(x, dim, first, count)
  end,
  backward = function(context, grad)
    local whole = raw.full(0, context.shape, grad._dtype, grad._device)
    copy(raw.narrowed(whole, context.dim, context.first, grad._shape[context.dim]), grad)
    return whole
  end,
})

--- A view of `count` entries along a dimension, from number `first`.
---@param dim integer
---@param first integer
---@param count integer
---@return rille.Tensor
function Tensor:narrow(dim, first, count)
  dim = views.dimension(self, dim, "narrow")
  local size = self._shape[dim]
  if not (count == 0 and first == size + 1) then
    first = shapes.position(first, size, "narrow: first")
  end
  return narrow(self, dim, first, check.integer(count, "narrow: count", 0, size - first + 1))
end

--- A view of one entry along a dimension, which the result lacks. `t[i]` is `t:select(1, i)`.
---@param dim integer
---@param position integer
---@return rille.Tensor
function Tensor:select(dim, position)
  dim = views.dimension(self, dim, "select")
  local slice = narrow(self, dim, shapes.position(position, self._shape[dim], "select: the position"), 1)
  local result = slice:squeeze(dim)
  slice:free()
  return result
end

local expand = autograd.op({
  name = "expand",
  forward = function(context, x, shape)
    context.shape = x._shape
    return raw.expanded(x, shape, "expand")
  end,
  backward = function(context, grad)
    return views.sum_to(grad, context.shape)
  end,
})

--- Broadcasts to a shape without copying.
---@param shape integer[]
---@return rille.Tensor
function Tensor:expand(shape)
  return expand(handle.checked(self, "expand: the tensor"), shapes.checked(shape, "expand"))
end

local convert = autograd.op({
  name = "to",
  forward = function(context, x, make, target)
    context.device = x._device
    return make(x, target)
  end,
  backward = function(context, grad)
    return grad._device == context.device and grad or transfer.to(grad, context.device)
  end,
})

--- The tensor with no gaps in memory: a view if it has none, and else a copy.
---@return rille.Tensor
function Tensor:contiguous()
  return convert(handle.checked(self, "contiguous: the tensor"), raw.contiguous)
end

--- A copy with storage of its own.
---@return rille.Tensor
function Tensor:clone()
  return convert(handle.checked(self, "clone: the tensor"), kernels.copy_of)
end

--- The tensor in another dtype, or on another device. Floats become integers by truncation, and saturate.
---@param target rille.Dtype|"cpu"|"cuda"
---@return rille.Tensor
function Tensor:to(target)
  handle.checked(self, "to: the tensor")
  if not dtypes.INFO[target] then
    check.one_of(target, { "f32", "bf16", "i32", "i64", "u8", "bool", "cpu", "cuda" }, "to: its argument")
    return convert(self, transfer.to, device.require(target, "to: device"))
  elseif target ~= self._dtype then
    return convert(self, kernels.copy_of, target)
  end
  return convert(self, handle.view)
end

return views
