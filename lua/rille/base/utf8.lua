--- UTF-8 by utf8proc: code points, and valid text from any bytes, such as a completion that ends inside a character.
local check = require("rille.base.check")
local ffi = require("ffi")
local native = require("rille.base.native")

local C = native.declare("utf8")

local utf8 = {}

local encoded = ffi.new("char[4]")
local decoded = ffi.new("int32_t[1]") ---@type any

---@param code integer
---@return string
function utf8.char(code)
  return ffi.string(encoded, C.rille_utf8_encode(encoded, code))
end

--- The code point of one character; U+FFFD if its bytes are not UTF-8.
---@param character string
---@return integer
function utf8.code(character)
  if #character == 1 and character:byte() < 0x80 then
    return character:byte() -- spares plain text a call into C
  end
  return C.rille_utf8_decode(decoded, character, #character) == #character and decoded[0] or 0xFFFD
end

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

--- The text without ASCII white space at its ends. Unlike the usual pattern, this takes linear time.
---@param text string
---@return string
function utf8.trimmed(text)
  local first = text:find("%S")
  return first and text:match("^.*%S", first) or ""
end

--- The text, or if it has more bytes than that, its start up to a whole character and then "...".
---@param text string
---@param bytes integer
---@return string
function utf8.shortened(text, bytes)
  if #text <= bytes then
    return text
  end
  return utf8.repair(text:sub(1, bytes)):gsub("\u{FFFD}$", "") .. "..."
end

--- As `shortened`, but it keeps the end.
---@param text string
---@param bytes integer
---@return string
function utf8.ending(text, bytes)
  return #text > bytes and "..." .. text:sub(-bytes):gsub("^[\128-\191]*", "") or text
end

return utf8
