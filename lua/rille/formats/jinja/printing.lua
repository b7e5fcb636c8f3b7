--- Values as Python prints them: str, repr and json.dumps.
local check = require("rille.base.check")
local compare = require("rille.formats.jinja.compare")
local json_number = require("rille.base.json.number")
local letters = require("rille.formats.jinja.letters")
local limits = require("rille.formats.jinja.limits")
local text = require("rille.formats.jinja.text")
local values = require("rille.formats.jinja.values")

local printing = {}

local kind, put = values.kind, limits.put
local STEPS_PER_NUMBER = 16

--- Whether `number` lies exactly half-way between two numbers of this many decimals.
---@param number number
---@param decimals integer
---@return boolean
local function is_tie(number, decimals)
  return math.abs(number) * 2 ^ (decimals + 1) % 2 == 1
end

--- "%.*f", with ties going to the even digit. LuaJIT's go away from zero.
---@param number number
---@param decimals integer at most 90
---@return string
function printing.fixed(number, decimals)
  limits.spend(STEPS_PER_NUMBER + decimals)
  local even = is_tie(number, decimals) and ("%." .. decimals + 1 .. "f"):format(number):match("^(.*[02468])%.?5$")
  return even or ("%." .. decimals .. "f"):format(number)
end

--- The shortest digits that read back as the same number.
---@param number number
---@return string
local function float_text(number)
  if not check.is_finite(number) then
    return number ~= number and "nan" or number > 0 and "inf" or "-inf"
  end
  -- Finding the digits takes longer the further the exponent is from 0.
  limits.spend(4 * STEPS_PER_NUMBER + 2 * math.abs(select(2, math.frexp(number))))
  local digits = json_number.float_text(number)
  local decimals = digits:match("%.(%d+)$")
  local even = decimals and is_tie(number, #decimals) and printing.fixed(number, #decimals)
  return even and tonumber(even) == number and even or digits
end

local ESCAPES = { ["\\"] = "\\\\", ["\n"] = "\\n", ["\r"] = "\\r", ["\t"] = "\\t" }
local JSON_ESCAPES = { ['"'] = '\\"', ["\b"] = "\\b", ["\f"] = "\\f" }

---@param s string
---@return string
local function quoted(s)
  local quote = s:find("'", 1, true) and not s:find('"', 1, true) and '"' or "'"
  local escaped = text.translate(s, "[%c\\" .. quote .. "\128-\255][\128-\191]*", function(character)
    if ESCAPES[character] or character == quote then
      return ESCAPES[character] or "\\'"
    elseif letters.category(character):find("^[CZ]") then
      local code = text.decode(character)
      return (code < 0x100 and "\\x%02x" or code < 0x10000 and "\\u%04x" or "\\U%08x"):format(code)
    end
  end)
  return quote .. escaped .. quote
end

---@param value rille.template.Value
---@return string?
local function scalar_text(value)
  local value_kind = kind(value)
  if value_kind == "int" then
    return ("%d"):format(value)
  elseif value_kind == "float" then
    return float_text(value.value)
  elseif value_kind == "bool" then
    return value and "True" or "False"
  end
  return value_kind == "none" and "None" or value_kind == "long" and value.digits or nil
end

---@param out rille.template.Buffer
---@param value rille.template.Value
local function put_repr(out, value)
  local value_kind = kind(value)
  limits.items(1)
  if value_kind == "string" then
    return put(out, quoted(value))
  elseif value_kind == "markup" then
    return put(out, "Markup(" .. quoted(value.value) .. ")")
  elseif value_kind == "range" then
    return put(out, value.text or limits.fail("printing a slice of a range is not supported"))
  end
  local open, close = "[", "]"
  if value_kind == "dict" then
    open, close = "{", "}"
  elseif value_kind == "tuple" then
    open, close = "(", #value == 1 and ",)" or ")"
  elseif values.VIEWS[value_kind] then
    open, close = value_kind .. "([", "])"
  elseif value_kind ~= "list" then
    local scalar = value_kind == "undefined" and "Undefined" or scalar_text(value)
    return put(out, scalar or limits.fail("printing %s is not supported", values.describe(value)))
  end
  limits.enter(1)
  put(out, open)
  for i, item in ipairs(value.keys or value) do
    put(out, i > 1 and ", " or "")
    put_repr(out, item)
    if value_kind == "dict" then
      put(out, ": ")
      put_repr(out, value.map[values.hash(item)])
    end
  end
  put(out, close)
  limits.leave(1)
end

---@param value rille.template.Value
---@return string
function printing.repr(value)
  local out = limits.buffer()
  put_repr(out, value)
  return table.concat(out)
end

---@param value rille.template.Value
---@return string
function printing.str(value)
  if type(value) == "string" then
    return value
  end
  return kind(value) == "undefined" and "" or values.string(value) or scalar_text(value) or printing.repr(value)
end

local ENTITIES = { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;", ["'"] = "&#39;", ['"'] = "&#34;" }

--- The value's text with HTML escaped, unless it is marked safe.
---@param value rille.template.Value
---@return string
function printing.html(value)
  return kind(value) == "markup" and value.value
    or text.translate(printing.str(value), "[&<>'\"]", function(character)
      return ENTITIES[character]
    end)
end

---@class rille.template.JsonStyle
---@field is_ascii boolean
---@field is_sorted boolean
---@field indent string?
---@field comma string
---@field colon string

---@param character string
---@return string
local function json_escape(character)
  local code = text.decode(character)
  if code >= 0x10000 then
    return ("\\u%04x\\u%04x"):format(0xD7C0 + math.floor(code / 0x400), 0xDC00 + code % 0x400)
  end
  return ESCAPES[character] or JSON_ESCAPES[character] or ("\\u%04x"):format(code)
end

---@param s string
---@param style rille.template.JsonStyle
---@return string
local function json_string(s, style)
  local special = style.is_ascii and '[%c"\\\128-\255][\128-\191]*' or '[%z\1-\31"\\]'
  return '"' .. text.translate(s, special, json_escape) .. '"'
end

local JSON_WORDS =
  { True = "true", False = "false", None = "null", nan = "NaN", inf = "Infinity", ["-inf"] = "-Infinity" }

---@param value rille.template.Value
---@return string
local function json_scalar(value)
  local scalar = scalar_text(value) or limits.fail("cannot write %s as JSON", values.describe(value))
  return JSON_WORDS[scalar] or scalar
end

---@param value rille.template.Value
---@return rille.template.Value
local function identity(value)
  return value
end

---@param out rille.template.Buffer
---@param value rille.template.Value
---@param style rille.template.JsonStyle
---@param margin string what starts a line at this level; empty when all is on one line
local function put_json(out, value, style, margin)
  local value_kind, s = kind(value), values.string(value)
  limits.items(1)
  if value_kind ~= "dict" and value_kind ~= "list" and value_kind ~= "tuple" then
    return put(out, s and json_string(s, style) or json_scalar(value))
  end
  local is_dict = value_kind == "dict"
  local items = is_dict and style.is_sorted and compare.sorted(value.keys, identity, false) or value.keys or value
  local inner = style.indent and #items > 0 and text.join({ margin, style.indent }, "") or ""
  limits.enter(1)
  put(out, is_dict and "{" or "[")
  for i, item in ipairs(items) do
    put(out, i > 1 and style.comma or "")
    put(out, inner)
    if is_dict then
      put(out, json_string(values.string(item) or json_scalar(item), style))
      put(out, style.colon)
      item = value.map[values.hash(item)]
    end
    put_json(out, item, style, inner)
  end
  put(out, #items > 0 and margin or "")
  put(out, is_dict and "}" or "]")
  limits.leave(1)
end

---@param value rille.template.Value
---@param style rille.template.JsonStyle
---@return string
function printing.json(value, style)
  local out = limits.buffer()
  put_json(out, value, style, style.indent and "\n" or "")
  return table.concat(out)
end

return printing
