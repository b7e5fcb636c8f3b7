--- Arithmetic on shapes and strides, which are Lua lists that nobody changes once a tensor has them.
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local new_table = require("table.new")

local shapes = {}

shapes.MAX_RANK = 8

---@param shape integer[]
---@param first? integer
---@param last? integer
---@return integer
function shapes.count(shape, first, last)
  local count = 1
  for d = first or 1, last or #shape do
    count = count * shape[d]
  end
  return count
end

--- An empty one. Lua would move it twice as it grew to that rank.
---@param rank integer
---@return integer[]
function shapes.new(rank)
  return new_table(rank, 0)
end

---@param shape integer[]
---@return integer[]
function shapes.copy(shape)
  local copy = shapes.new(#shape)
  for d = 1, #shape do
    copy[d] = shape[d]
  end
  return copy
end

--- A copy with one entry replaced.
---@param shape integer[]
---@param dim integer
---@param size integer
---@return integer[]
function shapes.with(shape, dim, size)
  local copy = shapes.copy(shape)
  copy[dim] = size
  return copy
end

--- A copy with one entry removed.
---@param shape integer[]
---@param dim integer
---@return integer[]
function shapes.without(shape, dim)
  local copy = shapes.copy(shape)
  table.remove(copy, dim)
  return copy
end

---@param a integer[]
---@param b integer[]
---@return boolean
function shapes.equal(a, b)
  for d = 1, math.max(#a, #b) do
    if a[d] ~= b[d] then
      return false
    end
  end
  return true
end

---@param a integer[]
---@param b integer[]
---@param dim integer the one dimension in which they may differ
---@return boolean
function shapes.equal_except(a, b, dim)
  return #a == #b and shapes.equal(shapes.with(a, dim, b[dim]), b)
end

---@param shape (integer|string)[]
---@return string
function shapes.text(shape)
  return "[" .. table.concat(shape, ", ") .. "]"
end

--- The strides of a contiguous tensor.
---@param shape integer[]
---@return integer[]
function shapes.strides(shape)
  local strides, stride = shapes.new(#shape), 1
  for d = #shape, 1, -1 do
    strides[d] = stride
    stride = stride * shape[d]
  end
  return strides
end

--- A user's shape, checked and copied.
---@param shape any
---@param what string
---@param smallest? integer -1 where a size may be left open
---@return integer[]
function shapes.checked(shape, what, smallest)
  if type(shape) ~= "table" or getmetatable(shape) and getmetatable(shape).__name == "tensor" then
    errors.raise("%s: the shape must be a list such as { 2, 3 }, got %s", what, check.describe(shape))
  end
  for key, size in pairs(shape) do
    check.integer(key, what .. ": a key of the shape", 1, #shape)
    check.integer(size, what .. ": a size", smallest or 0)
  end
  return shapes.copy(shape)
end

--- A dimension or position from 1 to `count`; negative ones count from the end.
---@param value any
---@param count integer
---@param what string
---@return integer
function shapes.position(value, count, what)
  check.integer(value, what)
  if count == 0 then
    errors.raise("%s is %d, but there are none to choose from", what, value)
  elseif value == 0 or math.abs(value) > count then
    errors.raise("%s must be from 1 to %d, or from -%d to -1, got %d", what, count, count, value)
  end
  return value < 0 and value + count + 1 or value
end

--- The shape that two broadcast to, as in NumPy.
---@param a integer[]
---@param b integer[]
---@param what string
---@return integer[]
function shapes.broadcast(a, b, what)
  local rank, shape = math.max(#a, #b), {}
  for d = 1, rank do
    local from_a, from_b = a[d - rank + #a] or 1, b[d - rank + #b] or 1
    if from_a ~= from_b and from_a ~= 1 and from_b ~= 1 then
      errors.raise("%s: shapes %s and %s do not broadcast", what, shapes.text(a), shapes.text(b))
    end
    shape[d] = from_a == 1 and from_b or from_a
  end
  return shape
end

--- [A, R, B]: the shape folded around one dimension.
---@param shape integer[]
---@param dim integer
---@return integer[]
function shapes.around(shape, dim)
  return { shapes.count(shape, 1, dim - 1), shape[dim], shapes.count(shape, dim + 1) }
end

return shapes
