--- A linear layer's weight as its products see it. This file declares that, and has the one for floats. `int8.lua` has
--- the other.
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local raw = require("rille.tensor.raw")

--- What a product adds to its result.
---@class rille.ProductTerms
---@field bias? rille.Tensor
---@field residual? rille.Tensor of the result's shape
---@field low? rille.Tensor [N, rank], which LoRA multiplies by `up`
---@field up? rille.Tensor B going forward, and A going backward
---@field second? integer with `third`, the outputs before those fused layers. Each has a stretch of `low` to itself
---@field third? integer
---@field scale? number of a product of floats that has no other term
---@field is_backward? boolean a row's bits may depend on the number of rows

--- Nothing here is recorded for autograd. A row's forward result has the same bits whatever other rows there are.
---@class rille.Matrix
--- x · Wᵀ for rows x, in that dtype.
---@field project fun(self, x: rille.Tensor, dtype: rille.Dtype, terms?: rille.ProductTerms): rille.Tensor
--- Sets dx to dy · W. The residual may be dx itself.
---@field project_back fun(self, dx: rille.Tensor, dy: rille.Tensor, terms: rille.ProductTerms)
--- The part that gives `count` outputs from number `first`, which follows a multiple of 64.
---@field outputs fun(self, first: integer, count: integer): rille.Matrix

---@class rille.FloatMatrix: rille.Matrix
---@field package weight rille.Tensor
---@field package in_out boolean it is stored as [inputs, outputs]
local Matrix = {}
Matrix.__index = Matrix

local matmul = kernels.get("matmul")
local NONE = {}

---@param weight rille.Tensor
---@param in_out? boolean
---@return rille.Matrix
function Matrix.of(weight, in_out)
  return weight._int8 or setmetatable({ weight = weight, in_out = in_out or false }, Matrix)
end

--- A tensor of two dimensions, or its transpose, borrowed as the matmul kernel's batch of one.
---@param tensor rille.Tensor
---@param transposed? boolean
---@return rille.Tensor
function Matrix.operand(tensor, transposed)
  local rows, columns = transposed and 2 or 1, transposed and 1 or 2
  local shape, strides = tensor._shape, tensor._strides
  return handle.borrow(tensor, { 1, shape[rows], shape[columns] }, { 0, strides[rows], strides[columns] })
end
local operand = Matrix.operand

--- A bias, borrowed as the addend of a result of that shape.
---@param bias rille.Tensor
---@param shape integer[] of two or three dimensions
---@return rille.Tensor
function Matrix.repeated(bias, shape)
  return handle.borrow(bias, shape, #shape == 2 and { 0, bias._strides[1] } or { 0, 0, bias._strides[1] })
end

function Matrix:project(x, dtype, terms)
  terms = terms or NONE
  local residual, right = terms.residual, operand(self.weight, not self.in_out)
  local y = handle.empty({ x._shape[1], right._shape[3] }, dtype, x._device)
  local out = operand(y)
  -- A sum starts from its addend, so each term is rounded at the scale of that. Only bf16 is too coarse to show it.
  local is_fused = residual and not terms.bias and dtype == "bf16"
  local addend = is_fused and operand(residual) or terms.bias and Matrix.repeated(terms.bias, out._shape)
  local low, up = terms.low and operand(terms.low), terms.up and operand(terms.up, true)
  matmul(out, operand(x), right, addend, low, up, terms.second, terms.third, terms.scale, terms.is_backward)
  return residual and not is_fused and raw.add(y, y, residual) or y
end

function Matrix:project_back(dx, dy, terms)
  local right, addend = operand(self.weight, self.in_out), terms.residual and operand(terms.residual)
  local low, up = terms.low and operand(terms.low), terms.up and operand(terms.up)
  matmul(operand(dx), operand(dy), right, addend, low, up, nil, nil, terms.scale, true)
end

function Matrix:outputs(first, count)
  return Matrix.of(raw.narrowed(self.weight, 1, first, count))
end

return Matrix
