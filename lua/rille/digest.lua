--- Hashes in hexadecimal, by which files are known and checked.
local ffi = require("ffi")
local fs = require("rille.fs")
local native = require("rille.native")
local uv = require("luv")

local C = native.declare("digest")

local digest = {}

--- The hash of `text`, followed by the file at `path` if there is one.
---@param algorithm "sha256"|"sha1"
---@param text string
---@param path? string
---@return string
function digest.of(algorithm, text, path)
  local bytes = ffi.new("unsigned char[?]", C.RILLE_DIGEST_MAX_BYTES)
  local size = native.check(C.rille_digest(native.host, bytes, algorithm, text, #text, path and fs.locate(path)))
  return (ffi.string(bytes, size):gsub(".", function(byte)
    return ("%02x"):format(byte:byte())
  end))
end

--- A file's SHA-256, as `sha256sum` prints it.
---@param path string
---@return string
function digest.file(path)
  return digest.of("sha256", "", path)
end

local PIECES, PIECE_BYTES = 256, 4096

--- A hash of a file's size and of evenly spaced pieces. It tells one set of weights from another at once.
---@param path string
---@return string
function digest.sample(path)
  local size = fs.size(path)
  local pieces = { ("%d "):format(size) }
  fs.with_descriptor(path, "r", function(descriptor)
    for offset = 0, size - 1, math.max(PIECE_BYTES, math.ceil(size / PIECES)) do
      table.insert(pieces, uv.fs_read(descriptor, PIECE_BYTES, offset) or "")
    end
  end)
  return digest.of("sha256", table.concat(pieces))
end

return digest
