--- Hashes in hexadecimal, by which files are known and checked, and base64. OpenSSL computes both.
local ffi = require("ffi")
local fs = require("rille.base.fs")
local native = require("rille.base.native")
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

--- 52 bits of a text's hash, as a seed.
---@param text string
---@return integer
function digest.integer(text)
  return tonumber(digest.of("sha256", text):sub(1, 13), 16)
end

--- A file's SHA-256, as `sha256sum` prints it.
---@param path string
---@return string
function digest.file(path)
  return digest.of("sha256", "", path)
end

--- Bytes as text, by RFC 4648.
---@param bytes string
---@return string
function digest.base64(bytes)
  local text = ffi.new("char[?]", math.ceil(#bytes / 3) * 4 + 1)
  return ffi.string(text, C.rille_base64(text, bytes, #bytes))
end

local PIECES, USUAL_BUDGET = 1024, 2 ^ 20

--- A hash of a file's size and of evenly spaced pieces, which cover it if it has no more than `budget` bytes. It tells
--- one set of weights from another at once.
---@param path string
---@param budget? integer 1 MiB by default
---@return string
function digest.sample(path, budget)
  local size, piece = fs.size(path), (budget or USUAL_BUDGET) / PIECES
  local hash = ("%d "):format(size)
  fs.with_descriptor(path, "r", function(descriptor)
    for offset = 0, size - 1, math.max(piece, math.ceil(size / PIECES)) do
      hash = digest.of("sha256", hash .. (uv.fs_read(descriptor, piece, offset) or ""))
    end
  end)
  return hash
end

return digest
