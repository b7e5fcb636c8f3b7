-- Scratch files for specs.
local fs = require("rille.base.fs")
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

-- A new folder with these texts, by their paths within it.
function files.tree(texts)
  local folder = files.folder()
  for name, text in pairs(texts) do
    fs.make_folder((folder .. "/" .. name):match("(.*)/"))
    fs.append(folder .. "/" .. name, text)
  end
  return folder
end

-- Every file under a folder, with its bytes.
function files.contents(folder)
  local found = {}
  for _, name in ipairs(fs.list(folder)) do
    local path = folder .. "/" .. name
    found[name] = fs.kind(path) == "directory" and files.contents(path) or fs.read(path)
  end
  return found
end

-- A copy of a file or a folder, by default under its own name in a new folder.
function files.copy(path, to)
  to = to or files.folder() .. "/" .. path:match("[^/]*$")
  assert(require("rille.base.async").exec({ "cp", "-r", path, to }).status == 0)
  return to
end

return files
