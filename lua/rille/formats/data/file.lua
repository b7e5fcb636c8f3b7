--- A data file whose text is held in C.
local async = require("rille.base.async")
local errors = require("rille.base.errors")
local ffi = require("ffi")
local foreign = require("rille.formats.data.foreign")
local formats = require("rille.formats.data.formats")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local native = require("rille.base.native")
local utf8 = require("rille.base.utf8")

local C = native.declare("data")

local CHUNK_SIZE = 2 ^ 20

---@class rille.data.File
---@field path string
---@field extension string in lower case, without the dot or a .gz
---@field is_parquet? boolean then it has no text until that is converted
---@field handle ffi.cdata*
---@field size integer
---@field notes string[] what was assumed in reading it
local File = {}
File.__index = File

--- Raises C's message, which may quote a part of a character.
---@param status integer
---@return integer status
function File.check(status)
  if status < 0 then
    errors.raise("%s", utf8.repair(ffi.string(C.rille_host_error(native.host))))
  end
  return status
end

--- A part of the text, cut at its end.
---@param start integer from 0
---@param size integer
---@return string
function File:text(start, size)
  local left = self.size - start
  return ffi.string(C.rille_data_text(self.handle) + start, size < left and size or left)
end

---@param offset integer
---@return integer
function File:line_at(offset)
  return select(2, self:text(0, offset):gsub("\n", "")) + 1
end

--- The file and the line of an offset, for messages.
---@param offset integer
---@return string
function File:place(offset)
  return ("%s:%d"):format(self.path, self:line_at(offset))
end

---@return integer
function File:count()
  return tonumber(C.rille_data_count(self.handle)) --[[@as integer]]
end

---@param i integer from 1
---@return { start: integer, size: integer, line: integer, has_new_column: boolean }
function File:row(i)
  return C.rille_data_row_at(self.handle, i - 1)
end

--- A row of JSON.
---@param i integer from 1
---@return table
function File:json_row(i)
  return json.decode(self:text(self:row(i).start, self:row(i).size))
end

--- Takes note of the text's size, after C has changed it.
function File:measure()
  self.size = tonumber(C.rille_data_size(self.handle)) --[[@as integer]]
  collectgarbage("step", self.size / 1024) -- the collector cannot see these bytes, and must free earlier files
end

---@param self rille.data.File
---@param head string its first bytes
local function refuse_foreign(self, head)
  local format, advice = foreign.recognise(head, self.path)
  if format then
    errors.raise("%s is %s", self.path, advice)
  end
end

---@param self rille.data.File
---@param stream file*
local function fill(self, stream)
  local chunk, message = stream:read(CHUNK_SIZE)
  local format = foreign.recognise(chunk or "", self.path)
  self.is_parquet = format == "parquet" or not format and self.extension == "parquet"
  if self.is_parquet then
    return
  elseif format ~= "gzip" then
    refuse_foreign(self, chunk or "")
  end
  while chunk do
    File.check(C.rille_data_append(native.host, self.handle, chunk, #chunk))
    async.breathe()
    chunk, message = stream:read(CHUNK_SIZE)
  end
  if message then
    errors.raise("cannot read %s: %s", self.path, message)
  elseif format == "gzip" then
    File.check(C.rille_data_gunzip(native.host, self.handle))
    self:measure()
    refuse_foreign(self, self:text(0, CHUNK_SIZE))
  end
end

---@param path string
---@param encoding? string as iconv names it; UTF-8 by default
---@return rille.data.File
function File.read(path, encoding)
  local result = ffi.new("rille_data *[1]")
  File.check(C.rille_data_create(native.host, result, path))
  local handle = ffi.gc(result[0], C.rille_data_free)
  local extension = formats.ending(path)
  local self = setmetatable({ path = path, extension = extension, handle = handle, size = 0, notes = {} }, File)

  local stream, message = io.open(fs.locate(path), "rb")
  if not stream then
    errors.raise("cannot read %s", message)
  end
  ---@cast stream file*
  errors.finally(function()
    stream:close()
  end, fill, self, stream)
  if not self.is_parquet then
    File.check(C.rille_data_normalize(native.host, handle, encoding))
    self:measure()
  end
  return self
end

return File
