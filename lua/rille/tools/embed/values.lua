--- Lua's values as rille.h's, and back.
local check = require("rille.base.check")
local dtypes = require("rille.tensor.dtypes")
local errors = require("rille.base.errors")
local ffi = require("ffi")
local handle = require("rille.tensor.handle")
local json = require("rille.base.json")
local native = require("rille.base.native")
local raw = require("rille.tensor.raw")
local shapes = require("rille.tensor.shapes")
local transfer = require("rille.tensor.transfer")

local C = native.C

local values = {}

--- What C's pointers point into. The list must stay reachable for as long as C may read them.
---@alias rille.Anchors any[]

--- A tensor of the memory that a rille_buffer describes.
---@param buffer any
---@param what string
---@param release? lightuserdata
---@param owner? lightuserdata
---@return rille.Tensor
function values.lent(buffer, what, release, owner)
  local dtype = check.one_of(buffer.dtype ~= nil and ffi.string(buffer.dtype) or nil, dtypes.NAMES, what .. ": dtype")
  check.one_of(buffer.device ~= nil and ffi.string(buffer.device) or "cpu", { "cpu" }, what .. ": device")
  local shape, strides = {}, buffer.strides ~= nil and {} or nil
  if check.integer(buffer.rank, what .. ": rank", 0, shapes.MAX_RANK) > 0 and buffer.shape == nil then
    errors.raise("%s: shape is NULL", what)
  end
  for d = 1, buffer.rank do
    shape[d] = check.integer(tonumber(buffer.shape[d - 1]), what .. ": a size", 0, 2 ^ 53)
    if strides then
      strides[d] = check.integer(tonumber(buffer.strides[d - 1]), what .. ": a stride", 0, 2 ^ 53)
    end
  end
  if check.integer(shapes.count(shape), what .. ": the number of elements", 0, 2 ^ 53) > 0 and buffer.data == nil then
    errors.raise("%s: data is NULL", what)
  elseif ffi.cast("uintptr_t", buffer.data) % dtypes.INFO[dtype].size ~= 0 then
    errors.raise("%s: data is not aligned for %s", what, dtype)
  end
  local storage = C.rille_storage_lend(buffer.data, ffi.cast("void (*)(void *)", release), owner)
  if storage == nil then
    errors.raise("%s: out of memory", what)
  end
  return handle.wrap(storage, 0, shape, strides or shapes.strides(shape), dtype, "cpu")
end

--- C may hold a NaN that LuaJIT would take for one of its other types.
---@param pointer any to a double
---@return number
function values.number_at(pointer)
  local words = ffi.cast("int32_t *", pointer)
  local high = bit.band(words[1], 0x7fffffff)
  local is_nan = high > 0x7ff00000 or high == 0x7ff00000 and words[0] ~= 0
  return is_nan and 0 / 0 or ffi.cast("double *", pointer)[0]
end

--- A copy of a rille_value.
---@param value any a pointer
---@param what string
---@return any
function values.read(value, what)
  local kind = value.kind
  if kind == C.RILLE_NUMBER or kind == C.RILLE_BOOLEAN then
    local number = values.number_at(ffi.cast("char *", value) + ffi.offsetof("rille_value", "number"))
    return kind == C.RILLE_NUMBER and number or number ~= 0
  elseif kind == C.RILLE_STRING or kind == C.RILLE_JSON then
    if value.text == nil then
      errors.raise("%s: text is NULL", what)
    end
    local ends_at_nul = value.length + 1 == 0
    local text = ends_at_nul and ffi.string(value.text) or ffi.string(value.text, value.length)
    return kind == C.RILLE_STRING and text or json.decode(text, what)
  elseif kind == C.RILLE_TENSOR then
    local lent = values.lent(value.tensor, what)
    local copy = lent:clone()
    lent:free()
    return copy
  elseif kind ~= C.RILLE_NIL then
    errors.raise("%s: %d is no rille_kind", what, tonumber(kind))
  end
end

--- Describes a tensor in a rille_buffer. Only one that is on a GPU or not contiguous is copied.
---@param buffer any
---@param tensor rille.Tensor
---@param anchors rille.Anchors
function values.describe(buffer, tensor, anchors)
  local plain = transfer.to(raw.contiguous(handle.checked(tensor, "the tensor")), "cpu")
  local shape = ffi.new("int64_t[?]", #plain._shape, plain._shape)
  table.insert(anchors, { plain, shape })
  buffer.device = plain._device
  buffer.data, buffer.dtype = handle.pointer(plain), plain._dtype
  buffer.shape, buffer.rank = shape, #plain._shape
end

--- Fills a rille_value.
---@param into any
---@param value any
---@param anchors rille.Anchors
---@param what string
function values.write(into, value, anchors, what)
  ffi.fill(into, ffi.sizeof("rille_value") --[[@as integer]])
  if type(value) == "number" then
    into.kind, into.number = C.RILLE_NUMBER, value
  elseif type(value) == "boolean" then
    into.kind, into.number = C.RILLE_BOOLEAN, value and 1 or 0
  elseif handle.is_tensor(value) then
    into.kind = C.RILLE_TENSOR
    values.describe(into.tensor, value, anchors)
  elseif value ~= nil and value ~= json.null then
    local text = type(value) == "string" and value or errors.at(what, json.encode, value)
    table.insert(anchors, text)
    into.kind = type(value) == "string" and C.RILLE_STRING or C.RILLE_JSON
    into.text, into.length = text, #text
  end
end

--- A C array of the strings.
---@param list string[]
---@param anchors rille.Anchors
---@return any
function values.strings(list, anchors)
  local array = ffi.new("const char *[?]", #list, list)
  table.insert(anchors, { list, array })
  return array
end

return values
