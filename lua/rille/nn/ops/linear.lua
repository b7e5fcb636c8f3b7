--- The linear layer's op, with LoRA's term. `matrix.lua` has its products.
local Matrix = require("rille.nn.ops.matrix")
local async = require("rille.base.async")
local autograd = require("rille.tensor.autograd")
local dtypes = require("rille.tensor.dtypes")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local joining = require("rille.tensor.joining")
local kernels = require("rille.tensor.kernels")
local raw = require("rille.tensor.raw")
local shapes = require("rille.tensor.shapes")
local task_local = require("rille.base.task_local")

local linear = {}

local matmul, operand = kernels.get("matmul"), Matrix.operand

--- Raises unless the last dimension of `x` is what the weight takes.
---@param x any
---@param weight any
---@param in_out boolean
---@param what string
function linear.check(x, weight, in_out, what)
  local shape = handle.checked(weight, what .. ": weight")._shape
  local width = handle.checked(x, what .. ": the input")._shape[#x._shape]
  if #shape ~= 2 or width ~= shape[in_out and 1 or 2] or x._dtype ~= weight._dtype then
    local expected = handle.describe(weight) .. ", which is " .. (in_out and "[inputs, outputs]" or "[outputs, inputs]")
    errors.raise("%s: the input %s does not fit the weight %s", what, handle.describe(x), expected)
  elseif not dtypes.is_floating(x._dtype) then
    errors.raise("%s: needs f32 or bf16, got %s", what, handle.describe(x))
  elseif
    not weight._int8
    and weight._strides[1] ~= 1
    and weight._strides[2] ~= 1
    and math.min(shape[1], shape[2]) > 1
  then
    errors.raise("%s: the weight is a view with gaps in both dimensions; pass weight:contiguous()", what)
  end
end

--- The weight's rows at these ids, as for an embedding. Differentiable.
---@param weight rille.Tensor
---@param ids rille.Tensor
---@return rille.Tensor
function linear.rows(weight, ids)
  return weight._int8 and weight._int8:rows(ids, weight._dtype) or weight:index_select(1, ids)
end

--- Adds leftᵀ · right to an f32 gradient.
---@param total rille.Tensor
---@param left rille.Tensor
---@param right rille.Tensor
function linear.accumulate(total, left, right)
  total = operand(total)
  matmul(total, operand(left, true), operand(right), total)
end

---@param x rille.Tensor
---@return rille.Tensor
local function as_rows(x)
  if #x._shape == 2 and x:is_contiguous() then
    return x
  end
  return raw.reshaped(x, { shapes.count(x._shape, 1, #x._shape - 1), x._shape[#x._shape] })
end

--- Stands in for a linear layer's forward product, and gives its contiguous result.
---@alias rille.ProductHook fun(weight: rille.Tensor, compute: fun(): rille.Tensor): rille.Tensor

--- Calls `fn(...)` with this task's products going through the hook, if there is one.
---@param hook? rille.ProductHook
---@param fn function
---@param ... any
---@return any ...
function linear.with_hook(hook, fn, ...)
  return task_local.with("product_hook", hook, fn, ...)
end

---@param weight rille.Tensor
---@param compute fun(): rille.Tensor
---@return rille.Tensor
local function through_hook(weight, compute)
  local hook = async.state().product_hook
  return hook and hook(weight, compute) or compute()
end

---@param x rille.Tensor
---@param bias any
---@param residual any
---@param shape integer[] of the result
local function check_terms(x, bias, residual, shape)
  if bias ~= nil and not shapes.equal(handle.checked(bias, "linear: bias")._shape, { shape[#shape] }) then
    errors.raise("linear: the bias must be [%d], got %s", shape[#shape], handle.describe(bias))
  elseif residual ~= nil then
    handle.checked(residual, "linear: residual")
    if residual._dtype ~= x._dtype or not shapes.equal(residual._shape, shape) then
      local text = "linear: the residual must be %s%s, got %s"
      errors.raise(text, x._dtype, shapes.text(shape), handle.describe(residual))
    end
  end
end

--- Adds leftᵀ · right to the gradient of a weight, which is the op's argument of that number.
---@param context rille.OpContext
---@param index integer
---@param left rille.Tensor
---@param right rille.Tensor
local function add_gradient(context, index, left, right)
  if context:_lacks_grad(index) then
    local grad = handle.empty({ left._shape[2], right._shape[2] }, "f32", left._device)
    matmul(operand(grad), operand(left, true), operand(right))
    context:_set_grad(index, grad)
  elseif context:needs(index) then
    linear.accumulate(assert(context:grad_buffer(index)), left, right)
  end
end

--- What a product multiplies by: one layer's parameters, or those of several that are fused.
---@class rille.Projection
---@field matrix rille.Matrix
---@field outputs integer
---@field in_out? boolean
---@field bias? rille.Tensor
---@field a? rille.Tensor LoRA's, as are `b` and `scale`
---@field b? rille.Tensor
---@field scale? number
---@field widths? integer[] the outputs of each fused layer

--- The op's arguments. The first layer's four parameters follow the projection, and then the next layer's.
local X, PROJECTION, WEIGHT, BIAS, A, B = 1, 3, 1, 2, 3, 4

--- Gives one layer's parameters their gradients, and sets `dx` to its part of x's, plus `earlier`.
---@param context rille.OpContext
---@param layer integer
---@param dy rille.Tensor
---@param saved any[]
---@param dx? rille.Tensor
---@param earlier? rille.Tensor
local function pass_back(context, layer, dy, saved, dx, earlier)
  local x, low, first, dlow = saved[1], saved[2], PROJECTION + 4 * (layer - 1), nil
  local weight, a, b = saved[first + WEIGHT], saved[first + A], saved[first + B]
  add_gradient(context, first + WEIGHT, context.in_out and x or dy, context.in_out and dy or x)
  if a then
    local rank = a._shape[1]
    dlow = handle.empty({ dy._shape[1], rank }, low._dtype, low._device)
    Matrix.of(b):project_back(dlow, dy, { scale = context.scale })
    add_gradient(context, first + A, dlow, x)
    add_gradient(context, first + B, dy, raw.narrowed(low, 2, (layer - 1) * rank + 1, rank))
  end
  if dx then
    Matrix.of(weight, context.in_out):project_back(dx, dy, { residual = earlier, low = dlow, up = a })
  end
end

--- Takes x, a residual or nil, the projection, and each layer's weight, bias, A and B. Gives each layer's result.
linear.project = autograd.op({
  name = "linear",
  forward = function(context, x, residual, all, ...)
    local weight, _, a = ...
    local shape, widths = shapes.with(x._shape, #x._shape, all.outputs), all.widths
    check_terms(x, all.bias, residual, shape)
    local low = a
      and as_rows(through_hook(a, function()
        return Matrix.of(all.a):project(as_rows(x), x._dtype, { scale = all.scale })
      end))
    if context._inputs then
      local parameters, needs_x = { ... }, false
      for before = 0, select("#", ...) - 1, 4 do
        needs_x = needs_x or context:needs(PROJECTION + before + WEIGHT) or context:needs(PROJECTION + before + A)
        parameters[before + BIAS] = nil
      end
      context:save(needs_x and x or nil, low, nil, unpack(parameters, 1, select("#", ...)))
      context.shape, context.in_out, context.scale = x._shape, all.in_out, all.scale
    end
    local y = through_hook(weight, function()
      local terms = { bias = all.bias, residual = residual and as_rows(residual), low = low, up = all.b }
      terms.second, terms.third = widths and widths[1], widths and widths[3] and widths[1] + widths[2]
      return all.matrix:project(as_rows(x), x._dtype, terms)
    end)
    y = handle.view(y, shape)
    if widths then
      return unpack(joining.slots_of(y, widths, #shape))
    end
    return y
  end,
  backward = function(context, ...)
    local saved, layers = { context:saved() }, select("#", ...)
    local grads, earlier = { nil, (...) }, context:_take_grad(X)
    saved[1], earlier = saved[1] and as_rows(saved[1]), earlier and as_rows(earlier)
    for layer = layers, 1, -1 do
      local grad, bias = select(layer, ...), PROJECTION + 4 * (layer - 1) + BIAS
      if grad then
        grads[X] = grads[X] or context:needs(X) and handle.empty(context.shape, grad._dtype, grad._device) or nil
        local dy, dx = as_rows(grad), grads[X] and as_rows(grads[X])
        pass_back(context, layer, dy, saved, dx, earlier)
        earlier, grads[bias] = dx, context:needs(bias) and dy:sum(1, { dtype = "f32" })
      end
    end
    return unpack(grads, 1, PROJECTION + 4 * layers)
  end,
})

--- x · weightᵀ + bias + residual + scale · x · aᵀ · bᵀ
---@param x rille.Tensor
---@param weight rille.Tensor
---@param bias? rille.Tensor
---@param in_out boolean
---@param residual? rille.Tensor
---@param a? rille.Tensor
---@param b? rille.Tensor
---@param scale? number
---@return rille.Tensor
function linear.apply(x, weight, bias, in_out, residual, a, b, scale)
  linear.check(x, weight, in_out, "linear")
  local matrix, outputs = Matrix.of(weight, in_out), weight._shape[in_out and 2 or 1]
  local all = { matrix = matrix, outputs = outputs, in_out = in_out, bias = bias, a = a, b = b, scale = scale }
  return linear.project(x, residual, all, weight, bias, a, b)
end

return linear
