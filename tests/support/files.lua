-- Scratch files for specs.
local fs = require("rille.fs")
local uv = require("luv")

local files = {}

local root = assert(uv.fs_mkdtemp(uv.os_tmpdir() .. "/rille-spec-XXXXXX"))
local count = 0

-- Finalized when the spec file's modules are dropped, or else when the host closes.
files.cleaner = newproxy(true)
getmetatable(files.cleaner).__gc = function()
  fs.remove(root)
end

-- A new empty folder.
function files.folder()
  count = count + 1
  local path = root .. "/" .. count
  fs.make_folder(path)
  return path
end

-- The path of a new file with this name and text.
function files.write(name, text)
  local path = files.folder() .. "/" .. name
  fs.append(path, text)
  return path
end

return files
