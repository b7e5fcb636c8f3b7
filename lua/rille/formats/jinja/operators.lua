--- The binary operators, by their spelling. `and` and `or` are in expressions.lua, since they skip an operand.
local compare = require("rille.formats.jinja.compare")
local formatting = require("rille.formats.jinja.formatting")
local limits = require("rille.formats.jinja.limits")
local printing = require("rille.formats.jinja.printing")
local tables = require("rille.base.tables")
local text = require("rille.formats.jinja.text")
local values = require("rille.formats.jinja.values")

---@type table<string, fun(a: rille.template.Value, b: rille.template.Value): rille.template.Value>
local operators = {}

local kind = values.kind

--- The two Lua numbers, and the function that makes a result of the right kind.
---@param symbol string
---@param a rille.template.Value
---@param b rille.template.Value
---@return number, number, fun(number: number): rille.template.Value
local function numbers(symbol, a, b)
  local x, y = values.number(a), values.number(b)
  if not x or not y then
    limits.fail("cannot apply %s to %s and %s", symbol, values.describe(a), values.describe(b))
  elseif y == 0 and (symbol == "/" or symbol == "//" or symbol == "%") or symbol == "**" and x == 0 and y < 0 then
    limits.fail("division by zero")
  end
  ---@cast x number
  ---@cast y number
  return x, y, (type(a) == "table" or type(b) == "table") and values.float or values.int
end

---@param value rille.template.Value
---@return boolean
local function is_list_or_tuple(value)
  return kind(value) == "list" or kind(value) == "tuple"
end

operators["~"] = function(a, b)
  a, b = printing.str(a), printing.str(b)
  limits.string(#a + #b)
  return a .. b
end

operators["+"] = function(a, b)
  if type(a) == "string" and type(b) == "string" then
    limits.string(#a + #b)
    return a .. b
  elseif values.string(a) and values.string(b) then
    return { kind = "markup", value = text.join({ printing.html(a), printing.html(b) }, "") }
  elseif is_list_or_tuple(a) and kind(a) == kind(b) then
    limits.items(#b, #a)
    return values.list(tables.extend(values.collect(a), b), a.kind)
  end
  local x, y, result = numbers("+", a, b)
  return result(x + y)
end

operators["-"] = function(a, b)
  local x, y, result = numbers("-", a, b)
  return result(x - y)
end

operators["*"] = function(a, b)
  if type(b) == "string" or is_list_or_tuple(b) then
    a, b = b, a
  end
  if type(a) == "string" then
    return text.times(a, values.need_int(b, "the count that repeats a string"))
  elseif is_list_or_tuple(a) then
    local count = #a * math.max(values.need_int(b, "the count that repeats a list"), 0)
    limits.items(count)
    local product = {}
    for i = 1, count do
      product[i] = a[(i - 1) % #a + 1]
    end
    return values.list(product, a.kind)
  end
  local x, y, result = numbers("*", a, b)
  return result(x * y)
end

operators["/"] = function(a, b)
  local x, y = numbers("/", a, b)
  return values.float(x / y)
end

--- Floor division from the exact remainder, since x / y may round up to a whole number.
---@param x number
---@param y number
---@return number quotient
---@return number remainder with the sign of y
local function divide(x, y)
  local remainder = math.fmod(x, y)
  local quotient = math.floor((x - remainder) / y + 0.5)
  if remainder ~= 0 and (remainder < 0) ~= (y < 0) then
    return quotient - 1, remainder + y
  end
  return quotient == 0 and x / y * 0 or quotient, remainder == 0 and 0 / y or remainder
end

operators["//"] = function(a, b)
  local x, y, result = numbers("//", a, b)
  return result((divide(x, y)))
end

operators["%"] = function(a, b)
  if type(a) == "string" then
    return formatting.percent(a, b)
  end
  local x, y, result = numbers("%", a, b)
  return result((select(2, divide(x, y))))
end

operators["**"] = function(a, b)
  local x, y, result = numbers("**", a, b)
  if x < 0 and y % 1 ~= 0 then
    limits.fail("complex numbers are not supported")
  end
  return (y < 0 and values.float or result)(x ^ y)
end

operators["=="] = compare.equal
operators["<"] = compare.less

operators["!="] = function(a, b)
  return not compare.equal(a, b)
end

operators["<="] = function(a, b)
  return compare.less(a, b, true)
end

operators[">"] = function(a, b)
  return compare.less(b, a)
end

operators[">="] = function(a, b)
  return compare.less(b, a, true)
end

operators["in"] = function(a, b)
  return compare.contains(b, a)
end

operators["not in"] = function(a, b)
  return not compare.contains(b, a)
end

return operators
