--- A linear layer's weight as its products see it. This file declares that, and has the one for floats, which the CPU
--- keeps packed for the matmul kernel between calls. `int8.lua` has the other.
local async = require("rille.base.async")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local raw = require("rille.tensor.raw")

--- What a product adds to its result.
---@class rille.ProductTerms
---@field bias? rille.Tensor
---@field residual? rille.Tensor of the result's shape
---@field low? rille.Tensor [N, rank], which LoRA multiplies by `up`
---@field up? rille.Tensor B going forward, and A going backward

--- Nothing here is recorded for autograd. A row's result has the same bits whatever other rows there are.
---@class rille.Matrix
--- x · Wᵀ for rows x, in that dtype.
---@field project fun(self, x: rille.Tensor, dtype: rille.Dtype, terms?: rille.ProductTerms): rille.Tensor
--- Sets dx to dy · W. The residual may be dx itself.
---@field project_back fun(self, dx: rille.Tensor, dy: rille.Tensor, terms: rille.ProductTerms)
--- The part that gives `count` outputs from number `first`, which follows a multiple of 64.
---@field outputs fun(self, first: integer, count: integer): rille.Matrix

---@class rille.Packed
---@field tensor rille.Tensor
---@field version number of the weight's storage when it was packed

---@class rille.FloatMatrix: rille.Matrix
---@field package weight rille.Tensor
---@field package in_out boolean it is stored as [inputs, outputs]
---@field package packed? rille.Tensor
local Matrix = {}
Matrix.__index = Matrix

local matmul, pack_matrix = kernels.get("matmul"), kernels.get("pack_matrix")
local NONE = {}

---@param weight rille.Tensor
---@param in_out? boolean
---@return rille.Matrix
function Matrix.of(weight, in_out)
  return weight._int8 or setmetatable({ weight = weight, in_out = in_out or false }, Matrix)
end

--- A tensor of two dimensions, or its transpose, as the matmul kernel's batch of one.
---@param tensor rille.Tensor
---@param transposed? boolean
---@return rille.Tensor
function Matrix.operand(tensor, transposed)
  local rows, columns = transposed and 2 or 1, transposed and 1 or 2
  local shape, strides = tensor._shape, tensor._strides
  return handle.view(tensor, { 1, shape[rows], shape[columns] }, { 0, strides[rows], strides[columns] })
end
local operand = Matrix.operand

---@param inputs integer
---@param outputs integer
---@return integer
local function packed_size(inputs, outputs)
  return math.ceil(inputs / 2) * 2 * math.ceil(outputs / 64) * 64
end

--- The weight's packed copy, rebuilt at the same address if the weight was written to since. A GPU needs none.
---@param weight rille.Tensor
---@param in_out boolean
---@return rille.Tensor?
local function packed_copy(weight, in_out)
  local graph = async.state().graph
  if weight._device ~= "cpu" then
    return nil
  elseif graph then
    return graph:prepare_with(packed_copy, weight, in_out)
  end
  weight._packed = weight._packed or {}
  local packed = weight._packed[in_out]
  if not (packed and packed.version == weight._storage.version) or weight._storage.is_lent ~= 0 then
    local right = in_out and weight or weight:transpose(1, 2)
    local count = packed_size(unpack(right._shape))
    local tensor = packed and packed.tensor or handle.empty({ count }, weight._dtype, "cpu"):keep()
    pack_matrix(tensor, right)
    packed = { tensor = tensor, version = weight._storage.version }
    weight._packed[in_out] = packed
  end
  return packed.tensor
end

function Matrix:project(x, dtype, terms)
  terms = terms or NONE
  local residual = terms.residual
  if terms.low then -- first, since a bf16 result would be too coarse to show it
    residual = Matrix.of(terms.up):project(terms.low, dtype, { residual = residual })
  end
  -- A sum starts from its addend, so each term is rounded at the scale of that. Only bf16 is too coarse to show it.
  local is_fused = not terms.bias and dtype == "bf16"
  local addend, right = terms.bias or is_fused and residual or nil, operand(self.weight, not self.in_out)
  local out = handle.empty({ 1, x._shape[1], right._shape[3] }, dtype, x._device)
  self.packed = self.packed or packed_copy(self.weight, self.in_out)
  matmul(out, operand(x), right, addend and raw.expanded(addend, out._shape, "linear"), self.packed)
  local y = handle.view(out, { out._shape[2], out._shape[3] })
  return residual and not is_fused and raw.add(y, y, residual) or y
end

function Matrix:project_back(dx, dy, terms)
  local out = operand(dx)
  matmul(out, operand(dy), operand(self.weight, self.in_out), terms.residual and operand(terms.residual))
  if terms.low then
    matmul(out, operand(terms.low), operand(terms.up), out)
  end
end

function Matrix:outputs(first, count)
  local inputs, part = self.weight._shape[2], raw.narrowed(self.weight, 1, first, count)
  self.packed = self.packed or packed_copy(self.weight, false)
  local packed = self.packed
    and raw.narrowed(self.packed, 1, packed_size(inputs, first - 1) + 1, packed_size(inputs, count))
  return setmetatable({ weight = part, in_out = false, packed = packed }, Matrix)
end

return Matrix
