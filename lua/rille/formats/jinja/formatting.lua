--- Python's `%` operator and `str.format`.
local check = require("rille.base.check")
local limits = require("rille.formats.jinja.limits")
local printing = require("rille.formats.jinja.printing")
local text = require("rille.formats.jinja.text")
local values = require("rille.formats.jinja.values")

local formatting = {}

local fail, put = limits.fail, limits.put
local MOST_DECIMALS = 90
local STEPS_PER_FIELD = 32

---@param value rille.template.Value
---@param conversion "d"|"i"|"x"|"f"
---@param precision number?
---@return string sign
---@return string digits
local function number_text(value, conversion, precision)
  local number = values.number(value)
  if not (number and check.is_finite(number)) or conversion == "x" and type(value) == "table" then
    fail("cannot format %s with %q", values.describe(value), conversion)
  end
  ---@cast number number
  local digits
  if conversion == "f" then
    digits = printing.fixed(number, precision or 6)
  else
    local whole = values.int((math.modf(number)))
    local format = ("%%.%d%s"):format(math.max(precision or 1, 1), conversion == "x" and "x" or "d")
    digits = (whole < 0 and "-" or "") .. format:format(math.abs(whole))
  end
  return digits:match("^(%-?)(.*)")
end

--- One field of the `%` operator.
---@param value rille.template.Value
---@param specification string what follows the "%", such as "05.2f"
---@return string
local function field(value, specification)
  local flags, width, dot, decimals, conversion = specification:match("^([-+0 ]*)(%d*)(%.?)(%d*)([srdixf])$")
  local precision = dot == "." and (tonumber(decimals) or 0) or nil
  if not conversion or conversion:find("[dixf]") and (precision or 0) > MOST_DECIMALS then
    fail("the format %s is not supported", check.describe("%" .. specification))
  end
  local sign = ""
  local body
  if conversion == "s" or conversion == "r" then
    body = conversion == "s" and printing.str(value) or printing.repr(value)
    body = precision and body:sub(1, text.offset(body, precision)) or body
    flags = flags:match("%-") or ""
  else
    sign, body = number_text(value, conversion, precision)
    sign = sign == "" and (flags:match("%+") or flags:match(" ")) or sign
  end
  local missing = (tonumber(width) or 0) - #sign - text.length(body)
  if flags:find("-", 1, true) then
    return sign .. body .. text.times(" ", missing)
  end
  return flags:find("0") and sign .. text.times("0", missing) .. body or text.times(" ", missing) .. sign .. body
end

-- Keeps the patterns in `field` from backtracking over a long run of digits.
local LONGEST_SPECIFICATION = 16

---@param format string
---@param operand rille.template.Value a tuple of values, a dict of them, or one value
---@return string
function formatting.percent(format, operand)
  local operand_kind = values.kind(operand)
  local arguments = operand_kind == "tuple" and operand or { operand }
  local out, from, used = limits.buffer(), 1, 0
  local at = text.find(format, "%", from)
  while at do
    put(out, format:sub(from, at - 1))
    local key = format:match("^%(([^)]*)%)", at + 1)
    local start = at + 1 + (key and #key + 2 or 0)
    local specification = format:sub(start, start + LONGEST_SPECIFICATION):match("^[-+ #*.%d]*.?")
    limits.spend(STEPS_PER_FIELD + start - at)
    if specification == "%" then
      put(out, "%")
    else
      used = used + 1
      local value = (key and (operand_kind == "dict" and operand.map or {}) or arguments)[key or used]
      if value == nil then
        fail("no value for field %s of the format %s", check.describe(key or used), check.describe(format))
      end
      put(out, field(value, specification))
    end
    from = start + #specification
    at = text.find(format, "%", from)
  end
  -- Python lets whatever has items stand for a dict, whose entries need not all be used.
  if used < #arguments and operand_kind ~= "dict" and operand_kind ~= "list" and operand_kind ~= "undefined" then
    fail("too many values for the format %s", check.describe(format))
  end
  put(out, format:sub(from))
  return table.concat(out)
end

--- One field of `str.format`.
---@param value rille.template.Value
---@param options string what follows the field's name, such as "!r" or ":.2f"
---@return string
local function brace_field(value, options)
  if options == "" or options == "!s" or options == "!r" then
    return options == "!r" and printing.repr(value) or printing.str(value)
  end
  -- These mean the same as they do after a "%".
  local is_shared = #options <= LONGEST_SPECIFICATION
    and (options:find("^:%+?%d*%.?%d*f$") or type(value) == "number" and options:find("^:%+?%d*[dx]$"))
  return is_shared and field(value, options:sub(2))
    or fail("the format %s is not supported for %s", check.describe(options), values.describe(value))
end

---@param format string
---@param arguments rille.template.Value[]
---@param keywords rille.template.Dict?
---@return string
function formatting.braces(format, arguments, keywords)
  limits.spend(#format)
  local out, from, used = limits.buffer(), 1, 0
  local at = format:find("[{}]")
  while at do
    limits.spend(STEPS_PER_FIELD)
    put(out, format:sub(from, at - 1))
    local pair, inside = format:sub(at, at + 1), format:match("^{([^{}]*)}", at)
    if pair == "{{" or pair == "}}" then
      put(out, pair:sub(2))
    elseif not inside then
      fail("unmatched or nested braces in the format %s", check.describe(format))
    else
      local name, options = inside:match("^([%w_]*)(.*)")
      used = name == "" and used + 1 or used
      local position = name == "" and used or name:find("^%d+$") and tonumber(name) + 1
      local value = (position and arguments or keywords and keywords.map or {})[position or name]
      if value == nil then
        fail("no value for field %s of the format %s", check.describe(position or name), check.describe(format))
      end
      put(out, brace_field(value, options))
    end
    from = at + 2 + #(inside or "")
    at = format:find("[{}]", from)
  end
  put(out, format:sub(from))
  return table.concat(out)
end

return formatting
