--- Reading a tensor's elements into Lua.
local dtypes = require("rille.tensor.dtypes")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local raw = require("rille.tensor.raw")
local transfer = require("rille.tensor.transfer")

---@class rille.Tensor
local Tensor = handle.Tensor

--- The elements as nested lists of plain numbers (0 and 1 for bool); just a number if there are no dimensions.
---@return any
function Tensor:totable()
  local shape = handle.checked(self, "totable: the tensor")._shape
  local plain = raw.contiguous(self, self._dtype == "bf16" and "f32" or nil)
  local source = transfer.to(plain, "cpu")
  plain:free()
  local elements, next_index = handle.pointer(source), 0
  local function read(dim)
    if dim > #shape then
      next_index = next_index + 1
      return dtypes.read(source._dtype, elements, next_index - 1)
    end
    local list = {}
    for i = 1, shape[dim] do
      list[i] = read(dim + 1)
    end
    return list
  end
  local values = read(1)
  source:free()
  return values
end

--- The one element of a tensor that has exactly one.
---@return number
function Tensor:item()
  if handle.checked(self, "item: the tensor")._count ~= 1 then
    errors.raise("item: %s has %d elements, not one (use totable)", handle.describe(self), self._count)
  end
  if self._dtype ~= "bf16" and self._device == "cpu" then
    return dtypes.read(self._dtype, handle.pointer(self), 0)
  end
  local scalar = handle.view(self, {})
  local value = scalar:totable()
  scalar:free()
  return value
end
