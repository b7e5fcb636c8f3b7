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

--- The results of `fn(item, ...)`, in order.
---@generic T, U
---@param list T[]
---@param fn fun(item: T, ...): U
---@param ... any
---@return U[]
function tables.map(list, fn, ...)
  local results = {}
  for i, item in ipairs(list) do
    results[i] = fn(item, ...)
  end
  return results
end

--- One field of each item, in order.
---@param list table[]
---@param key any
---@return any[]
function tables.pluck(list, key)
  local values = {}
  for i, item in ipairs(list) do
    values[i] = item[key]
  end
  return values
end

--- Whether `test(item)` holds for any item.
---@generic T
---@param list T[]
---@param test fun(item: T): any
---@return boolean
function tables.any(list, test)
  for _, item in ipairs(list) do
    if test(item) then
      return true
    end
  end
  return false
end

--- Adds up from the first to the last, so the rounding is the same in every run.
---@param numbers number[]
---@return number
function tables.sum(numbers)
  local total = 0
  for _, number in ipairs(numbers) do
    total = total + number
  end
  return total
end

--- The items of a list, or the words of a text, as keys whose value is true.
---@param items any[]|string
---@return table<any, true>
function tables.set(items)
  local set = {}
  if type(items) == "string" then
    for word in items:gmatch("%S+") do
      set[word] = true
    end
  else
    for _, item in ipairs(items) do
      set[item] = true
    end
  end
  return set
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
function tables.evenly_spaced(length, most)
  local positions, count = {}, math.min(length, most or length)
  for i = 1, count do
    positions[i] = math.floor((i - 1) * length / count) + 1
  end
  return positions
end

--- A copy at every depth. Metatables are shared: a row's knows the order of its keys, how its numbers were written and
--- its columns' spellings. A table whose class has a name, as a tensor's has, may own memory, and is not copied.
---@generic T
---@param value T
---@param dropped? any a value that is left out wherever it has a name
---@param copies? table<table, table> so far, since a table may hold itself
---@return T
function tables.deep_copy(value, dropped, copies)
  local class = getmetatable(value)
  if type(value) ~= "table" or class ~= nil and (type(class) ~= "table" or class.__name ~= nil) then
    return value
  end
  copies = copies or {}
  if not copies[value] then
    local copy = {}
    copies[value] = copy
    for key, item in next, value do
      if not (rawequal(item, dropped) and type(key) == "string") then
        copy[key] = tables.deep_copy(item, dropped, copies)
      end
    end
    setmetatable(copy, class)
  end
  return copies[value]
end

--- How many items two lists start with alike.
---@param a any[]
---@param b any[]
---@return integer
function tables.common_length(a, b)
  local length, most = 0, math.min(#a, #b)
  while length < most and a[length + 1] == b[length + 1] do
    length = length + 1
  end
  return length
end

return tables
