--- `rille.hub`: model folders, local ones and those of the Hugging Face hub.
local Cache = require("rille.formats.hub.cache")
local address = require("rille.base.http.address")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local model_files = require("rille.formats.hub.files")
local snapshot = require("rille.formats.hub.snapshot")

local hub = {}

--- "no folder X", with the nearest name where the path first goes wrong.
---@param path string
---@return string
local function no_folder(path)
  local parent, wrong, rest = "", nil, ""
  for position, part, after in path:gmatch("()([^/]+)()") do
    if not wrong and fs.kind(path:sub(1, after - 1)) ~= "directory" then
      parent, wrong, rest = path:sub(1, position - 1), part, path:sub(after)
    end
  end
  local readable, names = pcall(fs.list, parent == "" and "." or parent)
  if not (wrong and readable) then
    return "there is no folder " .. path
  end
  local candidates = {}
  for _, name in ipairs(names) do
    if fs.kind(parent .. name .. rest) == "directory" then
      table.insert(candidates, name)
    end
  end
  local nearest = check.nearest(wrong, candidates)
  local hint = nearest and (" (did you mean %s?)"):format(parent .. nearest .. rest) or ""
  return "there is no folder " .. path .. hint
end

--- "ORG/NAME@REVISION" as its two parts. The revision is nil if there is none, or if a folder has this very name.
---@param name string
---@return string
---@return string? revision
function hub._split(name)
  local model, revision = name:match("^([^@]+)@(.*)$")
  if fs.kind(name) or not model or not Cache.is_model_name(model) then
    return name
  end
  return model, Cache.is_commit(revision) and revision:lower() or revision
end

---@param name string
---@param files string[]
---@return string
local function find(name, files)
  local kind = fs.kind(name)
  local model, revision = hub._split(name)
  if kind == "directory" then
    return name
  elseif kind then
    errors.raise("%s is a file; pass the model's folder, which holds config.json and the weights", name)
  elseif address.parse(name) then
    errors.raise("%s is an address; pass just the model's name, as in ORG/NAME", name)
  elseif not Cache.is_model_name(model) then
    errors.raise("%s", no_folder(name))
  elseif revision and not Cache.is_revision(revision) then
    errors.raise("%s: after the @ must come a branch, a tag or a commit, as in %s@main", name, model)
  end
  local folder, message = snapshot.fetch(model, revision or "main", files)
  if not folder then
    -- "runs/final" could be a hub name, but is more likely a mistyped path if "runs" is here.
    local is_local = fs.kind(model:match("^(.*)/") or "") == "directory"
    errors.raise("%s", is_local and no_folder(name) .. ", and " .. message or message)
  end
  return folder --[[@as string]]
end

--- The local folder of a model, after fetching those of `files` that it has into the hub's cache. The caller checks
--- which of them exist. Other tasks run during a download.
---@param name string a folder, or a name on the Hugging Face hub, which may end in @REVISION
---@param files string[] paths within the model, such as "config.json"
---@return string folder
function hub.folder(name, files)
  if check.type(name, "string", "hub.folder: the name") == "" or name:find("%c") then
    errors.raise("a model is a folder or a hub name such as ORG/NAME, got %s", check.describe(name))
  end
  for _, file in ipairs(check.type(files, "table", "hub.folder: files")) do
    if not model_files.is_name(file) then
      errors.raise("%s: %s is not the name of a file inside the model's folder", name, check.describe(file))
    end
  end
  local folder = find(name, files)
  for _, file in ipairs(files) do
    model_files.check(folder, file)
  end
  return folder
end

return hub
