--- `rille.json`: JSON, whose decoded tables index plainly and remember enough to be encoded as they were read.
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local number = require("rille.base.json.number")
local parse = require("rille.base.json.parse")
local shape = require("rille.base.json.shape")
local utf8 = require("rille.base.utf8")

local json = {
  --- Stands for `null`, since a table cannot hold nil. It is truthy.
  null = shape.null,
  encode = require("rille.base.json.encode"),
  array = shape.array,
  object = shape.object,
  is_array = shape.is_array,
  keys = shape.keys,
}

local BOM = "\u{FEFF}"
local MOST_BYTES = 2 ^ 30

--- The value of a JSON text. Of a repeated key, the last value counts. NaN, Infinity and lone surrogates are errors.
--- An integer too long for a double reads as the nearest one, but is encoded again with its own digits.
---@param text string
---@param name? string what messages call the text, such as its file's path
---@return any
function json.decode(text, name)
  check.type(text, "string", "json.decode: the text")
  local value, line, column, cause = parse(text:sub(1, 3) == BOM and text:sub(4) or text, shape.null, shape.ARRAY)
  if value == nil then
    if text:match("^\255\254") or text:match("^\254\255") then
      cause = "the text is UTF-16; save it as UTF-8"
    end
    errors.raise("%s:%d:%d: invalid JSON: %s", name or "json.decode", line, column, utf8.repair(cause))
  end
  return value
end

--- The value of a JSON file.
---@param path string
---@return any
function json.read(path)
  if fs.size(check.type(path, "string", "json.read: the path")) > MOST_BYTES then
    errors.raise("%s is larger than the limit of 1 GiB for JSON", path)
  end
  return json.decode(fs.read(path), path)
end

--- Writes a file that people read too, such as a config.
---@param path string
---@param value any
function json._write(path, value)
  fs.write(path, json.encode(value, { indent = 2 }) .. "\n")
end

--- Whether `t[key]` is a number that has a fraction or was written as a float (1.0, 1e3).
---@param t table
---@param key any
---@return boolean
function json.is_float(t, key)
  return number.is_float(check.type(t, "table", "json.is_float: the table"), key)
end

return json
