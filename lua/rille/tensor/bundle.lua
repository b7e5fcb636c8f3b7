--- Small tensors that share one allocation, so that a single transfer moves them all.
local dtypes = require("rille.tensor.dtypes")
local ffi = require("ffi")
local gpu = require("rille.tensor.gpu")
local handle = require("rille.tensor.handle")
local native = require("rille.base.native")
local raw = require("rille.tensor.raw")
local shapes = require("rille.tensor.shapes")
local transfer = require("rille.tensor.transfer")

local C = native.declare("tensor")

--- Where each tensor lies. The memory is a vector of u8, which may be longer than `bytes`.
---@class rille.Bundle
---@field bytes integer
---@field package parts table<string, { offset: integer, dtype: rille.Dtype, shape: integer[] }>
local Bundle = {}
Bundle.__index = Bundle

local ALIGNMENT = 16

---@return rille.Bundle
function Bundle.new()
  return setmetatable({ bytes = 0, parts = {} }, Bundle)
end

--- Puts a tensor after those so far.
---@param name string
---@param dtype rille.Dtype
---@param shape integer[]
function Bundle:add(name, dtype, shape)
  self.parts[name] = { offset = self.bytes, dtype = dtype, shape = shape }
  self.bytes = self.bytes + math.ceil(shapes.count(shape) * dtypes.INFO[dtype].size / ALIGNMENT) * ALIGNMENT
end

---@param memory rille.Tensor
---@return table<string, rille.Tensor> views by name
function Bundle:tensors(memory)
  local tensors = {}
  for name, part in pairs(self.parts) do
    local storage, offset = C.rille_storage_retain(memory._storage), part.offset / dtypes.INFO[part.dtype].size
    tensors[name] = handle.wrap(storage, offset, part.shape, shapes.strides(part.shape), part.dtype, memory._device)
  end
  return tensors
end

--- Calls `use` with a typed pointer to each tensor's elements. They are valid only in that call.
---@param self rille.Bundle
---@param start any
---@param use fun(elements: table<string, any>)
local function visit(self, start, use)
  local elements = {}
  for name, part in pairs(self.parts) do
    elements[name] = ffi.cast(dtypes.INFO[part.dtype].pointer, start + part.offset)
  end
  use(elements)
end

--- Has `fill` set the elements, and uploads them if need be.
---@param memory rille.Tensor
---@param fill fun(elements: table<string, any>)
function Bundle:write(memory, fill)
  if memory._device == "cpu" then
    return visit(self, handle.pointer(memory), fill)
  end
  local staging, start = handle.to_fill({ self.bytes }, "u8")
  visit(self, start, fill)
  transfer.copy(raw.narrowed(memory, 1, 1, self.bytes), staging)
  staging:free()
end

--- Each tensor's elements as one flat list. Other tasks run until a GPU has made them.
---@param memory rille.Tensor
---@return table<string, number[]>
function Bundle:read(memory)
  local near, lists = memory, {}
  if memory._device ~= "cpu" then
    near = raw.from_bytes(gpu.fetch(handle.address(memory), self.bytes))
  end
  visit(self, handle.pointer(near), function(elements)
    for name, part in pairs(self.parts) do
      lists[name] = {}
      for i = 1, shapes.count(part.shape) do
        lists[name][i] = dtypes.read(part.dtype, elements[name], i - 1)
      end
    end
  end)
  return lists
end

return Bundle
