--- The element types.
local ffi = require("ffi")

local dtypes = {}

--- The type of a tensor's elements.
---@alias rille.Dtype "f32"|"bf16"|"i32"|"i64"|"u8"|"bool"

--- In the order of C's rille_dtype.
dtypes.NAMES = { "f32", "bf16", "i32", "i64", "u8", "bool" }

---@class rille.DtypeInfo
---@field code integer
---@field size integer
---@field pointer ffi.ctype*
---@field rank integer of two dtypes, a result takes the higher
---@field low? number for integers: the range that Lua numbers may give
---@field high? number

---@type table<rille.Dtype, rille.DtypeInfo>
dtypes.INFO = {
  f32 = { code = 0, size = 4, pointer = ffi.typeof("float *"), rank = 6 },
  bf16 = { code = 1, size = 2, pointer = ffi.typeof("uint16_t *"), rank = 5 },
  i32 = { code = 2, size = 4, pointer = ffi.typeof("int32_t *"), rank = 3, low = -2 ^ 31, high = 2 ^ 31 - 1 },
  i64 = { code = 3, size = 8, pointer = ffi.typeof("int64_t *"), rank = 4, low = -2 ^ 53, high = 2 ^ 53 },
  u8 = { code = 4, size = 1, pointer = ffi.typeof("uint8_t *"), rank = 2, low = 0, high = 255 },
  bool = { code = 5, size = 1, pointer = ffi.typeof("uint8_t *"), rank = 1, low = 0, high = 1 },
}

---@param dtype rille.Dtype
---@return boolean
function dtypes.is_floating(dtype)
  return dtype == "f32" or dtype == "bf16"
end

local WORDS = dtypes.INFO.i32.pointer

--- An f32 element as a Lua number. LuaJIT keeps its other types inside NaNs, so it must not load one that C made.
---@param elements any
---@param index integer from 0
---@return number
function dtypes.read_f32(elements, index)
  return bit.band(ffi.cast(WORDS, elements)[index], 0x7fffffff) > 0x7f800000 and 0 / 0 or elements[index]
end

--- An element of any dtype but bf16.
---@param dtype rille.Dtype
---@param elements any
---@param index integer from 0
---@return number
function dtypes.read(dtype, elements, index)
  return dtype == "f32" and dtypes.read_f32(elements, index) or tonumber(elements[index]) --[[@as number]]
end

--- The dtype of a result that mixes the two.
---@param a rille.Dtype
---@param b rille.Dtype
---@return rille.Dtype
function dtypes.promote(a, b)
  return dtypes.INFO[a].rank >= dtypes.INFO[b].rank and a or b
end

return dtypes
