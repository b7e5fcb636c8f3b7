--- Element-wise functions, arithmetic and comparisons, with NumPy's broadcasting.
local autograd = require("rille.tensor.autograd")
local check = require("rille.base.check")
local device = require("rille.tensor.device")
local dtypes = require("rille.tensor.dtypes")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local raw = require("rille.tensor.raw")
local scope = require("rille.tensor.scope")
local shapes = require("rille.tensor.shapes")
local views = require("rille.tensor.views")

---@class rille.Tensor
local Tensor = handle.Tensor

local elementwise = {}

--- A number stands for a tensor that is full of it.
---@alias rille.Operand rille.Tensor|number

---@alias rille.UnaryMethod fun(self: rille.Tensor): rille.Tensor
---@alias rille.BinaryMethod fun(self: rille.Operand, other: rille.Operand): rille.Tensor

local unary, binary, where = kernels.get("unary"), kernels.get("binary"), kernels.get("where")

--- A method from the unary kernel's op of that name. Integers become f32 first.
---@param name string
---@param slope fun(x: rille.Tensor, y: rille.Tensor): any dy/dx
---@return rille.UnaryMethod
local function unary_op(name, slope)
  return autograd.op({
    name = name,
    forward = function(context, x)
      local y = unary(dtypes.is_floating(handle.checked(x, name .. ": the tensor")._dtype) and x or x:to("f32"), name)
      context:save(x, y)
      return y
    end,
    backward = function(context, grad)
      local x, y = context:saved()
      return grad * slope(x:to("f32"), y:to("f32"))
    end,
  })
end

-- stylua: ignore start
local function flat() return 0 end
--- e to the power of each element.
Tensor.exp = unary_op("exp", function(_, y) return y end)
--- exp(x) - 1, without the loss of precision near 0.
Tensor.expm1 = unary_op("expm1", function(x) return x:exp() end)
--- The natural logarithm.
Tensor.log = unary_op("log", function(x) return x ^ -1 end)
--- log(1 + x), without the loss of precision near 0.
Tensor.log1p = unary_op("log1p", function(x) return (x + 1) ^ -1 end)
--- The square root.
Tensor.sqrt = unary_op("sqrt", function(_, y) return (y * 2) ^ -1 end)
--- The sine, of radians.
Tensor.sin = unary_op("sin", function(x) return x:cos() end)
--- The cosine, of radians.
Tensor.cos = unary_op("cos", function(x) return -x:sin() end)
--- The hyperbolic tangent.
Tensor.tanh = unary_op("tanh", function(_, y) return -y * y + 1 end)
--- The error function.
Tensor.erf = unary_op("erf", function(x) return (-x * x):exp() * (2 / math.sqrt(math.pi)) end)
--- 1 / (1 + exp(-x)).
Tensor.sigmoid = unary_op("sigmoid", function(_, y) return y - y * y end)
--- log(sigmoid(x)), which stays accurate far from 0.
Tensor.logsigmoid = unary_op("logsigmoid", function(x) return (-x):sigmoid() end)
--- log(1 + exp(x)), which stays accurate far from 0.
Tensor.softplus = unary_op("softplus", function(x) return x:sigmoid() end)
--- x · sigmoid(x).
Tensor.silu = unary_op("silu", function(x, y) return y + x:sigmoid() * (-y + 1) end)
--- Rounds down.
Tensor.floor = unary_op("floor", flat)
--- Rounds up.
Tensor.ceil = unary_op("ceil", flat)
--- Rounds to the nearest whole number; ties go to the even one.
Tensor.round = unary_op("round", flat)
-- stylua: ignore end

--- GELU, in its tanh form.
---@type rille.UnaryMethod
Tensor.gelu = autograd.op({
  name = "gelu",
  forward = function(context, x)
    context:save(x)
    return unary(dtypes.is_floating(handle.checked(x, "gelu: the tensor")._dtype) and x or x:to("f32"), "gelu")
  end,
  backward = function(context, grad)
    return kernels.get("gelu_backward")(grad, context:saved()) -- one kernel, since whole activations go through it
  end,
})

--- The dtype in which an operand takes part. A number follows the tensor beside it, where that can hold it.
---@param operand any
---@param other any
---@param what string
---@return rille.Dtype
local function dtype_of(operand, other, what)
  if type(operand) ~= "number" then
    if not handle.is_tensor(operand) then
      errors.raise("%s: an operand must be a tensor or a number, got %s", what, check.describe(operand))
    end
    return handle.checked(operand, what .. ": an operand")._dtype
  elseif not handle.is_tensor(other) then
    return "f32"
  end
  for _, dtype in ipairs({ other._dtype, "i32", "i64" }) do
    local info = dtypes.INFO[dtype]
    if not info.low or operand % 1 == 0 and operand >= info.low and operand <= info.high then
      return dtype
    end
  end
  return "f32"
end

--- Two operands as views of their common shape, and their common dtype.
---@param a any
---@param b any
---@param what string
---@param third? rille.Tensor another operand to broadcast with
---@return rille.Tensor
---@return rille.Tensor
---@return rille.Dtype
local function aligned(a, b, what, third)
  local dtype = dtypes.promote(dtype_of(a, b, what), dtype_of(b, a, what))
  local beside = type(a) == "table" and a or type(b) == "table" and b or third
  local place = beside and beside._device or device.default()
  a = type(a) == "number" and raw.constant(a, {}, dtype, place) or a
  b = type(b) == "number" and raw.constant(b, {}, dtype, place) or b
  local shape = shapes.broadcast(shapes.broadcast(a._shape, b._shape, what), third and third._shape or {}, what)
  return raw.expanded(a, shape, what), raw.expanded(b, shape, what), dtype
end

---@alias rille.Partial fun(grad: rille.Tensor, a: any, b: any): rille.Tensor

--- A method from the binary kernel's op of that name, given the gradient for each operand.
---@param name string
---@param partial_a rille.Partial
---@param partial_b rille.Partial
---@return rille.BinaryMethod
local function binary_op(name, partial_a, partial_b)
  local is_linear, needs_floats = name == "add" or name == "sub", name == "div" or name == "pow"
  return autograd.op({
    name = name,
    forward = function(context, a, b)
      local left, right, dtype = aligned(a, b, name)
      if not dtypes.is_floating(dtype) then
        dtype = needs_floats and "f32" or dtype == "bool" and "i32" or dtype
      end
      local result = handle.empty(left._shape, dtype, left._device)
      binary(result, left, right, name)
      if not is_linear then
        context:save(left, right)
      end
      context.shapes = { type(a) == "table" and a._shape, type(b) == "table" and b._shape }
      return result
    end,
    backward = function(context, grad)
      return context:needs(1) and views.sum_to(partial_a(grad, context:saved()), context.shapes[1]),
        context:needs(2) and views.sum_to(partial_b(grad, context:saved()), context.shapes[2])
    end,
  })
end

--- 1 where a wins, and half where the two tie.
---@type rille.Partial
local function share_of_larger(grad, a, b)
  return grad * (a:gt(b) + a:ge(b)) * 0.5
end

---@type rille.Partial
local function share_of_smaller(grad, a, b)
  return share_of_larger(grad, b, a)
end

-- stylua: ignore start
local function unchanged(grad) return grad end
--- `t + other`. The operands broadcast as in NumPy, here and in all arithmetic.
Tensor.add = binary_op("add", unchanged, unchanged)
--- `t - other`.
Tensor.sub = binary_op("sub", unchanged, function(grad) return -grad end)
--- `t * other`, element by element.
Tensor.mul = binary_op("mul", function(grad, _, b) return grad * b end, function(grad, a) return grad * a end)
--- `t / other`. Integers become f32.
Tensor.div = binary_op("div",
  function(grad, _, b) return grad / b end,
  function(grad, a, b) return -grad * (a / b) / b end)
--- `t ^ other`. Integers become f32.
Tensor.pow = binary_op("pow",
  function(grad, a, b) return grad * elementwise.where(b:eq(0), 0, b * a ^ (b - 1)) end,
  function(grad, a, b) return grad * elementwise.where(a:eq(0), 0, a ^ b * a:log()) end)
--- The larger of each pair of elements. Equal ones share the gradient.
Tensor.maximum = binary_op("maximum", share_of_larger, share_of_smaller)
--- The smaller of each pair of elements. Equal ones share the gradient.
Tensor.minimum = binary_op("minimum", share_of_smaller, share_of_larger)
-- stylua: ignore end

---@param name string
---@param op string
---@param swapped? boolean
---@return rille.BinaryMethod
local function comparison(name, op, swapped)
  local function compare(a, b)
    local left, right = aligned(a, b, name)
    local result = handle.empty(left._shape, "bool", left._device)
    binary(result, swapped and right or left, swapped and left or right, op)
    return result
  end
  return function(a, b)
    return scope(compare, a, b)
  end
end

--- A bool tensor: where it is equal to `other`.
Tensor.eq = comparison("eq", "eq")
--- A bool tensor: where it is not equal to `other`.
Tensor.ne = comparison("ne", "ne")
--- A bool tensor: where it is less than `other`.
Tensor.lt = comparison("lt", "lt")
--- A bool tensor: where it is at most `other`.
Tensor.le = comparison("le", "le")
--- A bool tensor: where it is greater than `other`.
Tensor.gt = comparison("gt", "lt", true)
--- A bool tensor: where it is at least `other`.
Tensor.ge = comparison("ge", "le", true)

--- `a` where the bool tensor `condition` holds, and else `b`.
---@type fun(condition: rille.Tensor, a: rille.Operand, b: rille.Operand): rille.Tensor
elementwise.where = autograd.op({
  name = "where",
  forward = function(context, condition, a, b)
    local left, right, dtype = aligned(a, b, "where", handle.checked(condition, "where: the condition"))
    context:save(condition)
    context.shapes = { type(a) == "table" and a._shape, type(b) == "table" and b._shape }
    return where(raw.expanded(condition, left._shape, "where"), left:to(dtype), right:to(dtype))
  end,
  backward = function(context, grad)
    local condition = context:saved()
    return nil,
      context:needs(2) and views.sum_to(elementwise.where(condition, grad, 0), context.shapes[1]),
      context:needs(3) and views.sum_to(elementwise.where(condition, 0, grad), context.shapes[2])
  end,
})

--- A method that is made of other ops, with its temporaries freed.
---@generic F: function
---@param compute F
---@return F
function elementwise.composed(compute)
  return function(tensor, ...)
    return scope(compute, handle.checked(tensor, "the tensor"), ...)
  end
end
local composed = elementwise.composed

-- stylua: ignore start
--- `-t`.
---@type rille.UnaryMethod
Tensor.neg = composed(function(x) return x * -1 end)
--- The absolute value.
---@type rille.UnaryMethod
Tensor.abs = composed(function(x) return x:maximum(x * -1) + 0 end) -- adding 0 turns -0 into 0
--- -1, 0 or 1.
---@type rille.UnaryMethod
Tensor.sign = composed(function(x) return (x:gt(0) - x:lt(0)):to(x._dtype) end)
--- x · x.
---@type rille.UnaryMethod
Tensor.square = composed(function(x) return x * x end)
--- 1 / sqrt(x).
---@type rille.UnaryMethod
Tensor.rsqrt = composed(function(x) return Tensor.div(1, x:sqrt()) end)
--- x where it is above 0, and else 0.
---@type rille.UnaryMethod
Tensor.relu = composed(function(x) return elementwise.where(x:le(0), 0, x) end)
--- A bool tensor: where it is NaN.
---@type rille.UnaryMethod
Tensor.isnan = composed(function(x) return x:ne(x) end)
--- A bool tensor: where it is neither NaN nor infinite.
---@type rille.UnaryMethod
Tensor.isfinite = composed(function(x) return (x - x):eq(0) end)
--- A bool tensor: where it is 0.
---@type rille.UnaryMethod
Tensor.logical_not = composed(function(x) return x:eq(0) end)
--- A bool tensor: where neither is 0.
---@type rille.BinaryMethod
Tensor.logical_and = composed(function(a, b) return (a:ne(0) * Tensor.ne(b, 0)):ne(0) end)
--- A bool tensor: where either is not 0.
---@type rille.BinaryMethod
Tensor.logical_or = composed(function(a, b) return (a:ne(0) + Tensor.ne(b, 0)):ne(0) end)
--- A copy with `value` where the bool tensor `mask` holds.
---@type fun(self: rille.Tensor, mask: rille.Tensor, value: rille.Operand): rille.Tensor
Tensor.masked_fill = composed(function(x, mask, value) return elementwise.where(mask, value, x) end)
-- stylua: ignore end

--- Holds each element within the bounds, of which either may be nil. The gradient passes at the bounds themselves.
---@type fun(self: rille.Tensor, low?: rille.Operand, high?: rille.Operand): rille.Tensor
Tensor.clamp = composed(function(x, low, high)
  if low == nil and high == nil then
    errors.raise("clamp: give a lower bound, an upper bound or both")
  end
  x = low and elementwise.where(x:lt(low), low, x) or x
  return high and elementwise.where(x:gt(high), high, x) or x
end)

for _, name in ipairs({ "add", "sub", "mul", "div", "pow" }) do
  handle.metatable["__" .. name] = Tensor[name]
end
handle.metatable.__unm = Tensor.neg

--- Lua would turn an element-wise result into plain `true`.
function handle.metatable.__lt()
  errors.raise("<, <=, > and >= do not compare tensors; use a:lt(b), le, gt or ge, or compare a:item()")
end

return elementwise
