--- The folders that a run replaces or prunes: final/, best/ and checkpoints. Each lists what the run wrote in it, so
--- that whatever a user has added or edited there is never destroyed.
local digest = require("rille.base.digest")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local uv = require("luv")

local outputs = {}

local RECORD = "written.json"

--- What such a folder says of itself.
---@class rille.OutputRecord
---@field step? integer
---@field files? table<string, string> a fingerprint of each, by its path in the folder
---@field [string] any

---@param path string
---@return string?
local function own_kind(path)
  local status = uv.fs_lstat(path)
  return status and status.type
end

--- The paths of all files and links under a folder, from there.
---@param folder string
---@param prefix? string
---@param found? string[]
---@return string[]
local function files_in(folder, prefix, found)
  prefix, found = prefix or "", found or {}
  for _, name in ipairs(fs.list(folder .. "/" .. prefix)) do
    if own_kind(folder .. "/" .. prefix .. name) == "directory" then
      files_in(folder, prefix .. name .. "/", found)
    elseif prefix .. name ~= RECORD then
      table.insert(found, prefix .. name)
    end
  end
  return found
end

--- Weights go by a sample, since hashing them whole would take as long as saving them.
---@param path string
---@return string?
local function fingerprint(path)
  if fs.kind(path) ~= "file" then
    return nil
  end
  return path:find("%.safetensors$") and digest.sample(path) or digest.file(path)
end

--- Empty if the folder is missing, or has no record.
---@param path string
---@return rille.OutputRecord
function outputs.record(path)
  local record = fs.kind(path .. "/" .. RECORD) and json.read(path .. "/" .. RECORD)
  return type(record) == "table" and record or {}
end

--- Lists the folder's files as the run's own, in its record.
---@param path string
---@param record rille.OutputRecord
function outputs.seal(path, record)
  record.files = json.object()
  for _, name in ipairs(files_in(path)) do
    record.files[name] = fingerprint(path .. "/" .. name)
  end
  json._write(path .. "/" .. RECORD, record)
end

--- Whether the run wrote the weights that are in the folder now.
---@param path string
---@return boolean
function outputs.is_own(path)
  local files = outputs.record(path).files
  for name, expected in pairs(files or {}) do
    local found = name:find("%.safetensors$") and fingerprint(path .. "/" .. name)
    if found and found ~= expected then
      return false
    end
  end
  return files ~= nil
end

--- Renames to `path`, or if that is taken, to `path.old`, and so on.
---@param from string
---@param path string
---@return string path
function outputs.move(from, path)
  while own_kind(path) do
    path = path .. ".old"
  end
  fs.make_folder(path:match("^(.*)/"))
  fs.rename(from, path)
  return path
end

--- Removes a folder, after moving all that the run did not write in it to `heir`. Of a folder with no record, a file is
--- the run's if `successor` has its like.
---@param path string
---@param successor string the folder that takes its place
---@param heir string
function outputs.remove(path, successor, heir)
  local files = outputs.record(path).files
  for _, name in ipairs(files_in(path)) do
    local found, expected = fingerprint(path .. "/" .. name), files and files[name]
    if not files then
      local is_rewritten = name:find("%.safetensors$") or name == "state.json"
      expected = fingerprint(successor .. "/" .. name)
      expected = expected and is_rewritten and found or expected
    end
    if not found or found ~= expected then
      outputs.move(path .. "/" .. name, heir .. "/" .. name)
    end
  end
  fs.discard(path)
end

---@param path string
---@param role string
---@return string
local function beside(path, role)
  return (path:gsub("[^/]+$", ".%0." .. role))
end

--- Completes a `replace` that was cut short.
---@param path string
function outputs.settle(path)
  local previous = beside(path, "previous")
  if own_kind(previous) and not own_kind(path) then
    fs.rename(previous, path)
  elseif own_kind(previous) == "directory" then
    outputs.remove(previous, path, path)
  elseif own_kind(previous) then
    outputs.move(previous, path) -- a link, to a folder that is the user's
  end
  fs.remove(beside(path, "partial"))
end

--- Has `fill` write the folder anew. Whenever the process dies, the old one or the new one is whole.
---@param path string
---@param record rille.OutputRecord
---@param fill fun(folder: string)
function outputs.replace(path, record, fill)
  local partial = beside(path, "partial")
  local function settle()
    outputs.settle(path)
  end
  settle()
  errors.finally(settle, function()
    fs.make_folder(partial)
    fill(partial)
    outputs.seal(partial, record)
    if own_kind(path) then
      fs.rename(path, beside(path, "previous"))
    end
    fs.rename(partial, path)
    fs.sync(path .. "/..")
  end)
end

return outputs
