--- Bytes as text, by RFC 4648.
local bit = require("bit")
local buffer = require("string.buffer")

local DIGITS = { ("ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"):byte(1, -1) }

---@param bytes string
---@return string
return function(bytes)
  local text, size = buffer.new(), math.ceil(#bytes / 3) * 4
  local out, padded = text:reserve(size), bytes .. "\0\0"
  for at = 0, size - 1 do
    local first = bit.rshift(at, 2) * 3 + 1
    local group = bit.lshift(padded:byte(first), 16) + bit.lshift(padded:byte(first + 1), 8) + padded:byte(first + 2)
    out[at] = DIGITS[bit.band(bit.rshift(group, 18 - 6 * bit.band(at, 3)), 63) + 1]
  end
  local missing = -#bytes % 3
  return text:commit(size - missing):put(("="):rep(missing)):tostring()
end
