--- The files that a run reads. A resumed run finds them from any working folder, and knows them by their content.
local digest = require("rille.base.digest")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local origin = require("rille.formats.hub.origin")
local source = require("rille.formats.data.source")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")
local user_code = require("rille.train.user_code")

local inputs = {}

--- The names of an option's files, by their SHA-256.
---@alias rille.Hashes table<string, string>

--- What an option's `file` says that it names.
---@alias rille.FileKind boolean|"data"|"tensors"|"model"

---@param folder string
---@param path string
---@return string
function inputs.within(folder, path)
  return path:find("^/") and path or folder:gsub("/$", "") .. "/" .. path
end

--- The file of "FILE.py:NAME", or the folder of "model:FOLDER"; any other value as it is.
---@param value string
---@return string
function inputs.without_name(value)
  return user_code.model_name(value) or user_code.python_file(value) or value
end

--- An option's value, with `change` applied to the path that it starts with or that follows "model:".
---@param value string
---@param change fun(path: string): string
---@return string
local function with_path(value, change)
  local model = user_code.model_name(value)
  return model and "model:" .. change(model) or change(value)
end

--- Whether the option's value is a path from this folder, and not a name such as "number" or one on the hub.
---@param kind rille.FileKind
---@param value string
---@param folder string
---@return boolean
local function is_path(kind, value, folder)
  local found = fs.kind(inputs.within(folder, inputs.without_name(value)))
  if kind == true and user_code.model_name(value) then
    return found == "directory"
  elseif kind == "data" and not found then
    return source.exists(inputs.within(folder, value))
  elseif kind == true then
    return found == "file" and value:find("[./]") ~= nil
  end
  return found == "file" or found == "directory"
end

--- A copy of an option's value, with `change` applied to it or to each of its items.
---@param value any
---@param change fun(text: string): string
---@return any
function inputs.map(value, change)
  if type(value) == "string" then
    return change(value)
  elseif type(value) ~= "table" or type(value[1]) ~= "string" then
    return value
  end
  return json.array(tables.map(value, change))
end

--- The local files that an option names, and for a model or a data set, all of its files.
---@param kind rille.FileKind
---@param value any a path, a list of them, or nil
---@param key? string the option's
---@return string[]
function inputs.files(kind, value, key)
  if kind == "model" then
    return type(value) == "string" and value ~= "none" and require("rille.models.source").files(value) or {}
  end
  local paths = {}
  for _, path in ipairs(type(value) == "table" and value or { value }) do
    if kind == "data" then
      for _, file in ipairs(source.find(path, key == "eval_data").paths) do
        if fs.kind(file) == "file" then
          table.insert(paths, file)
        end
      end
    elseif kind == "tensors" and fs.kind(path) == "directory" then
      for _, name in ipairs(fs.list(path)) do
        if name:find("^[^.].*%.safetensors$") then
          table.insert(paths, path .. "/" .. name)
        end
      end
    elseif user_code.model_name(path) and is_path(kind, path, ".") then
      tables.extend(paths, inputs.files("model", inputs.without_name(path)))
    elseif is_path(kind, path, ".") then
      table.insert(paths, inputs.without_name(path))
    end
  end
  return paths
end

---@param kind rille.FileKind
---@param path string
---@return string
local function hash_of(kind, path)
  if kind == "tensors" then
    return digest.sample(path) -- there may be hundreds of gigabytes
  end
  -- The hub's cache names a large file by its SHA-256.
  local name = (fs.real_path(path) or ""):match("/%l+s%-%-[^/]+/blobs/(%x+)$")
  return name and #name == 64 and name or digest.file(path)
end

---@param kind rille.FileKind
---@param paths string[]
---@return rille.Hashes
function inputs.hashes(kind, paths)
  local hashes, order = {}, {}
  for i, path in ipairs(paths) do
    order[i] = hash_of(kind, path)
    if kind == "data" and hashes[order[i]] then -- a second copy of a file adds rows too
      order[i] = order[i] .. "-" .. i
    end
    hashes[order[i]] = path:match("[^/]*$")
  end
  return json.object(hashes, kind == "data" and order or nil)
end

--- Whether a data set's files come in the same order.
---@param before rille.Hashes
---@param now rille.Hashes
---@return boolean
function inputs.same_order(before, now)
  return table.concat(json.keys(before)) == table.concat(json.keys(now))
end

--- The names of the files whose content is no longer among the option's.
---@param before? rille.Hashes
---@param now rille.Hashes
---@return string?
function inputs.changed(before, now)
  local names = {}
  for hash, name in pairs(before or {}) do
    if not now[hash] then
      table.insert(names, tostring(name))
    end
  end
  table.sort(names)
  return names[1] and table.concat(names, ", ")
end

--- The first of the folders that has the run's own data, or else the first. Data is read only if it has a rival.
---@param homes string[]
---@param data string
---@param hashes rille.Hashes
---@return string
local function home_with_data(homes, data, hashes)
  local function has_data(home)
    local path = inputs.within(home, data)
    local paths = errors.attempt(inputs.files, "data", path) or {}
    return paths[1] ~= nil and not inputs.changed(hashes, inputs.hashes("data", paths))
  end
  for _, home in ipairs(homes) do
    if inputs.within(home, data) ~= inputs.within(homes[1], data) and has_data(home) then
      return has_data(homes[1]) and homes[1] or home
    end
  end
  return homes[1]
end

--- Makes the saved options' paths lead to the run's own files from the working folder.
---@param kinds table<string, rille.FileKind> by key
---@param saved table the options, which it changes
---@param record table the run's config.json
---@param given table the options that this command has
---@return string home the folder that the run's relative paths count from
function inputs.locate(kinds, saved, record, given)
  local working = fs.working_folder()
  local homes = record._folder and origin.starting_folders(record, assert(fs.real_path(given.out))) or {}
  table.insert(homes, working)
  if saved.data and record._inputs.data and not given.accept_changes then
    table.insert(homes, 1, home_with_data(homes, saved.data, record._inputs.data))
  end
  for key, kind in pairs(kinds) do
    saved[key] = inputs.map(saved[key], function(path)
      for _, folder in ipairs(homes) do
        if is_path(kind, path, folder) then
          return folder == working and path
            or with_path(path, function(own)
              return inputs.within(folder, own)
            end)
        end
      end
      return path
    end)
  end
  if homes[1] ~= working then
    terminal.say("note: the run's relative paths count from %s", homes[1])
  end
  return homes[1]
end

--- An option's value as it reads from the run's home, and not from the working folder.
---@param info rille.RunInfo
---@param key string
---@param value any
---@return any
function inputs.from_home(info, key, value)
  local kind, home = info.files[key], info.home
  return inputs.map(value, function(path)
    if info.working == home or not (key == "out" or kind and is_path(kind, path, info.working)) then
      return path
    end
    return with_path(path, function(own)
      own = inputs.within(info.working, own)
      return own:sub(1, #home + 1) == home .. "/" and own:sub(#home + 2) or own
    end)
  end)
end

--- Raises if the run would write over one of these files.
---@param flag string that names them
---@param paths string[]
---@param out string
function inputs.check_outside(flag, paths, out)
  for _, name in ipairs({ "final", "best", "checkpoints" }) do
    local folder = fs.real_path(out .. "/" .. name)
    for _, path in ipairs(paths) do
      if folder and (fs.real_path(path) or ""):sub(1, #folder + 1) == folder .. "/" then
        local text = "%s is in %s/%s, which this run writes over; to start from it, drop --resume and give a new --out"
        errors.usage(text, flag, out, name)
      end
    end
  end
end

return inputs
