--- Reductions over all elements or along one dimension, and the functions that are built from them.
local autograd = require("rille.tensor.autograd")
local check = require("rille.base.check")
local dtypes = require("rille.tensor.dtypes")
local elementwise = require("rille.tensor.elementwise")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local raw = require("rille.tensor.raw")
local shapes = require("rille.tensor.shapes")
local views = require("rille.tensor.views")

---@class rille.Tensor
local Tensor = handle.Tensor

--- A reduction goes over all elements, or along `dim` if that is given.
---@class rille.ReductionOptions
---@field keepdim? boolean the reduced dimensions stay, with size 1
---@field dtype? rille.Dtype of the result, for `sum` only

---@alias rille.Reduction fun(self: rille.Tensor, dim?: integer, options?: rille.ReductionOptions): rille.Tensor

local composed = elementwise.composed
local reduce = kernels.get("reduce")

--- Leaves in the context `kept`, the result's shape with its reduced dimensions as 1.
---@param context rille.OpContext
---@param op string
---@param x rille.Tensor
---@param dim? integer
---@param options? table
---@return rille.Tensor
local function reduced(context, op, x, dim, options)
  options = check.options(options, op == "sum" and { "keepdim", "dtype" } or { "keepdim" }, op)
  local shape = handle.checked(x, op .. ": the tensor")._shape
  dim = dim ~= nil and views.dimension(x, dim, op) or nil
  local folded = dim and shapes.around(shape, dim) or { 1, x._count, 1 }
  if folded[2] == 0 and op ~= "sum" then
    errors.raise("%s: %s has no elements to choose from", op, handle.describe(x))
  end
  context.shape, context.dim, context.kept = shape, dim, {}
  for d, size in ipairs(shape) do
    context.kept[d] = (dim or d) == d and 1 or size
  end
  local is_count = op:match("^arg") or op == "sum" and not dtypes.is_floating(x._dtype)
  local dtype = check.one_of(options.dtype or is_count and "i64" or x._dtype, dtypes.NAMES, op .. ": dtype")
  local result = handle.empty({ folded[1], folded[3] }, dtype, x._device)
  reduce(result, raw.reshaped(x, folded), op)
  return handle.view(result, options.keepdim and context.kept or dim and shapes.without(shape, dim) or {})
end

--- The sum. That of integers is i64, unless the option `dtype` says otherwise.
---@type rille.Reduction
Tensor.sum = autograd.op({
  name = "sum",
  forward = function(context, ...)
    return reduced(context, "sum", ...)
  end,
  backward = function(context, grad)
    return raw.expanded(raw.reshaped(grad, context.kept), context.shape, "sum")
  end,
})

--- argmax and argmin give integers, so their backward is never reached.
---@param op string
---@return rille.Reduction
local function extreme(op)
  return autograd.op({
    name = op,
    forward = function(context, x, ...)
      local result = reduced(context, op, x, ...)
      context:save(x, result)
      return result
    end,
    backward = function(context, grad)
      local x, result = context:saved()
      local chosen = x:eq(raw.reshaped(result, context.kept))
      return raw.reshaped(grad, context.kept) / chosen:sum(context.dim, { keepdim = true }) * chosen
    end,
  })
end

--- The largest element. Equal ones share the gradient.
Tensor.max = extreme("max")
--- The smallest element. Equal ones share the gradient.
Tensor.min = extreme("min")
--- The index of the largest element, from 0 and as i64; of equal ones, the first.
Tensor.argmax = extreme("argmax")
--- The index of the smallest element, from 0 and as i64; of equal ones, the first.
Tensor.argmin = extreme("argmin")

---@param x rille.Tensor
---@param dim? integer
---@return integer
local function length(x, dim)
  return dim and x:size(dim) or x._count
end

--- Computes in f32, and gives the result in the tensor's dtype if that is floating.
---@param name string
---@param compute fun(x: rille.Tensor, dim?: integer, options: table): rille.Tensor
---@return rille.Reduction
local function in_f32(name, compute)
  return composed(function(x, dim, options)
    dim = dim ~= nil and views.dimension(x, dim, name) or nil
    local result = compute(x:to("f32"), dim, check.options(options, { "keepdim" }, name))
    return x._dtype == "bf16" and result:to("bf16") or result
  end)
end

local KEEP = { keepdim = true }

--- The mean, computed in f32.
Tensor.mean = in_f32("mean", function(x, dim, options)
  return x:sum(dim, options) / length(x, dim)
end)

--- The variance, over n - 1.
Tensor.var = in_f32("var", function(x, dim, options)
  return (x - x:mean(dim, KEEP)):square():sum(dim, options) / math.max(0, length(x, dim) - 1)
end)

--- The standard deviation, over n - 1.
Tensor.std = in_f32("std", function(x, dim, options)
  return x:var(dim, options):sqrt()
end)

--- The largest value, as a constant to subtract before exp; 0 where it is infinite.
---@param x rille.Tensor
---@param dim? integer
---@return rille.Tensor
local function shift_for(x, dim)
  local largest = x:detach():max(dim, KEEP)
  return elementwise.where(largest:isfinite(), largest, 0)
end

--- log(sum(exp(x))), which does not overflow.
Tensor.logsumexp = in_f32("logsumexp", function(x, dim, options)
  local shift = shift_for(x, dim)
  local total = (x - shift):exp():sum(dim, options)
  return total:log() + shift:reshape(total._shape)
end)

--- The logarithm of `softmax`, along the last dimension by default.
---@type fun(self: rille.Tensor, dim?: integer): rille.Tensor
Tensor.log_softmax = in_f32("log_softmax", function(x, dim)
  local shifted = x - shift_for(x, dim or -1)
  return shifted - shifted:exp():sum(dim or -1, KEEP):log()
end)

--- exp(x) / sum(exp(x)), along the last dimension by default.
---@type fun(self: rille.Tensor, dim?: integer): rille.Tensor
Tensor.softmax = in_f32("softmax", function(x, dim)
  local weights = (x - shift_for(x, dim or -1)):exp()
  return weights / weights:sum(dim or -1, KEEP)
end)

--- A bool tensor: whether any element is not 0.
---@type rille.Reduction
Tensor.any = composed(function(x, dim, options)
  return x:ne(0):sum(dim, options):gt(0)
end)

--- A bool tensor: whether no element is 0.
---@type rille.Reduction
Tensor.all = composed(function(x, dim, options)
  return x:eq(0):sum(dim, options):eq(0)
end)
