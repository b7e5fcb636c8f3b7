--- The tests: `value is name`.
local compare = require("rille.formats.jinja.compare")
local letters = require("rille.formats.jinja.letters")
local library = require("rille.formats.jinja.library")
local operators = require("rille.formats.jinja.operators")
local printing = require("rille.formats.jinja.printing")
local tables = require("rille.base.tables")
local values = require("rille.formats.jinja.values")

local tests = library.new("test")

local SEQUENCES = "string markup list tuple range dict undefined"

for name, kinds in pairs({
  undefined = "undefined",
  none = "none",
  boolean = "bool",
  integer = "int long",
  float = "float",
  number = "int long float bool",
  string = "string markup",
  escaped = "markup",
  mapping = "dict",
  sequence = SEQUENCES,
  iterable = SEQUENCES .. " generator dict_keys dict_values dict_items loop",
  callable = "function undefined loop",
}) do
  local set = tables.set(kinds)
  tests:define(name .. "(value)", function(value)
    return set[values.kind(value)] == true
  end)
end

for names, symbol in pairs({
  ["== eq equalto"] = "==",
  ["!= ne"] = "!=",
  ["< lt lessthan"] = "<",
  ["<= le"] = "<=",
  ["> gt greaterthan"] = ">",
  [">= ge"] = ">=",
  ["in"] = "in",
}) do
  local operator = operators[symbol]
  tests:define(names .. "(value, other)", function(value, other)
    return operator(value, other)
  end)
end

tests:define("defined(value)", function(value)
  return values.kind(value) ~= "undefined"
end)

tests:define("sameas(value, other)", rawequal)

for name, truth in pairs({ ["true"] = true, ["false"] = false }) do
  tests:define(name .. "(value)", function(value)
    return value == truth
  end)
end

for name, remainder in pairs({ even = 0, odd = 1 }) do
  tests:define(name .. "(value)", function(value)
    return compare.equal(operators["%"](value, 2), remainder)
  end)
end

tests:define("divisibleby(value, num)", function(value, divisor)
  return compare.equal(operators["%"](value, divisor), 0)
end)

for name, category in pairs({ upper = "Lu", lower = "Ll" }) do
  tests:define(name .. "(value)", function(value)
    return letters.all_cased(printing.str(value), category)
  end)
end

return tests
