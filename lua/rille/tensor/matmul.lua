--- The matrix product, with NumPy's rules for vectors and batches.
local autograd = require("rille.tensor.autograd")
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

local matmul = kernels.get("matmul")

--- The matrices of `x`, broadcast over `batch`, as the [B, rows, columns] operand that the kernel takes.
---@param x rille.Tensor
---@param batch integer[]
---@return rille.Tensor
local function operand(x, batch)
  local rank, count = #x._shape, shapes.count(batch)
  local rows, columns = x._shape[rank - 1], x._shape[rank]
  if x._strides[rank] ~= 1 and x._strides[rank - 1] ~= 1 then
    x = kernels.copy_of(x)
  end
  if rank == 2 or rank == 3 and x._shape[1] == count then
    return raw.expanded(x, { count, rows, columns }, "matmul")
  end
  local shape = shapes.copy(batch)
  shape[#batch + 1], shape[#batch + 2] = rows, columns
  return raw.reshaped(raw.expanded(x, shape, "matmul"), { count, rows, columns })
end

---@param a rille.Tensor
---@param b rille.Tensor
---@param dtype rille.Dtype
---@param is_backward? boolean
---@return rille.Tensor
local function product(a, b, dtype, is_backward)
  local batch_a, batch_b = { unpack(a._shape, 1, #a._shape - 2) }, { unpack(b._shape, 1, #b._shape - 2) }
  local shape = shapes.broadcast(batch_a, batch_b, "matmul")
  local left, right = operand(a, shape), operand(b, shape)
  local result = handle.empty({ left._shape[1], left._shape[2], right._shape[3] }, dtype, a._device)
  matmul(result, left, right, nil, nil, nil, nil, nil, nil, is_backward)
  shape[#shape + 1] = left._shape[2]
  shape[#shape + 1] = right._shape[3]
  return handle.view(result, shape)
end

local multiply = autograd.op({
  name = "matmul",
  forward = function(context, a, b)
    context:save(a, b)
    return product(a, b, a._dtype)
  end,
  backward = function(context, grad)
    local a, b = context:saved()
    return context:needs(1) and views.sum_to(product(grad, b:transpose(-1, -2), "f32", true), a._shape),
      context:needs(2) and views.sum_to(product(a:transpose(-1, -2), grad, "f32", true), b._shape)
  end,
})

--- The matrix product, with batches as in NumPy, summed in f32. A vector counts as a row on the left and as a column on
--- the right.
---@type fun(self: rille.Tensor, other: rille.Tensor): rille.Tensor
Tensor.matmul = elementwise.composed(function(a, b)
  local rank_a, rank_b = #a._shape, #handle.checked(b, "matmul: the other operand")._shape
  local dtype = dtypes.promote(a._dtype, b._dtype)
  if rank_a == 0 or rank_b == 0 or a._shape[rank_a] ~= b._shape[math.max(1, rank_b - 1)] then
    errors.raise("matmul: cannot multiply %s by %s: their inner sizes differ", handle.describe(a), handle.describe(b))
  elseif not dtypes.is_floating(dtype) then
    errors.raise("matmul: needs f32 or bf16, got %s and %s", handle.describe(a), handle.describe(b))
  end
  local left, right = rank_a == 1 and a:unsqueeze(1) or a, rank_b == 1 and b:unsqueeze(2) or b
  local result = multiply(left:to(dtype), right:to(dtype))
  result = rank_a == 1 and result:squeeze(-2) or result
  return rank_b == 1 and result:squeeze(-1) or result
end)
