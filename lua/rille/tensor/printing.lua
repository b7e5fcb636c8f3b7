--- How `print` and `tostring` show a tensor.
local dtypes = require("rille.tensor.dtypes")
local handle = require("rille.tensor.handle")
local tables = require("rille.base.tables")

-- Of a tensor with more elements than this, long dimensions show only their ends.
local SHOWN_WHOLE, SHOWN_AT_EACH_END = 200, 3

---@param value number
---@param dtype rille.Dtype
---@return string
local function element_text(value, dtype)
  if dtype == "bool" then
    return tostring(value ~= 0)
  end
  return value ~= value and "nan" or (dtypes.is_floating(dtype) and "%.5g" or "%.0f"):format(value)
end

--- Nested lists of the texts to show, with "..." for what is left out, and the width of the longest.
---@param tensor rille.Tensor
---@param dim integer
---@param offset integer
---@return table|string
---@return integer
local function shown(tensor, dim, offset)
  local size = tensor._shape[dim]
  if not size then
    local element = handle.view(tensor, {}, {}, offset)
    local text = element_text(element:totable(), tensor._dtype)
    element:free()
    return text, #text
  end
  local list, widest, i = {}, 0, 0
  while i < size do
    if i == SHOWN_AT_EACH_END and tensor._count > SHOWN_WHOLE and size > 2 * SHOWN_AT_EACH_END then
      list[#list + 1] = "..."
      i = size - SHOWN_AT_EACH_END
    end
    local item, width = shown(tensor, dim + 1, offset + i * tensor._strides[dim])
    list[#list + 1] = item
    widest = math.max(widest, width)
    i = i + 1
  end
  return list, widest
end

---@param item table|string
---@param depth integer
---@param rank integer
---@param width integer
---@return string
local function layout(item, depth, rank, width)
  if type(item) == "string" then
    return (depth > rank and (" "):rep(width - #item) or "") .. item
  end
  local parts = tables.map(item, layout, depth + 1, rank, width)
  local separator = depth == rank and ", " or "," .. ("\n"):rep(math.min(2, rank - depth)) .. (" "):rep(depth)
  return "[" .. table.concat(parts, separator) .. "]"
end

---@param tensor rille.Tensor
---@return string
function handle.metatable.__tostring(tensor)
  local place = tensor._device == "cpu" and "" or " on " .. tensor._device
  local heading = "tensor " .. handle.describe(tensor) .. place .. (tensor._edge and " requires_grad" or "")
  if not tensor._storage or tensor._count == 0 then
    return heading .. (tensor._storage and "" or " (freed)")
  elseif tensor._storage.is_void then
    return heading .. (rawget(tensor, "_int8") and " (held as int8)" or " (held by other ranks)")
  end
  local items, width = shown(tensor, 1, tensor._offset)
  local rank = #tensor._shape
  return heading .. (rank > 1 and "\n" or " ") .. layout(items, 1, rank, rank > 1 and width or 0)
end
