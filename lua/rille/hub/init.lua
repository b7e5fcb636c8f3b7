--- Model folders.
local check = require("rille.check")
local errors = require("rille.errors")
local fs = require("rille.fs")

local hub = {}

--- The local folder for `name`. Callers check which of `files` it holds.
---@param name string
---@param files string[]
---@return string
function hub.folder(name, files)
  check.type(name, "string", "hub.folder: the name")
  check.type(files, "table", "hub.folder: files")
  if fs.kind(name) ~= "directory" then
    errors.raise("%s is not a folder", name)
  end
  return name
end

return hub
