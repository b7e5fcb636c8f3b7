--- What a Lua table cannot say about JSON: whether it is [] or {}, the order of its keys, and how its numbers were
--- written. A shape is the table's metatable. It never changes once made, so tables may share one.
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local tables = require("rille.base.tables")

local shape = {}

---@class rille.json.Shape
---@field json "array"|"object"
---@field keys? string[]
---@field written? table<any, number|string> a whole number that was written as a float, or a long integer's digits

---@type rille.json.Shape
shape.ARRAY = { json = "array" }

---@type any
shape.null = newproxy(true)
getmetatable(shape.null).__name = "JSON null"
getmetatable(shape.null).__tostring = function()
  return "null"
end

---@param t table
---@return rille.json.Shape?
function shape.of(t)
  local metatable = getmetatable(t)
  return type(metatable) == "table" and rawget(metatable, "json") and metatable or nil
end

--- Whether the keys are exactly 1 to n.
---@param t table
---@return boolean
function shape.is_sequence(t)
  local count = 0
  for _ in next, t do
    count = count + 1
    if rawget(t, count) == nil then
      return false
    end
  end
  return true
end

--- Whether `value` encodes as an array: it was decoded or marked as one, or is an unmarked list that is not empty.
---@param value any
---@return boolean
function shape.is_array(value)
  if type(value) ~= "table" then
    return false
  end
  local known = shape.of(value)
  if known then
    return known.json == "array"
  end
  return next(value) ~= nil and shape.is_sequence(value)
end

---@param a any
---@param b any
---@return boolean
local function is_before(a, b)
  if type(a) ~= type(b) then
    return type(a) < type(b)
  elseif type(a) == "boolean" then
    return b and not a
  end
  return (type(a) == "string" or type(a) == "number") and a < b
end

--- A new list of the table's keys: the remembered ones in their order, then the others sorted.
---@param t table
---@return any[]
function shape.keys(t)
  local known = shape.of(check.type(t, "table", "json.keys: the value"))
  local keys, listed, others = {}, {}, {}
  for _, key in ipairs(known and known.keys or {}) do
    if rawget(t, key) ~= nil and not listed[key] then
      keys[#keys + 1] = key
      listed[key] = true
    end
  end
  for key in next, t do
    if not listed[key] then
      others[#others + 1] = key
    end
  end
  table.sort(others, is_before)
  return tables.extend(keys, others)
end

--- The shape that `t` has so far, after checking that it can be given another.
---@param t any
---@param what string
---@return table
local function replaceable(t, what)
  local known = shape.of(check.type(t, "table", what .. ": the value"))
  if not known and getmetatable(t) ~= nil then
    errors.raise("%s: the table has a metatable of its own; mark a plain copy", what)
  end
  return known or {}
end

--- Marks `t` (default: a new table) as an array, so that it encodes as [] when it is empty.
---@param t? table
---@return table t
function shape.array(t)
  t = t == nil and {} or t --[[@as table]]
  return replaceable(t, "json.array").json == "array" and t or setmetatable(t, shape.ARRAY)
end

--- Marks `t` (default: a new table) as an object whose keys go in the order of `keys`.
---@param t? table
---@param keys? string[] may name keys that are set later
---@return table t
function shape.object(t, keys)
  t = t == nil and {} or t --[[@as table]]
  local known = replaceable(t, "json.object")
  local order = known.keys
  if keys ~= nil then
    order = tables.extend({}, check.type(keys, "table", "json.object: keys"))
  end
  return setmetatable(t, { json = "object", keys = order, written = known.written })
end

return shape
