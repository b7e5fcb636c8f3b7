--- The filters: `value | name`. Those that work on the items of a list are in list_filters.lua.
local check = require("rille.base.check")
local formatting = require("rille.formats.jinja.formatting")
local letters = require("rille.formats.jinja.letters")
local library = require("rille.formats.jinja.library")
local limits = require("rille.formats.jinja.limits")
local list_filters = require("rille.formats.jinja.list_filters")
local methods = require("rille.formats.jinja.methods")
local printing = require("rille.formats.jinja.printing")
local text = require("rille.formats.jinja.text")
local values = require("rille.formats.jinja.values")

local filters = library.new("filter")
list_filters.define(filters)

local kind, str, is_true, is_given = values.kind, printing.str, values.is_true, values.is_given

filters:define("default d(value, default_value?, boolean?)", function(value, default, is_boolean)
  if kind(value) == "undefined" or is_true(is_boolean) and not is_true(value) then
    return default == nil and "" or default
  end
  return value
end)

filters:define("length count(value)", values.length)

filters:define("safe(value)", function(value)
  return { kind = "markup", value = str(value) }
end)

filters:define("escape e(value)", function(value)
  return { kind = "markup", value = printing.html(value) }
end)

--- Defines a filter on the text of any value. What was marked safe stays so.
---@param signature string
---@param change fun(s: string, argument: rille.template.Value?): string
local function define_on_text(signature, change)
  filters:define(signature, function(value, argument)
    local changed = change(str(value), argument)
    return kind(value) == "markup" and { kind = "markup", value = changed } or changed
  end)
end

define_on_text("string(value)", str)
define_on_text("upper(value)", letters.upper)
define_on_text("lower(value)", letters.lower)
define_on_text("capitalize(value)", letters.capitalize)
define_on_text("trim(value, chars?)", function(s, chars)
  return methods.of_string("strip", s, chars)
end)

-- Unlike the method, the filter starts a word only after white space, a dash or an opening bracket.
filters:define("title(value)", function(value)
  local s, pieces, word = str(value), {}, {}
  for _, character in ipairs(text.characters(s .. " ")) do
    if text.SPACES[character] or character:find("^[-({%[<]") then
      pieces[#pieces + 1] = letters.upper(word[1] or "") .. letters.lower(table.concat(word, "", 2)) .. character
      limits.items(4)
      word = {}
    else
      word[#word + 1] = character
    end
  end
  return text.join(pieces, ""):sub(1, -2)
end)

filters:define("replace(s, old, new, count?)", function(value, old, new, count)
  return methods.of_string("replace", str(value), str(old), str(new), count == values.none and -1 or count)
end)

---@param value rille.template.Value
---@param what string
---@return string
local function need_plain(value, what)
  return type(value) == "string" and value or limits.fail("cannot %s %s", what, values.describe(value))
end

--- Indentation given as a string or as a number of spaces.
---@param width rille.template.Value
---@return string
local function indentation(width)
  return type(width) == "string" and width or text.times(" ", values.need_int(width, "the indentation"))
end

filters:define("indent(s, width?, first?, blank?)", function(value, width, first, blank)
  local margin, out = indentation(width == nil and 4 or width), limits.buffer()
  for i, line in ipairs(text.lines(need_plain(value, "indent") .. "\n", false)) do
    limits.put(out, i > 1 and "\n" or "")
    limits.put(out, (i == 1 and is_true(first) or i > 1 and (line ~= "" or is_true(blank))) and margin or "")
    limits.put(out, line)
  end
  return table.concat(out)
end)

filters:define("format(...)", function(arguments, keywords)
  local format = table.remove(arguments, 1)
  if keywords and #arguments > 0 then
    limits.fail('the filter "format" takes positional or keyword arguments, not both')
  end
  format = kind(format) == "markup" and need_plain(format, "format with") or str(format)
  return formatting.percent(format, keywords or values.list(arguments, "tuple"))
end)

filters:define("tojson(x, ensure_ascii?, indent?, separators?, sort_keys?)", function(value, ascii, indent, marks, sort)
  marks = is_given(marks) and values.iterate(marks) or { is_given(indent) and "," or ", ", ": " }
  if #marks ~= 2 then
    limits.fail("tojson needs two separators, got %d", #marks)
  end
  return printing.json(value, {
    is_ascii = is_true(ascii),
    is_sorted = is_true(sort),
    indent = is_given(indent) and indentation(indent) or nil,
    comma = values.need_string(marks[1], "a separator"),
    colon = values.need_string(marks[2], "a separator"),
  })
end)

---@param value rille.template.Value
---@return number
local function need_number(value)
  return values.number(value) or limits.fail("expected a number, got %s", values.describe(value))
end

local FLOAT_WORDS = { inf = math.huge, infinity = math.huge, nan = 0 / 0 }

--- Python's float(value); nil where that fails.
---@param value rille.template.Value
---@return number?
local function to_number(value)
  local s = values.string(value)
  if not s then
    return kind(value) == "undefined" and need_number(value) or values.number(value)
  end
  limits.spend(2 * #s)
  local sign, digits = text.strip(s, nil, true, true):lower():match("^([-+]?)(.*)")
  digits = digits:gsub("(%d)_%f[%d]", "%1")
  local number = FLOAT_WORDS[digits] or digits:find("^[%d.][-+%d.e]*$") and tonumber(digits) or nil
  return number and (sign == "-" and -number or number)
end

filters:define("float(value, default?)", function(value, default)
  local number = to_number(value)
  if number or default == nil then
    return values.float(number or 0)
  end
  return default
end)

filters:define("int(value, default?)", function(value, default)
  local number = to_number(value)
  if number and check.is_finite(number) then
    return values.int((math.modf(number)))
  end
  return default == nil and 0 or default
end)

filters:define("abs(value)", function(value)
  return (kind(value) == "float" and values.float or values.int)(math.abs(need_number(value)))
end)

filters:define("round(value, precision?, method?)", function(value, precision, method)
  local number, decimals = need_number(value), precision == nil and 0 or values.need_int(precision, "the precision")
  if decimals < 0 or decimals > 22 then
    limits.fail("round: a precision of %d is not supported", decimals)
  elseif method == "ceil" or method == "floor" then
    return values.float(values.int(math[method](number * 10 ^ decimals)) / 10 ^ decimals)
  elseif method ~= nil and method ~= "common" then
    limits.fail("round: the method must be common, ceil or floor")
  end
  return kind(value) == "float" and values.float(tonumber(printing.fixed(number, decimals)) or number) or number
end)

return filters
