--- Metrics as TensorBoard's event files. Those are three small protocol buffers in records with a CRC-32C, which is
--- less than the bindings to a library would be.
local bit = require("bit")
local ffi = require("ffi")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local uv = require("luv")

---@class rille.Events
---@field package path string
local Events = {}
Events.__index = Events

--- The numbers of the fields, from TensorBoard's event.proto and summary.proto.
local EVENT = { wall_time = 1, step = 2, file_version = 3, summary = 5, session_log = 7 }
local SUMMARY_VALUE, TAG, SIMPLE_VALUE, SESSION_STATUS, START = 1, 1, 2, 1, 1
local VARINT, FIXED_64, BYTES, FIXED_32 = 0, 1, 2, 5

local CRC_OF_BYTE = {}
for byte = 0, 255 do
  local crc = byte
  for _ = 1, 8 do
    crc = bit.bxor(bit.rshift(crc, 1), bit.band(-bit.band(crc, 1), 0x82f63b78))
  end
  CRC_OF_BYTE[byte] = crc
end

--- The bytes of a number in that C type. Every processor that Rille runs on is little-endian, as the format is.
---@param array string such as "float[1]"
---@param value number
---@return string
local function bytes_of(array, value)
  return ffi.string(ffi.new(array, value), ffi.sizeof(array))
end

---@param bytes string
---@return string
local function masked_crc(bytes)
  local crc = -1
  for i = 1, #bytes do
    crc = bit.bxor(bit.rshift(crc, 8), CRC_OF_BYTE[bit.band(bit.bxor(crc, bytes:byte(i)), 255)])
  end
  return bytes_of("int32_t[1]", bit.tobit(bit.ror(bit.bnot(crc), 15) + 0xa282ead8))
end

---@param value integer
---@return string
local function varint(value)
  return value < 128 and string.char(value) or string.char(128 + value % 128) .. varint(math.floor(value / 128))
end

---@param number integer
---@param wire_type integer
---@param bytes string
---@return string
local function field(number, wire_type, bytes)
  return varint(number * 8 + wire_type) .. (wire_type == BYTES and varint(#bytes) or "") .. bytes
end

---@param step integer
---@param kind string a field of EVENT
---@param content string
---@return string
local function record(step, kind, content)
  local seconds, microseconds = uv.gettimeofday()
  local event = field(EVENT.wall_time, FIXED_64, bytes_of("double[1]", seconds + microseconds / 1e6))
    .. field(EVENT.step, VARINT, varint(step))
    .. field(EVENT[kind], BYTES, content)
  local length = bytes_of("uint64_t[1]", #event)
  return length .. masked_crc(length) .. event .. masked_crc(event)
end

--- Starts a file whose name sorts after the folder's others. TensorBoard drops what those hold from `first_step` on.
---@param folder string
---@param first_step integer
---@return rille.Events
function Events.open(folder, first_step)
  local number = 1
  for _, name in ipairs(fs.list(folder)) do
    number = math.max(number, (tonumber(name:match("^events%.out%.tfevents%.(%d+)%.rille$") or "") or 0) + 1)
  end
  local path = ("%s/events.out.tfevents.%06d.rille"):format(folder, number)
  local start = record(first_step, "session_log", field(SESSION_STATUS, VARINT, varint(START)))
  fs.append(path, record(first_step, "file_version", "brain.Event:2") .. start)
  return setmetatable({ path = path }, Events)
end

--- The section in which TensorBoard shows a metric.
---@param name string
---@return string
local function tag_of(name)
  local section, rest = name:match("^(%l+)_(.+)$")
  return (section == "eval" or section == "time") and section .. "/" .. rest or "train/" .. name
end

--- Adds the numbers of a line of metrics.
---@param line table<string, any>
function Events:add(line)
  local values = {}
  for _, name in ipairs(json.keys(line)) do
    if type(line[name]) == "number" and name ~= "step" then
      local value = field(TAG, BYTES, tag_of(tostring(name)))
        .. field(SIMPLE_VALUE, FIXED_32, bytes_of("float[1]", line[name]))
      values[#values + 1] = field(SUMMARY_VALUE, BYTES, value)
    end
  end
  fs.append(self.path, record(line.step, "summary", table.concat(values)))
end

return Events
