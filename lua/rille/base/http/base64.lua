--- Bytes as text, by RFC 4648.
local ffi = require("ffi")
local native = require("rille.base.native")

local C = native.declare("digest")

---@param bytes string
---@return string
return function(bytes)
  local text = ffi.new("char[?]", math.ceil(#bytes / 3) * 4 + 1)
  return ffi.string(text, C.rille_base64(text, bytes, #bytes))
end
