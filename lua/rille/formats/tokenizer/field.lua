--- Checked access to the JSON of a tokenizer's files, in which null means the same as absent.
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local utf8 = require("rille.base.utf8")

local field = {}

---@alias rille.tokenizer.Kind "string"|"number"|"boolean"|"list"|"object"

---@param value any
---@return string
function field.kind(value)
  if type(value) == "table" then
    return json.is_array(value) and "list" or "object"
  end
  return type(value)
end

---@param value any
---@param kind rille.tokenizer.Kind
---@param what string
---@return any value
function field.check(value, kind, what)
  if field.kind(value) ~= kind then
    local found = type(value) == "table" and "a JSON " .. field.kind(value) or check.describe(value)
    errors.raise("%s must be a JSON %s, got %s", what, kind, value == nil and "nothing" or found)
  end
  return value
end

---@param object table
---@param key string|integer
---@param kind rille.tokenizer.Kind
---@return any
function field.need(object, key, kind)
  return field.check(object[key], kind, ('"%s"'):format(key))
end

--- The value, or `default` if there is none.
---@param object table
---@param key string
---@param kind rille.tokenizer.Kind
---@param default? any
---@return any
function field.get(object, key, kind, default)
  if object[key] == nil or object[key] == json.null then
    return default
  end
  return field.need(object, key, kind)
end

--- A string of one character. With no longer ones, a chain of stages cannot multiply a text's size.
---@param object table
---@param key string
---@return string
function field.character(object, key)
  local text = field.need(object, key, "string")
  if text == "" or utf8.char(utf8.code(text)) ~= text then
    errors.raise('unsupported "%s" %s; Rille takes one character', key, check.describe(text))
  end
  return text
end

return field
