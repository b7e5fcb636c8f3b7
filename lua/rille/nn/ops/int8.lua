--- A frozen weight as 8-bit integers, in the format of kernels/int8.h: a matrix, or one for each expert. The weight
--- itself is then a meta tensor, which says its shape and the dtype of its activations.
local Matrix = require("rille.nn.ops.matrix")
local adjacent = require("rille.tensor.adjacent")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local raw = require("rille.tensor.raw")
local tables = require("rille.base.tables")

---@class rille.Tensor
---@field _int8? rille.Int8Matrix

---@class rille.Int8Matrix: rille.Matrix
---@field codes rille.Tensor [matrices, outputs, inputs], with the last two padded
---@field scales rille.Tensor [matrices, outputs]
---@field package width integer its outputs
---@field package inputs integer
local Int8 = { BLOCK = 64 }
Int8.__index = Int8

local int8_matmul = kernels.get("int8_matmul")
local int8_quantize, int8_rows = kernels.get("int8_quantize"), kernels.get("int8_rows")
local NONE = {}

---@param size integer
---@return integer
local function padded(size)
  return math.ceil(size / Int8.BLOCK) * Int8.BLOCK
end

--- One whose elements are still to be set.
---@param matrices integer
---@param outputs integer
---@param inputs integer
---@param device rille.Device
---@return rille.Int8Matrix
function Int8.empty(matrices, outputs, inputs, device)
  local codes = handle.empty({ matrices, padded(outputs), padded(inputs) }, "u8", device)
  local scales = handle.empty({ matrices, padded(outputs) }, "f32", device)
  return setmetatable({ codes = codes, scales = scales, width = outputs, inputs = inputs }, Int8)
end

--- One matrix with the outputs of all these, if they are adjacent in memory.
---@param parts rille.Int8Matrix[]
---@return rille.Int8Matrix?
function Int8.joined(parts)
  local codes, scales =
    adjacent.whole(tables.pluck(parts, "codes"), 2), adjacent.whole(tables.pluck(parts, "scales"), 2)
  local fields =
    { codes = codes, scales = scales, width = tables.sum(tables.pluck(parts, "width")), inputs = parts[1].inputs }
  return codes and scales and setmetatable(fields, Int8)
end

function Int8:outputs(first, count)
  local codes = raw.narrowed(self.codes, 2, first, padded(count))
  local scales = raw.narrowed(self.scales, 2, first, padded(count))
  return setmetatable({ codes = codes, scales = scales, width = count, inputs = self.inputs }, Int8)
end

--- Quantizes some rows of a matrix, from number `first`, which follows a multiple of 64.
---@param matrix integer
---@param first integer
---@param rows rille.Tensor
function Int8:set(matrix, first, rows)
  local function part(tensor)
    return raw.narrowed(tensor:select(1, matrix), 1, first, padded(rows._shape[1]))
  end
  int8_quantize(part(self.codes), part(self.scales), rows)
end

--- Rows of the matrix, as for an embedding.
---@param ids rille.Tensor
---@param dtype rille.Dtype
---@return rille.Tensor
function Int8:rows(ids, dtype)
  local rows = handle.empty({ ids._count, self.inputs }, dtype, ids._device)
  int8_rows(rows, self.codes:select(1, 1), self.scales:select(1, 1), ids)
  return rows
end

function Int8:project(x, dtype, terms)
  terms = terms or NONE
  local y = handle.empty({ x._shape[1], self.width }, dtype, x._device)
  local addend = terms.bias and Matrix.repeated(terms.bias, y._shape) or terms.residual
  local b = terms.up
  local up = b and handle.borrow(b, { b._shape[2], b._shape[1] }, { b._strides[2], b._strides[1] })
  int8_matmul(y, x, self.codes, self.scales, false, nil, addend, terms.low, up, terms.second, terms.third)
  return terms.bias and terms.residual and raw.add(y, y, terms.residual) or y
end

function Int8:project_back(dx, dy, terms)
  int8_matmul(dx, dy, self.codes, self.scales, true, nil, terms.residual, terms.low, terms.up)
end

--- As the kernel `grouped_matmul`: a row for each pick, from its expert's matrix.
---@param x rille.Tensor
---@param picks rille.Tensor
---@param is_backward boolean
---@return rille.Tensor
function Int8:by_expert(x, picks, is_backward)
  local y = handle.empty({ picks._count, is_backward and self.inputs or self.width }, x._dtype, x._device)
  int8_matmul(y, x, self.codes, self.scales, is_backward, picks)
  return y
end

return Int8
