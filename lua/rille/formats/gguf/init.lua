--- Writes GGUF, the format of llama.cpp and Ollama: typed metadata, a table of tensors, and then their bytes.
local errors = require("rille.base.errors")
local ffi = require("ffi")
local fs = require("rille.base.fs")
local handle = require("rille.tensor.handle")
local json = require("rille.base.json")
local native = require("rille.base.native")
local raw = require("rille.tensor.raw")
local shapes = require("rille.tensor.shapes")

native.declare("q8_0")
local C = native.declare("tensor_file")

local gguf = { MAGIC = "GGUF" }

local VERSION, ALIGNMENT, ARRAY = 3, 32, 9

---@alias rille.GgufValueType "u32"|"i32"|"f32"|"bool"|"string"

--- By key: a type and a value, or a list of such values.
---@alias rille.GgufMetadata table<string, { [1]: rille.GgufValueType, [2]: any }>

---@class rille.GgufTensor
---@field name string
---@field shape integer[] with the rows' length last, as in Rille
---@field type "f32"|"bf16"|"q8_0"
---@field each_part fun(visit: fun(part: rille.Tensor)) gives the elements in order, as whole rows

---@param c_type string
---@return fun(value: number|boolean): string
local function packer(c_type)
  local cell = ffi.new(c_type .. "[1]")
  return function(value)
    cell[0] = value
    return ffi.string(cell, ffi.sizeof(c_type))
  end
end

local u32, u64 = packer("uint32_t"), packer("uint64_t")

---@param text string
---@return string
local function counted(text)
  return u64(#text) .. text
end

local VALUE_TYPES = {
  u32 = { id = 4, pack = u32 },
  i32 = { id = 5, pack = packer("int32_t") },
  f32 = { id = 6, pack = packer("float") },
  bool = { id = 7, pack = packer("bool") },
  string = { id = 8, pack = counted },
}

--- A block of `elements` takes `bytes`. `file_type` names a file that has mostly this type.
gguf.TYPES = {
  f32 = { id = 0, elements = 1, bytes = 4 },
  q8_0 = { id = 8, elements = C.RILLE_Q8_0_ELEMENTS, bytes = C.RILLE_Q8_0_BYTES, file_type = 7 },
  bf16 = { id = 30, elements = 1, bytes = 2, file_type = 32 },
}

---@param count integer of elements
---@param type string
---@return integer
local function byte_count(count, type)
  return count / gguf.TYPES[type].elements * gguf.TYPES[type].bytes
end

---@param bytes integer
---@return string
local function padding(bytes)
  return ("\0"):rep(-bytes % ALIGNMENT)
end

---@param value_type rille.GgufValueType
---@param value any
---@return string
local function typed(value_type, value)
  local id, pack = VALUE_TYPES[value_type].id, VALUE_TYPES[value_type].pack
  if type(value) ~= "table" then
    return u32(id) .. pack(value)
  end
  local parts = { u32(ARRAY), u32(id), u64(#value) }
  for _, item in ipairs(value) do
    table.insert(parts, pack(item))
  end
  return table.concat(parts)
end

---@param metadata rille.GgufMetadata
---@param tensors rille.GgufTensor[]
---@return string
local function header(metadata, tensors)
  local keys, offset = json.keys(metadata), 0
  local parts = { gguf.MAGIC, u32(VERSION), u64(#tensors), u64(#keys) }
  for _, key in ipairs(keys) do
    table.insert(parts, counted(key) .. typed(unpack(metadata[key])))
  end
  for _, tensor in ipairs(tensors) do
    table.insert(parts, counted(tensor.name) .. u32(#tensor.shape))
    for dim = #tensor.shape, 1, -1 do
      table.insert(parts, u64(tensor.shape[dim]))
    end
    table.insert(parts, u32(gguf.TYPES[tensor.type].id) .. u64(offset))
    local bytes = byte_count(shapes.count(tensor.shape), tensor.type)
    offset = offset + bytes + #padding(bytes)
  end
  local text = table.concat(parts)
  return text .. padding(#text)
end

--- A contiguous tensor whose bytes are these values in that type.
---@param values rille.Tensor on the CPU
---@param type string
---@return rille.Tensor
function gguf.encode(values, type)
  if type ~= "q8_0" then
    return raw.contiguous(values, type)
  end
  local floats = raw.contiguous(values, "f32")
  local blocks = handle.to_fill({ byte_count(floats._count, type) }, "u8")
  C.rille_q8_0_quantize(handle.pointer(blocks), handle.pointer(floats), floats._count / C.RILLE_Q8_0_ELEMENTS)
  floats:free()
  return blocks
end

--- Replaces the file only once all is on the disk.
---@param path string
---@param metadata rille.GgufMetadata
---@param tensors rille.GgufTensor[]
function gguf.write(path, metadata, tensors)
  local function write_all(descriptor)
    local function write(data, bytes)
      errors.at(
        "cannot write " .. path,
        native.check,
        C.rille_file_write(native.host, descriptor, data, bytes or #data)
      )
    end
    write(header(metadata, tensors))
    for _, tensor in ipairs(tensors) do
      local count = 0
      tensor.each_part(function(part)
        local encoded = gguf.encode(part, tensor.type)
        write(handle.pointer(encoded), byte_count(part._count, tensor.type))
        encoded:free()
        count = count + part._count
      end)
      assert(count == shapes.count(tensor.shape), tensor.name)
      write(padding(byte_count(count, tensor.type)))
    end
  end
  fs.replace(path, function(partial)
    fs.with_descriptor(partial, "w", write_all)
  end)
end

return gguf
