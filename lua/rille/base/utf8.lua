--- Valid UTF-8 from any bytes, such as a completion that was cut in the middle of a character.
local check = require("rille.base.check")
local ffi = require("ffi")
local native = require("rille.base.native")

local C = native.declare("utf8")

local utf8 = {}

--- How many leading bytes are whole, valid characters.
---@param bytes string
---@return integer
function utf8.valid_length(bytes)
  check.type(bytes, "string", "utf8.valid_length: the bytes")
  return tonumber(C.rille_utf8_valid_length(bytes, #bytes)) --[[@as integer]]
end

--- The bytes with one U+FFFD for each maximal invalid part, as the Unicode standard recommends.
---@param bytes string
---@return string
function utf8.repair(bytes)
  if utf8.valid_length(check.type(bytes, "string", "utf8.repair: the bytes")) == #bytes then
    return bytes
  end
  local text = ffi.new("char[?]", 3 * #bytes)
  return ffi.string(text, C.rille_utf8_repair(text, bytes, #bytes))
end

return utf8
