--- What the files in a model's folder may be. It is not trusted: a clone or an archive can hold links and pipes.
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local uv = require("luv")

local files = {}

local MIB = 2 ^ 20
local HASH = ("%x"):rep(30)

--- Whether it is a path that stays within a folder.
---@param file any
---@return boolean
function files.is_name(file)
  return type(file) == "string" and not file:find("[%c\\]") and not ("/" .. file .. "/"):find("/%.?%.?/")
end

--- The most bytes of a file that is read whole; nil for any other, such as weights.
---@param file string
---@return integer?
local function limit_of(file)
  if file:match("[^/]*$") == "tokenizer.json" then
    return 256 * MIB
  end
  return (file:match("%.json$") or file:match("%.jinja$")) and 64 * MIB or nil
end

--- Why a file cannot have this size; nil if it can.
---@param file string
---@param size number
---@return string?
function files.too_large(file, size)
  local limit = limit_of(file)
  return limit and size > limit and ("it is larger than the limit of %d MiB"):format(limit / MIB) or nil
end

--- Text files are saved again with a trained model, so a link could have one of the user's secrets published. Caches
--- link to files that are named by their hash, and people to files of the same name, to templates, and to the folder's
--- other JSON files.
---@param folder string
---@param path string
local function check_link(folder, path)
  local target, inside = fs.real_path(path) or path, (fs.real_path(folder) or folder) .. "/"
  local parent, name = target:match("([^/]*)/([^/]*)$")
  local is_alike = name:match("%.jinja$") or name:match("%.json$") and target:sub(1, #inside) == inside
  if name ~= path:match("[^/]*$") and parent ~= "blobs" and not name:find(HASH) and not is_alike then
    errors.raise("%s is a link to %s; if that file belongs to the model, put a copy in the link's place", path, target)
  end
end

--- Raises unless the file is absent or safe to read.
---@param folder string
---@param file string
function files.check(folder, file)
  local path = folder .. "/" .. file
  local status = uv.fs_stat(fs.locate(path))
  if not status or status.type == "directory" then
    return
  end
  local cause = status.type ~= "file" and "it is a pipe, a socket or a device" or files.too_large(file, status.size)
  if cause then
    errors.raise("cannot read %s: %s", path, cause)
  elseif limit_of(file) then
    check_link(folder, path)
  end
end

return files
