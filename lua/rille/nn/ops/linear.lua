--- The linear layer's op, with LoRA's term. `matrix.lua` has its products.
local Matrix = require("rille.nn.ops.matrix")
local async = require("rille.base.async")
local autograd = require("rille.tensor.autograd")
local dtypes = require("rille.tensor.dtypes")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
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

local X, WEIGHT, BIAS, A, B = 1, 2, 3, 6, 7

--- Takes x, the weight, the bias or nil, `in_out`, the residual or nil, and perhaps LoRA's A, B and scale.
linear.apply = autograd.op({
  name = "linear",
  forward = function(context, x, weight, bias, in_out, residual, a, b, scale)
    linear.check(x, weight, in_out, "linear")
    local shape = shapes.with(x._shape, #x._shape, weight._shape[in_out and 2 or 1])
    check_terms(x, bias, residual, shape)
    local low = a
      and as_rows(through_hook(a, function()
        return Matrix.of(a):project(as_rows(x), x._dtype):mul_(scale)
      end))
    context:save((context:needs(WEIGHT) or context:needs(A)) and x or nil, weight, a, b, low)
    context.shape, context.in_out, context.scale = x._shape, in_out, scale
    local y = through_hook(weight, function()
      local terms = { bias = bias, residual = residual and as_rows(residual), low = low, up = b }
      return Matrix.of(weight, in_out):project(as_rows(x), x._dtype, terms)
    end)
    return handle.view(y, shape)
  end,
  backward = function(context, grad)
    local x, weight, a, b, low = context:saved()
    local dy, dlow, dx = as_rows(grad), nil, nil
    x = x and as_rows(x)
    add_gradient(context, WEIGHT, context.in_out and x or dy, context.in_out and dy or x)
    if a then
      dlow = handle.empty(low._shape, low._dtype, low._device)
      Matrix.of(b):project_back(dlow, dy, {})
      add_gradient(context, A, dlow:mul_(context.scale), x)
      add_gradient(context, B, dy, low)
    end
    if context:needs(X) then
      dx = handle.empty(context.shape, grad._dtype, grad._device)
      local earlier = context:_take_grad(X)
      local terms = { residual = earlier and as_rows(earlier), low = dlow, up = a }
      Matrix.of(weight, context.in_out):project_back(as_rows(dx), dy, terms)
    end
    return dx, nil, context:needs(BIAS) and dy:sum(1, { dtype = "f32" }), nil, grad
  end,
})

return linear
