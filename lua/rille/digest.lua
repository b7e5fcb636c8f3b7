--- Hashes in hexadecimal, by which files are known and checked.
local ffi = require("ffi")
local fs = require("rille.fs")
local native = require("rille.native")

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

return digest
