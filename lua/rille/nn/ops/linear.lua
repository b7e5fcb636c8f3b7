--- Products with a weight matrix, which is kept packed for the matmul kernel between calls. They have batch invariance:
--- a row's result has the same bits whatever other rows there are.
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

---@class rille.Packed
---@field tensor rille.Tensor
---@field version number of the weight's storage when it was packed

local matmul, pack_matrix = kernels.get("matmul"), kernels.get("pack_matrix")

--- A matrix, or its transpose, as the kernel's batch of one.
---@param matrix rille.Tensor
---@param transposed? boolean
---@return rille.Tensor
function linear.operand(matrix, transposed)
  local rows, columns = transposed and 2 or 1, transposed and 1 or 2
  local shape, strides = matrix._shape, matrix._strides
  return handle.view(matrix, { 1, shape[rows], shape[columns] }, { 0, strides[rows], strides[columns] })
end
local operand = linear.operand

---@param inputs integer
---@param outputs integer
---@return integer
local function packed_size(inputs, outputs)
  return math.ceil(inputs / 2) * 2 * math.ceil(outputs / 64) * 64
end

--- The part of a packed weight that gives `count` outputs from number `first`, which follows a multiple of 64.
---@param packed rille.Tensor
---@param inputs integer
---@param first integer
---@param count integer
---@return rille.Tensor
function linear.packed_outputs(packed, inputs, first, count)
  return raw.narrowed(packed, 1, packed_size(inputs, first - 1) + 1, packed_size(inputs, count))
end

--- The weight's packed copy, rebuilt at the same address if the weight was written to since. A GPU needs none.
---@param weight rille.Tensor
---@param in_out boolean
---@return rille.Tensor?
function linear.packed(weight, in_out)
  local graph = async.state().graph
  if weight._device ~= "cpu" then
    return nil
  elseif graph then
    return graph:prepare_with(linear.packed, weight, in_out)
  end
  weight._packed = weight._packed or {}
  local packed = weight._packed[in_out]
  if not (packed and packed.version == weight._storage.version) or weight._storage.is_lent ~= 0 then
    local matrix = in_out and weight or weight:transpose(1, 2)
    local count = packed_size(unpack(matrix._shape))
    local tensor = packed and packed.tensor or handle.empty({ count }, weight._dtype, "cpu"):keep()
    pack_matrix(tensor, matrix)
    packed = { tensor = tensor, version = weight._storage.version }
    weight._packed[in_out] = packed
  end
  return packed.tensor
end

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
  elseif weight._strides[1] ~= 1 and weight._strides[2] ~= 1 and math.min(shape[1], shape[2]) > 1 then
    errors.raise("%s: the weight is a view with gaps in both dimensions; pass weight:contiguous()", what)
  end
end

--- x · weightᵀ + addend for rows x [N, K], outside autograd.
---@param x rille.Tensor
---@param weight rille.Tensor
---@param packed? rille.Tensor
---@param dtype rille.Dtype of the result
---@param in_out? boolean
---@param addend? rille.Tensor one row for all, or one for each
---@return rille.Tensor
function linear.project(x, weight, packed, dtype, in_out, addend)
  local right = operand(weight, not in_out)
  local y = handle.empty({ 1, x._shape[1], right._shape[3] }, dtype, x._device)
  matmul(y, operand(x), right, addend and raw.expanded(addend, y._shape, "linear"), packed)
  return handle.view(y, { y._shape[2], y._shape[3] })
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

--- Takes x, the weight, the bias or nil, `in_out`, and the residual or nil.
linear.apply = autograd.op({
  name = "linear",
  forward = function(context, x, weight, bias, in_out, residual)
    linear.check(x, weight, in_out, "linear")
    local outputs = weight._shape[in_out and 2 or 1]
    local shape = shapes.with(x._shape, #x._shape, outputs)
    if bias ~= nil and not shapes.equal(handle.checked(bias, "linear: bias")._shape, { outputs }) then
      errors.raise("linear: the bias must be [%d], got %s", outputs, handle.describe(bias))
    elseif residual ~= nil then
      handle.checked(residual, "linear: residual")
      if residual._dtype ~= x._dtype or not shapes.equal(residual._shape, shape) then
        local text = "linear: the residual must be %s%s, got %s"
        errors.raise(text, x._dtype, shapes.text(shape), handle.describe(residual))
      end
    end
    context:save(context:needs(2) and x or nil, weight)
    context.shape, context.in_out = x._shape, in_out
    local function compute()
      -- A sum starts from its addend, so each term is rounded at the scale of that. Only bf16 is too coarse to show it.
      local is_fused = not bias and x._dtype == "bf16"
      local addend = bias or is_fused and residual and as_rows(residual) or nil
      local y = linear.project(as_rows(x), weight, linear.packed(weight, in_out), x._dtype, in_out, addend)
      return residual and not is_fused and raw.add(y, y, as_rows(residual)) or y
    end
    local hook = async.state().product_hook
    return handle.view(hook and hook(weight, compute) or compute(), shape)
  end,
  backward = function(context, grad)
    local x, weight = context:saved()
    local dy, dx = as_rows(grad), nil
    if x then
      local left, right = context.in_out and as_rows(x) or dy, context.in_out and dy or as_rows(x)
      if context:_lacks_grad(2) then
        local dweight = handle.empty(weight._shape, "f32", weight._device)
        matmul(operand(dweight), operand(left, true), operand(right))
        context:_set_grad(2, dweight)
      else
        linear.accumulate(assert(context:grad_buffer(2)), left, right)
      end
    end
    if context:needs(1) then
      dx = handle.empty(context.shape, grad._dtype, grad._device)
      local earlier = context:_take_grad(1)
      matmul(operand(as_rows(dx)), operand(dy), operand(weight, context.in_out), earlier and operand(as_rows(earlier)))
    end
    return dx, nil, context:needs(3) and dy:sum(1, { dtype = "f32" }), nil, grad
  end,
})

return linear
