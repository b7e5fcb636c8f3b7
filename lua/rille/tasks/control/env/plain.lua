--- Lua data to a form that JSON holds exactly, and back. JSON itself has no infinities, keys other than text, or bytes
--- that are not UTF-8.
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local utf8 = require("rille.base.utf8")

local plain = {}

local NOT_FINITE = { inf = math.huge, ["-inf"] = -math.huge, nan = 0 / 0 }

--- Raises, with the place, on whatever would not come back as it is.
---@param value any
---@param place string
---@param seen? table<table, string>
---@return any
function plain.pack(value, place, seen)
  seen = seen or {}
  if type(value) == "number" then
    return check.is_finite(value) and value or { number = tostring(value) }
  elseif type(value) == "string" and utf8.repair(value) ~= value then
    local hex = value:gsub(".", function(byte)
      return ("%02x"):format(byte:byte())
    end)
    return { bytes = hex }
  elseif type(value) == "string" or type(value) == "boolean" then
    return value
  elseif type(value) ~= "table" or getmetatable(value) then
    local kind = check.describe(value)
    errors.raise("%s is %s", place, kind == "a table" and "a table with a metatable" or kind)
  elseif seen[value] then
    errors.raise("%s and %s are one table", seen[value], place)
  end
  seen[value] = place
  local entries = {}
  -- The order of `pairs` changes from process to process, and checkpoints should not.
  for i, key in ipairs(json.keys(value)) do
    local inner = type(key) == "string" and place .. "." .. key or ("%s[%s]"):format(place, check.describe(key))
    entries[2 * i - 1] = plain.pack(key, "a key of " .. place, seen)
    entries[2 * i] = plain.pack(value[key], inner, seen)
  end
  return { entries = entries }
end

---@param packed any
---@return any
function plain.unpack(packed)
  if type(packed) ~= "table" then
    return packed
  elseif packed.number then
    return NOT_FINITE[packed.number]
  elseif packed.bytes then
    return (packed.bytes:gsub("..", function(digits)
      return string.char(tonumber(digits, 16))
    end))
  end
  local value = {}
  for i = 1, #packed.entries, 2 do
    value[plain.unpack(packed.entries[i])] = plain.unpack(packed.entries[i + 1])
  end
  return value
end

return plain
