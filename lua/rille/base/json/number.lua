--- Numbers as JSON text. Floats come out as Python prints them.
local check = require("rille.base.check")
local shape = require("rille.base.json.shape")

local number = {}

local SMALLEST_NORMAL = 2 ^ -1022

--- The fewest digits that read back as `value`, which is finite.
---@param value number
---@return string
local function shortest(value)
  -- Fifteen digits of a normal number are exact, so %g drops whatever is needless among them.
  for digits = math.abs(value) < SMALLEST_NORMAL and 1 or 15, 16 do
    local text = ("%." .. digits .. "g"):format(value)
    -- Doubles are sparser above a power of two, so there the next decimal up may fit where the nearest does not.
    if tonumber(text) ~= value and digits == 16 then
      text = ("%.15e"):format(value):gsub("([0-8])e", function(last)
        return (last + 1) .. "e"
      end)
    end
    if tonumber(text) == value then
      return text
    end
  end
  return (math.abs(value) < 1e16 and "%.17g" or "%.16e"):format(value)
end

--- A finite number as a float, so that a whole one keeps its ".0".
---@param value number
---@return string
function number.float_text(value)
  return value % 1 == 0 and math.abs(value) < 1e16 and ("%.1f"):format(value) or shortest(value)
end

--- How the number `t[key]` was written, if that is remembered and the number has not changed since.
---@param t table
---@param key any
---@return number|string?
local function remembered(t, key)
  local known = shape.of(t)
  local written = known and known.written and known.written[key]
  return written and tonumber(written) == t[key] and written or nil
end

--- Whether `t[key]` is a number that has a fraction or was written as a float (1.0, 1e3).
---@param t table
---@param key any
---@return boolean
function number.is_float(t, key)
  local value = t[key]
  return type(value) == "number" and (value % 1 ~= 0 or type(remembered(t, key)) == "number")
end

--- The text of the number `t[key]`; nil for NaN and infinities.
---@param t table
---@param key any
---@return string?
function number.text(t, key)
  local value, written = t[key], remembered(t, key)
  if type(written) == "string" then
    return written
  elseif not check.is_finite(value) then
    return nil
  elseif value % 1 ~= 0 or written or 1 / value == -math.huge then -- "-0" would read back as the integer 0
    return number.float_text(value)
  end
  return math.abs(value) < 2 ^ 63 and ("%.0f"):format(value) or shortest(value)
end

return number
