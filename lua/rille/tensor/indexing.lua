--- Picking elements by index, and `t[i]`. Indices count from 0; they are integer tensors or Lua lists.
local autograd = require("rille.tensor.autograd")
local check = require("rille.base.check")
local create = require("rille.tensor.create")
local elementwise = require("rille.tensor.elementwise")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local raw = require("rille.tensor.raw")
local scope = require("rille.tensor.scope")
local shapes = require("rille.tensor.shapes")
local views = require("rille.tensor.views")

---@class rille.Tensor
local Tensor = handle.Tensor

local composed = elementwise.composed
local gather, scatter = kernels.get("gather"), kernels.get("scatter")

--- Picks along `dim` by an [A, N, B] index, into a result of `shape`.
local pick = autograd.op({
  name = "gather",
  forward = function(context, x, dim, index, shape)
    context:save(index)
    context.folded = shapes.around(x._shape, dim)
    return handle.view(gather(raw.reshaped(x, context.folded), index), shape)
  end,
  backward = function(context, grad)
    local index, total = context:saved(), assert(context:grad_buffer(1))
    scatter(handle.view(total, context.folded), index, raw.reshaped(grad, index._shape), "add")
  end,
})

--- Picks whole entries along a dimension, which the shape of `indices` replaces. Indices count from 0.
---@type fun(self: rille.Tensor, dim: integer, indices: rille.Tensor|table): rille.Tensor
Tensor.index_select = composed(function(x, dim, indices)
  dim, indices = views.dimension(x, dim, "index_select"), create.indices(indices, x._device, "index_select: indices")
  local shape = shapes.without(x._shape, dim)
  for d, size in ipairs(indices._shape) do
    table.insert(shape, dim + d - 1, size)
  end
  local index = handle.view(indices, shapes.with(shapes.around(x._shape, dim), 2, indices._count), { 0, 1, 0 })
  return pick(x, dim, index, shape)
end)

--- An index that has the tensor's shape except along `dim`, folded to [A, N, B]; and its own shape.
---@param x rille.Tensor
---@param dim integer
---@param index any
---@param what string
---@return rille.Tensor
---@return integer[]
local function folded_index(x, dim, index, what)
  index = create.indices(index, x._device, what .. ": index")
  if not shapes.equal_except(index._shape, x._shape, dim) then
    local got, wanted = shapes.text(index._shape), shapes.text(x._shape)
    errors.raise("%s: the index is %s, but must match %s in every dimension except %d", what, got, wanted, dim)
  end
  return handle.view(index, shapes.around(index._shape, dim)), index._shape
end

--- Picks elements along a dimension: for dim 2, `result[i][j]` is the element of row i that `index[i][j]` names.
--- Indices count from 0, and `index` must match the tensor in every other dimension.
---@type fun(self: rille.Tensor, dim: integer, index: rille.Tensor|table): rille.Tensor
Tensor.gather = composed(function(x, dim, index)
  dim = views.dimension(x, dim, "gather")
  return pick(x, dim, folded_index(x, dim, index, "gather"))
end)

--- 1 for each entry of the index that no later one overwrites.
---@param index rille.Tensor
---@param folded integer[]
---@return rille.Tensor
local function last_writers(index, folded)
  local count = index._shape[2]
  local writers =
    handle.view(create.arange(count, { dtype = "i32", device = index._device }), index._shape, { 0, 1, 0 })
  local last = raw.full(0, folded, "i32", index._device)
  scatter(last, index, writers, "set")
  return gather(last, index):eq(writers)
end

local place = autograd.op({
  name = "scatter",
  forward = function(context, x, source, dim, index, mode)
    context:save(index)
    context.folded, context.source_shape, context.mode = shapes.around(x._shape, dim), source._shape, mode
    local result = kernels.copy_of(x)
    scatter(handle.view(result, context.folded), index, raw.reshaped(source, index._shape), mode)
    return result
  end,
  backward = function(context, grad)
    local index = context:saved()
    local picked = gather(raw.reshaped(grad, context.folded), index)
    if context.mode == "set" then
      picked, grad = picked * last_writers(index, context.folded), kernels.copy_of(grad)
      scatter(handle.view(grad, context.folded), index, raw.constant(0, index._shape, "f32", index._device), "set")
    end
    return grad, handle.view(picked, context.source_shape)
  end,
})

---@param what string
---@param mode string
---@return fun(self: rille.Tensor, dim: integer, index: rille.Tensor|table, source: rille.Operand): rille.Tensor
local function scatterer(what, mode)
  return composed(function(x, dim, index, source)
    dim = views.dimension(x, dim, what)
    local folded, shape = folded_index(x, dim, index, what)
    if type(source) == "number" then
      source = raw.constant(create.element(source, x._dtype, what), {}, x._dtype, x._device)
    end
    return place(x, handle.checked(source, what .. ": the source"):expand(shape), dim, folded, mode)
  end)
end

--- A copy with `source` written where gather would read. Of repeated indices, the last counts.
Tensor.scatter = scatterer("scatter", "set")
--- A copy with `source` added where gather would read.
Tensor.scatter_add = scatterer("scatter_add", "add")

--- `t[key]`, for a key that is not a name.
---@param tensor rille.Tensor
---@param key any
---@return rille.Tensor
local function entry(tensor, key)
  if type(key) ~= "number" then
    errors.raise("t[i] takes one position, got %s; use index_select, narrow or masked_fill", check.describe(key))
  end
  return tensor:select(1, key)
end

---@param tensor rille.Tensor
---@param key any
---@return any
function handle.metatable.__index(tensor, key)
  if type(key) == "string" then
    return Tensor[key]
  end
  return entry(tensor, key)
end

---@param tensor rille.Tensor
---@param key any
---@param value any
function handle.metatable.__newindex(tensor, key, value)
  if type(key) ~= "string" then
    scope(function()
      local is_list = type(value) == "table" and not handle.is_tensor(value)
      entry(tensor, key):copy_(
        is_list and create.tensor(value, { dtype = tensor._dtype, device = tensor._device }) or value
      )
    end)
  elseif Tensor[key] then
    errors.raise("%s is a method of tensors, and cannot be assigned to; call t:%s(...)", key, key)
  else
    rawset(tensor, key, value)
  end
end
