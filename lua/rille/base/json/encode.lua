--- Lua values to JSON text. jansson is not used here because it writes 0.1 as 0.10000000000000001.
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local number = require("rille.base.json.number")
local shape = require("rille.base.json.shape")
local utf8 = require("rille.base.utf8")

local DEPTH_LIMIT = 1000
local PATH_STEPS_SHOWN = 12

---@type table<string, string>
local ESCAPES = { ['"'] = '\\"', ["\\"] = "\\\\", ["\b"] = "\\b", ["\f"] = "\\f" }
ESCAPES["\n"], ESCAPES["\r"], ESCAPES["\t"] = "\\n", "\\r", "\\t"
for byte = 0, 31 do
  ESCAPES[string.char(byte)] = ESCAPES[string.char(byte)] or ("\\u%04x"):format(byte)
end

---@class rille.json.Encoder
---@field parts string[]
---@field path any[] the keys that lead to the value in hand
---@field open table<table, boolean> the tables on that path
---@field indent? integer
local Encoder = {}
Encoder.__index = Encoder

---@param text string
function Encoder:put(text)
  self.parts[#self.parts + 1] = text
end

---@param cause string
function Encoder:fail(cause)
  local place = "value"
  for i = 1, math.min(#self.path, PATH_STEPS_SHOWN) do
    local key = self.path[i]
    local is_name = type(key) == "string" and key:match("^[%a_][%w_]*$")
    place = place .. (is_name and "." .. key or "[" .. check.describe(key) .. "]")
  end
  errors.raise("json.encode: %s%s %s", utf8.repair(place), #self.path > PATH_STEPS_SHOWN and "..." or "", cause)
end

---@param text string
function Encoder:string(text)
  local valid = utf8.valid_length(text)
  if valid < #text then
    self:fail(("is not valid UTF-8 (byte %d is 0x%02X)"):format(valid + 1, text:byte(valid + 1)))
  end
  self:put('"' .. text:gsub('[%z\1-\31"\\]', ESCAPES) .. '"')
end

function Encoder:new_line()
  if self.indent then
    self:put("\n" .. (" "):rep(self.indent * #self.path))
  end
end

---@param t table
function Encoder:table(t)
  local depth, is_array = #self.path + 1, shape.is_array(t)
  if self.open[t] then
    self:fail("is a table that contains itself (a cycle)")
  elseif depth > DEPTH_LIMIT then
    self:fail(("is nested deeper than the limit of %d"):format(DEPTH_LIMIT))
  elseif is_array and not shape.is_sequence(t) then
    self:fail("is an array with gaps or named keys; use json.null for a gap")
  end
  local keys = is_array and t or shape.keys(t)
  local count = #keys
  self.open[t] = true
  self:put(is_array and "[" or "{")
  for i = 1, count do
    local key = is_array and i or keys[i]
    self.path[depth] = key
    self:put(i > 1 and "," or "")
    self:new_line()
    if not is_array then
      if type(key) ~= "string" then
        self:fail("has a key that is not a string, in a table that is not a list from 1 without gaps")
      end
      self:string(key --[[@as string]])
      self:put(self.indent and ": " or ":")
    end
    self:member(t, key)
  end
  self.path[depth], self.open[t] = nil, nil
  if count > 0 then
    self:new_line()
  end
  self:put(is_array and "]" or "}")
end

--- Writes `t[key]`. The table is needed because it knows how its numbers were written.
---@param t table
---@param key any
function Encoder:member(t, key)
  local value = t[key]
  if type(value) == "string" then
    self:string(value)
  elseif type(value) == "table" then
    self:table(value)
  elseif type(value) == "boolean" or rawequal(value, shape.null) then
    self:put(tostring(value))
  else
    local text = type(value) == "number" and number.text(t, key)
    if not text then
      return self:fail(("is %s, which JSON cannot hold"):format(value ~= value and "NaN" or check.describe(value)))
    end
    self:put(text)
  end
end

--- The value as JSON: without spaces, or with `indent` spaces a level and a member to a line. A plain empty table is
--- {}. NaN, infinities, cycles, invalid UTF-8 and tables that are neither lists nor keyed by strings are errors.
---@param value any
---@param options? { indent: integer? }
---@return string
local function encode(value, options)
  local indent = check.options(options, { "indent" }, "json.encode").indent
  if indent ~= nil then
    check.integer(indent, "json.encode: indent", 0, 64)
  end
  local encoder = setmetatable({ parts = {}, path = {}, open = {}, indent = indent }, Encoder)
  encoder:member({ value }, 1)
  return table.concat(encoder.parts)
end

return encode
