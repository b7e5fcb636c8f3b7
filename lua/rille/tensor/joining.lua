--- Joining tensors along a dimension, and splitting one.
local autograd = require("rille.tensor.autograd")
local check = require("rille.base.check")
local dtypes = require("rille.tensor.dtypes")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local raw = require("rille.tensor.raw")
local scope = require("rille.tensor.scope")
local shapes = require("rille.tensor.shapes")
local tables = require("rille.base.tables")
local views = require("rille.tensor.views")

---@class rille.Tensor
local Tensor = handle.Tensor

local joining = {}

local copy = kernels.get("copy")

--- As `split`, outside autograd.
---@param tensor rille.Tensor
---@param sizes integer[]
---@param dim integer
---@return rille.Tensor[]
local function slots_of(tensor, sizes, dim)
  local slots, first = {}, 1
  for i, size in ipairs(sizes) do
    slots[i] = raw.narrowed(tensor, dim, first, size)
    first = first + size
  end
  return slots
end

local join = autograd.op({
  name = "cat",
  forward = function(context, dim, ...)
    local parts = { ... }
    local size, dtype = 0, parts[1]._dtype
    context.dim, context.sizes = dim, {}
    for i, part in ipairs(parts) do
      context.sizes[i] = part._shape[dim]
      size = size + part._shape[dim]
      dtype = dtypes.promote(dtype, part._dtype)
    end
    local result = handle.empty(shapes.with(parts[1]._shape, dim, size), dtype, parts[1]._device)
    for i, slot in ipairs(slots_of(result, context.sizes, dim)) do
      copy(slot, parts[i])
    end
    return result
  end,
  backward = function(context, grad)
    return nil, unpack(slots_of(grad, context.sizes, context.dim))
  end,
})

-- An op's arguments go through Lua's stack, so a long list is joined in batches.
local MOST_AT_ONCE = 1000

---@param tensors rille.Tensor[]
---@param dim integer
---@return rille.Tensor
local function join_all(tensors, dim)
  local batches = {}
  for first = 1, #tensors, MOST_AT_ONCE do
    batches[#batches + 1] = join(dim, unpack(tensors, first, math.min(#tensors, first + MOST_AT_ONCE - 1)))
  end
  return batches[2] and join_all(batches, dim) or batches[1]
end

---@param tensors any
---@param what string
---@return rille.Tensor first
local function check_list(tensors, what)
  if handle.is_tensor(tensors) or #check.type(tensors, "table", what .. ": its first argument") == 0 then
    errors.raise("%s: its first argument must be a list of at least one tensor", what)
  end
  for i, tensor in ipairs(tensors) do
    handle.checked(tensor, what .. ": entry " .. i)
  end
  return tensors[1]
end

--- Joins tensors along a dimension that they have; the first by default.
---@param tensors rille.Tensor[]
---@param dim? integer
---@return rille.Tensor
function joining.cat(tensors, dim)
  local first = check_list(tensors, "cat")
  dim = views.dimension(first, dim or 1, "cat")
  for i, tensor in ipairs(tensors) do
    if not shapes.equal_except(tensor._shape, first._shape, dim) then
      local got, wanted = shapes.text(tensor._shape), shapes.text(first._shape)
      errors.raise("cat: entry %d is %s, but must match %s in every dimension except %d", i, got, wanted, dim)
    end
  end
  return scope(join_all, tensors, dim)
end

--- Joins tensors of one shape along a new dimension; the first by default.
---@param tensors rille.Tensor[]
---@param dim? integer
---@return rille.Tensor
function joining.stack(tensors, dim)
  local first = check_list(tensors, "stack")
  dim = shapes.position(dim or 1, #first._shape + 1, "stack: dim")
  return scope(function()
    local slices = {}
    for i, tensor in ipairs(tensors) do
      if not shapes.equal(tensor._shape, first._shape) then
        local got, wanted = shapes.text(tensor._shape), shapes.text(first._shape)
        errors.raise("stack: entry %d is %s, but entry 1 is %s", i, got, wanted)
      end
      slices[i] = tensor:unsqueeze(dim)
    end
    return join_all(slices, dim)
  end)
end

--- Views of the given sizes along a dimension; the first by default.
---@param sizes integer[]
---@param dim? integer
---@return rille.Tensor[]
function Tensor:split(sizes, dim)
  dim = views.dimension(self, dim or 1, "split")
  local total = tables.sum(tables.map(check.type(sizes, "table", "split: sizes"), check.integer, "split: a size", 0))
  if total ~= self._shape[dim] then
    errors.raise("split: the sizes add up to %d, which is not dimension %d of %s", total, dim, handle.describe(self))
  end
  local parts, first = {}, 1
  for i, size in ipairs(sizes) do
    parts[i] = self:narrow(dim, first, size)
    first = first + size
  end
  return parts
end

--- As `Tensor:split`, with the parts as separate results. It is one op, so backward fills the whole gradient once.
---@type fun(x: rille.Tensor, sizes: integer[], dim: integer): ...
joining.split = autograd.op({
  name = "split",
  forward = function(context, x, sizes, dim)
    context.sizes, context.dim = sizes, dim
    context.shape, context.dtype, context.device = x._shape, x._dtype, x._device
    return unpack(slots_of(x, sizes, dim))
  end,
  backward = function(context, ...)
    local whole, grads = handle.empty(context.shape, context.dtype, context.device), { ... }
    for i, slot in ipairs(slots_of(whole, context.sizes, context.dim)) do
      copy(slot, grads[i] or raw.constant(0, slot._shape, context.dtype, context.device))
    end
    return whole
  end,
})

joining.slots_of = slots_of

return joining
