--- What Lua's `table` lacks.
local tables = {}

--- Appends the items of `more`.
---@generic T
---@param list T[]
---@param more T[]
---@return T[] list
function tables.extend(list, more)
  return table.move(more, 1, #more, #list + 1, list)
end

---@param list any[]
---@param value any
---@return boolean
function tables.contains(list, value)
  for _, item in ipairs(list) do
    if item == value then
      return true
    end
  end
  return false
end

--- Sets every key of `over` in `under`.
---@param under table
---@param over? table
---@return table under
function tables.overlay(under, over)
  for key, value in pairs(over or {}) do
    under[key] = value
  end
  return under
end

--- A list cut into parts of `size`. The last may be shorter.
---@generic T
---@param list T[]
---@param size integer
---@param length? integer to get as many parts as a list of this length would; those past the end are empty
---@return T[][]
function tables.parts(list, size, length)
  local parts = {}
  for first = 1, length or #list, size do
    parts[#parts + 1] = table.move(list, first, math.min(#list, first + size - 1), 1, {})
  end
  return parts
end

--- Evenly spread positions in a list of this length, from its first. Files are often sorted by their answer, so their
--- first rows would be a poor sample.
---@param length integer
---@param most? number all of them by default
---@return integer[]
function tables.spread(length, most)
  local positions, count = {}, math.min(length, most or length)
  for i = 1, count do
    positions[i] = math.floor((i - 1) * length / count) + 1
  end
  return positions
end

return tables
