--- `rille.safetensors`: files of named tensors. f16 and f64 become f32 when they are read.
local check = require("rille.base.check")
local deferred = require("rille.tensor.deferred")
local device = require("rille.tensor.device")
local dtypes = require("rille.tensor.dtypes")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local handle = require("rille.tensor.handle")
local json = require("rille.base.json")
local native = require("rille.base.native")
local raw = require("rille.tensor.raw")
local scope = require("rille.tensor.scope")
local shapes = require("rille.tensor.shapes")
local transfer = require("rille.tensor.transfer")
local uv = require("luv")
require("rille.tensor")

local C = native.declare("tensor_file")

local safetensors = {}

local MAP_FROM_BYTES = 2 ^ 16
local MAX_HEADER_BYTES = 100e6

---@type table<string, { dtype: rille.Dtype, size: integer, form: integer }>
local STORED = {
  F16 = { dtype = "f32", size = 2, form = C.RILLE_STORED_F16 },
  F64 = { dtype = "f32", size = 8, form = C.RILLE_STORED_F64 },
}
for _, dtype in ipairs(dtypes.NAMES) do
  STORED[dtype:upper()] = { dtype = dtype, size = dtypes.INFO[dtype].size, form = C.RILLE_STORED_AS_IS }
end

--- A file whose header has been read and checked; tensors are read one at a time.
---@class rille.TensorFile
---@field path string
---@field entries table<string, { dtype: string, shape: integer[], data_offsets: integer[] }>
---@field metadata? any the header's `__metadata__`, unchecked
---@field package start integer where the data begins
---@field package held? any a descriptor, which the collector closes
local TensorFile = {}
TensorFile.__index = TensorFile

---@param entry any
---@param available integer bytes of data in the file
local function check_entry(entry, available)
  check.type(check.type(entry, "table", "its entry").dtype, "string", "dtype")
  local count = shapes.count(shapes.checked(entry.shape, "shape"))
  local first = check.integer(check.type(entry.data_offsets, "table", "data_offsets")[1], "its first offset", 0)
  local last, stored = check.integer(entry.data_offsets[2], "its last offset", first), STORED[entry.dtype]
  if last > available then
    errors.raise("the file ends %.0f bytes too soon; was its download or copy cut short?", last - available)
  elseif stored and count * stored.size ~= last - first then
    errors.raise("%s%s does not take the %.0f bytes given", entry.dtype, shapes.text(entry.shape), last - first)
  end
end

--- Tensors that share bytes would let a small file fill any memory.
---@param file rille.TensorFile
local function check_apart(file)
  local ranges = {}
  for _, name in ipairs(json.keys(file.entries)) do
    local first, last = unpack(file.entries[name].data_offsets, 1, 2)
    if first < last then
      table.insert(ranges, { name = name, first = first, last = last })
    end
  end
  table.sort(ranges, function(a, b)
    return a.first < b.first or a.first == b.first and a.name < b.name
  end)
  for i = 2, #ranges do
    if ranges[i].first < ranges[i - 1].last then
      errors.raise("%s: the tensors %s and %s overlap", file.path, ranges[i - 1].name, ranges[i].name)
    end
  end
end

---@param file rille.TensorFile
---@param descriptor integer
local function read_header(file, descriptor)
  local size, start = assert(uv.fs_fstat(descriptor)).size, uv.fs_read(descriptor, 24, 0) or ""
  local length = 0
  for i = math.min(8, #start), 1, -1 do
    length = length * 256 + start:byte(i)
  end
  if start:match("^version https://git") then
    errors.raise("%s is a Git LFS pointer, not the weights; run git lfs pull", file.path)
  elseif start:sub(9, 9) ~= "{" or length >= 2 ^ 53 then
    errors.raise("%s is not a safetensors file: it does not start with a header's length and its JSON", file.path)
  elseif length > MAX_HEADER_BYTES then
    errors.raise("%s has a header of %.0f bytes; the limit is %d MB", file.path, length, MAX_HEADER_BYTES / 1e6)
  elseif 8 + length > size then
    errors.raise("%s ends inside its header; was its download or copy cut short?", file.path)
  end
  file.start = 8 + length
  file.entries = json.decode(uv.fs_read(descriptor, length, 8) or "", file.path .. " (header)")
  file.metadata = file.entries.__metadata__
  file.entries.__metadata__ = nil
  for _, name in ipairs(json.keys(file.entries)) do
    errors.at(("%s: tensor %s"):format(file.path, name), check_entry, file.entries[name], size - file.start)
  end
  check_apart(file)
end

--- Reads and checks a file's header, and none of its tensors.
---@param path string
---@return rille.TensorFile
function safetensors.open(path)
  local file = setmetatable({ path = check.type(path, "string", "safetensors: the path") }, TensorFile)
  fs.with_descriptor(path, "r", function(descriptor)
    read_header(file, descriptor)
  end)
  return file
end

--- Has later reads go to this very file, whatever becomes of its name.
function TensorFile:hold()
  self.held = self.held or fs.open_until_collected(self.path)
end

--- Reads one tensor; nil if the file has none of that name.
---@param name string
---@param place? rille.Device where the tensor goes; by default, the default device
---@param range? { skipped: integer, count: integer } to read only these of its elements, as a vector
---@return rille.Tensor?
function TensorFile:read(name, place, range)
  local entry = self.entries[name]
  if not entry then
    return nil
  end
  local stored = STORED[entry.dtype]
  if not stored then
    errors.raise("%s: tensor %s has the dtype %s, which Rille does not read", self.path, name, entry.dtype)
  end
  local shape, skipped = range and { range.count } or shapes.copy(entry.shape), range and range.skipped or 0
  local tensor = errors.at(self.path .. ": tensor " .. name, handle.to_fill, shape, stored.dtype)
  local bytes = tensor._count * dtypes.INFO[stored.dtype].size
  local offset = self.start + entry.data_offsets[1] + skipped * stored.size
  local function read_from(descriptor)
    local status = C.rille_file_read(native.host, handle.pointer(tensor), bytes, descriptor, offset, stored.form)
    errors.at("cannot read " .. self.path, native.check, status)
  end
  if self.held then
    read_from(self.held[0])
  else
    fs.with_descriptor(self.path, "r", read_from)
  end
  return transfer.placed(tensor, place or device.default())
end

--- A CPU tensor that must not be written to. A large one is mapped, so only the pages in use take memory. They are a
--- copy's, since the file itself may be overwritten.
---@param name string
---@return rille.Tensor
function TensorFile:map(name)
  local entry = self.entries[name]
  local stored, first, last = STORED[entry.dtype], unpack(entry.data_offsets, 1, 2)
  if not stored or stored.form ~= C.RILLE_STORED_AS_IS or last - first < MAP_FROM_BYTES then
    return assert(self:read(name, "cpu"))
  end
  local storage
  fs.with_private_copy(self.path, self.start + first, last - first, function(descriptor)
    storage = C.rille_file_map(native.host, last - first, descriptor)
    errors.at("cannot map " .. self.path, native.check, storage == nil and -1 or 0)
  end)
  return handle.wrap(storage, 0, shapes.copy(entry.shape), shapes.strides(entry.shape), stored.dtype, "cpu")
end

--- Reads every tensor of a file, by name. f16 and f64 become f32.
---@param path string
---@param options? { device: rille.Device? }
---@return table<string, rille.Tensor>
function safetensors.load(path, options)
  local given = check.options(options, { "device" }, "safetensors.load").device
  local place = device.require(given, "safetensors.load: device")
  local file, tensors = safetensors.open(path), {}
  for name in pairs(file.entries) do
    tensors[name] = file:read(name, place)
  end
  return tensors
end

--- The names with the widest elements first, so that every tensor is aligned, and the header for that order.
---@param tensors table<string, any>
---@return string[]
---@return string
local function plan(tensors)
  local names = {}
  for name, tensor in pairs(tensors) do
    if check.type(name, "string", "safetensors.save: a name") == "__metadata__" then
      errors.raise("safetensors.save: the format reserves the name __metadata__")
    elseif not deferred.is(tensor) then
      handle.checked(tensor, "safetensors.save: " .. name)
    end
    names[#names + 1] = name
  end
  table.sort(names, function(a, b)
    local size_a, size_b = dtypes.INFO[tensors[a]._dtype].size, dtypes.INFO[tensors[b]._dtype].size
    return size_a > size_b or size_a == size_b and a < b
  end)
  -- transformers refuses a file without this metadata.
  local entries, offset = { __metadata__ = { format = "pt" } }, 0
  for _, name in ipairs(names) do
    local tensor = tensors[name]
    local range = { offset, offset + tensor._count * dtypes.INFO[tensor._dtype].size }
    local shape = json.array(shapes.copy(tensor._shape))
    entries[name] = { dtype = tensor._dtype:upper(), shape = shape, data_offsets = range }
    offset = range[2]
  end
  local text, length = json.encode(entries), {}
  text = text .. (" "):rep(-#text % 8)
  for i = 1, 8 do
    length[i] = math.floor(#text / 256 ^ (i - 1)) % 256
  end
  return names, string.char(unpack(length)) .. text
end

--- Writes the tensors, and replaces the file only once they are all on the disk.
---@param path string
---@param tensors table<string, rille.Tensor|rille.DeferredTensor> by name
function safetensors.save(path, tensors)
  check.type(path, "string", "safetensors.save: the path")
  if handle.is_tensor(tensors) then
    errors.raise("safetensors.save: needs a table from names to tensors, such as { x = x }")
  end
  local names, header = plan(check.type(tensors, "table", "safetensors.save: tensors"))
  fs.replace(path, function(partial)
    fs.with_descriptor(partial, "w", function(descriptor)
      local function write(data, bytes)
        errors.at("cannot write " .. path, native.check, C.rille_file_write(native.host, descriptor, data, bytes))
      end
      local function write_tensor(entry)
        local tensor = raw.contiguous(transfer.to(deferred.made(entry), "cpu"))
        write(handle.pointer(tensor), tensor._count * dtypes.INFO[tensor._dtype].size)
      end
      write(header, #header)
      for _, name in ipairs(names) do
        scope(write_tensor, tensors[name])
      end
    end)
  end)
end

return safetensors
