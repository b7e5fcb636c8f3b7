--- The files that a run reads. A resumed run finds them from any working folder, and knows them by their content.
local digest = require("rille.base.digest")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local terminal = require("rille.base.terminal")

local inputs = {}

--- The names of an option's files, by their SHA-256.
---@alias rille.Hashes table<string, string>

---@param folder string
---@param path string
---@return string
function inputs.within(folder, path)
  return path:find("^/") and path or folder:gsub("/$", "") .. "/" .. path
end

--- Whether the option's value is a path from this folder, and not a name such as "number" or one on the hub.
---@param option rille.Option
---@param value string
---@param folder string
---@return boolean
local function is_path(option, value, folder)
  local kind = fs.kind(inputs.within(folder, value))
  if option.file == true then
    return kind == "file" and value:find("[./]") ~= nil
  end
  return kind == "file" or kind == "directory" and option.file ~= "data"
end

---@param value? string|string[]
---@return string[]
local function listed(value)
  return type(value) == "table" and value or { value }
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
  local list = json.array()
  for i, item in ipairs(value) do
    list[i] = change(item)
  end
  return list
end

--- The local files that an option names, and for a model, all of its files.
---@param option rille.Option
---@param value? string|string[]
---@return string[]
function inputs.files(option, value)
  if option.file == "model" then
    return type(value) == "string" and value ~= "none" and require("rille.models.source").files(value) or {}
  end
  local paths = {}
  for _, path in ipairs(listed(value)) do
    if option.file == "tensors" and fs.kind(path) == "directory" then
      for _, name in ipairs(fs.list(path)) do
        if name:find("^[^.].*%.safetensors$") then
          table.insert(paths, path .. "/" .. name)
        end
      end
    elseif is_path(option, path, ".") then
      table.insert(paths, path)
    end
  end
  return paths
end

---@param option rille.Option
---@param path string
---@return string
local function hash_of(option, path)
  if option.file == "tensors" then
    return digest.sample(path) -- there may be hundreds of gigabytes
  end
  -- The hub's cache names a large file by its SHA-256.
  local name = (fs.real_path(path) or ""):match("/models%-%-[^/]+/blobs/(%x+)$")
  return name and #name == 64 and name or digest.file(path)
end

---@param option rille.Option
---@param paths string[]
---@return rille.Hashes
function inputs.hashes(option, paths)
  local hashes = json.object()
  for _, path in ipairs(paths) do
    hashes[hash_of(option, path)] = path:match("[^/]*$")
  end
  return hashes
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

--- Where a run's relative paths may count from: its project's new place if the run has moved with that, the folder in
--- which it was started, and the working folder.
---@param record table its config.json
---@param out string
---@return string[]
local function homes_of(record, out)
  local homes, here = {}, assert(fs.real_path(out))
  if type(record._folder) == "string" then
    local tail = "/" .. tostring(record.out):gsub("^%./", "")
    if here:sub(-#tail) == tail and fs.real_path(record._folder .. tail) ~= here then
      table.insert(homes, here:sub(1, -#tail - 1))
    end
    table.insert(homes, record._folder)
  end
  table.insert(homes, fs.working_folder())
  return homes
end

--- The first of the folders that has the run's own data, or else the first.
---@param homes string[]
---@param set rille.OptionSet
---@param saved table
---@param hashes table<string, rille.Hashes>
---@return string
local function home_with_data(homes, set, saved, hashes)
  for _, home in ipairs(hashes.data and saved.data and homes or {}) do
    local path = inputs.within(home, saved.data)
    if fs.kind(path) == "file" and not inputs.changed(hashes.data, inputs.hashes(set.by_key.data, { path })) then
      return home
    end
  end
  return homes[1]
end

--- Makes the saved options' paths lead to the run's own files from the working folder.
---@param set rille.OptionSet
---@param saved table the options, which it changes
---@param record table the run's config.json
---@param given table the options that this command has
---@return string home the folder that the run's relative paths count from
function inputs.locate(set, saved, record, given)
  local homes, working = homes_of(record, given.out), fs.working_folder()
  local home = given.accept_changes and homes[1] or home_with_data(homes, set, saved, record._inputs)
  table.insert(homes, 1, home)
  for key, option in pairs(set.by_key) do
    saved[key] = inputs.map(saved[key], function(path)
      for _, folder in ipairs(option.file and homes or {}) do
        if is_path(option, path, folder) then
          return folder == working and path or inputs.within(folder, path)
        end
      end
      return path
    end)
  end
  if home ~= working then
    terminal.say("note: the run's relative paths count from %s", home)
  end
  return home
end

--- An option's value as it reads from the run's home.
---@param option rille.Option
---@param value any
---@param working string the folder from which it reads now
---@param home string
---@return any
function inputs.from_home(option, value, working, home)
  return inputs.map(value, function(path)
    if working == home or not (option[1] == "out" or option.file and is_path(option, path, working)) then
      return path
    end
    path = inputs.within(working, path)
    return path:sub(1, #home + 1) == home .. "/" and path:sub(#home + 2) or path
  end)
end

--- Raises if the run would write over one of these files.
---@param option rille.Option
---@param paths string[]
---@param out string
function inputs.check_outside(option, paths, out)
  for _, name in ipairs({ "final", "best", "checkpoints" }) do
    local folder = fs.real_path(out .. "/" .. name)
    for _, path in ipairs(folder and paths or {}) do
      if (fs.real_path(path) or ""):sub(1, #folder + 1) == folder .. "/" then
        local text =
          "--%s is in %s/%s, which this run writes over; to start from it, drop --resume and give a new --out"
        errors.usage(text, option[1], out, name)
      end
    end
  end
end

return inputs
