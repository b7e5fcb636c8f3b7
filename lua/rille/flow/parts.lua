--- A list cut into parts of `size`. The last may be shorter.
---@generic T
---@param list T[]
---@param size integer
---@param length? integer to get as many parts as a list of this length would; those past the end are empty
---@return T[][]
return function(list, size, length)
  local parts = {}
  for first = 1, length or #list, size do
    parts[#parts + 1] = table.move(list, first, math.min(#list, first + size - 1), 1, {})
  end
  return parts
end
