--- What a model's name stands for: a model's own files, an adapter with its base, or a run's checkpoint.
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local hub = require("rille.formats.hub")
local json = require("rille.base.json")

local origin = { ADAPTER_CONFIG = "adapter_config.json", STATE = "optimizer.safetensors" }

--- Beside an adapter whose base is a run's output: that folder's written.json, as it was then.
origin.BASE_RECORD = "base_written.json"
--- Names the model that has what a checkpoint leaves out because it never changes, such as a wrapper's other towers.
origin.UNTRAINED = "untrained.json"

---@class rille.Origin
---@field model string the folder or hub name that has config.json, or is a pipeline
---@field subfolder? string within that
---@field weights? string a checkpoint's file, which takes the place of that model's weights
---@field base string what an adapter for these weights names as its base: an absolute path, or a hub name
---@field adapter? rille.AdapterOrigin

---@class rille.AdapterOrigin
---@field root string its folder or hub name
---@field subfolder? string within that
---@field settings? rille.LoraSettings of a checkpoint that has no adapter_config.json
---@field weights? string a checkpoint's file, which has its matrices

--- As `hub.folder`.
---@alias rille.Fetch fun(name: string, files: string[]): string

--- A folder's absolute path; a hub name as it is.
---@param name string
---@return string
function origin.absolute(name)
  return fs.kind(name) == "directory" and fs.real_path(name) or name
end

---@param path string
---@return table
local function read_object(path)
  local values = json.read(path)
  if type(values) ~= "table" or values == json.null then
    errors.raise("%s must hold a JSON object", path)
  end
  return values
end

--- The file with a checkpoint's weights; nil if the folder is no checkpoint.
---@param folder string
---@return string?
function origin.checkpoint(folder)
  local path = folder .. "/" .. origin.STATE
  return fs.kind(folder .. "/state.json") and fs.kind(path) and path or nil
end

--- A model with a config of its own. An adapter beside it does not count, as in transformers when it loads a base.
---@param name string
---@param fetch rille.Fetch
---@return rille.Origin
local function plain_base(name, fetch)
  local folder = fetch(name, { "config.json" })
  if fs.kind(folder .. "/config.json") then
    local quantization = read_object(folder .. "/config.json").quantization_config
    if quantization and quantization ~= json.null then
      errors.raise("%s is quantized; name the model that it was made from", name)
    end
  elseif not fs.kind(fetch(name, { "model_index.json" }) .. "/model_index.json") then
    errors.raise("%s has no config.json", name)
  end
  return { model = name, base = origin.absolute(name), weights = origin.checkpoint(name) }
end

--- Where a run's relative paths may count from: the folder from which its --out leads to it now, as after a move with
--- its project, and last the folder in which it was started.
---@param record table the run's config.json
---@param run string its absolute path
---@return string[]
function origin.starting_folders(record, run)
  local folders = { type(record._folder) == "string" and record._folder or nil }
  local ending = "/" .. tostring(record.out):gsub("^%./", "")
  if run:sub(-#ending) == ending and not (folders[1] and fs.real_path(folders[1] .. ending) == run) then
    table.insert(folders, 1, run:sub(1, -#ending - 1))
  end
  return folders
end

--- A checkpoint that has only its weights. The rest is that of the model which its run started from.
---@param name string
---@param fetch rille.Fetch
---@return rille.Origin
local function from_run(name, fetch)
  local run = origin.absolute(name .. "/../..")
  local path = run .. "/config.json"
  local record = fs.kind(path) and read_object(path) or {}
  if not record.format_version then
    errors.raise("%s has no config.json, so it loads only from its place in its run's folder", name)
  end
  local model, folder = record.model, table.remove(origin.starting_folders(record, run))
  if type(model) ~= "string" then
    model = run .. "/demo/model"
    if not fs.kind(model) then
      errors.raise("%s names no model; a control task's policy loads with rille.control.load", path)
    end
  elseif folder and model:sub(1, 1) ~= "/" and fs.kind(folder .. "/" .. model) == "directory" then
    model = folder .. "/" .. model
  end
  local advice = '%s needs the model that its run started from; set "model" in %s to its absolute path. The cause'
  local found = errors.at(advice:format(name, path), plain_base, model, fetch)
  if type(record.lora) == "number" then
    local settings = { rank = record.lora, alpha = tonumber(record.lora_alpha) or (2 * record.lora) }
    found.adapter = { root = name, settings = settings, weights = origin.checkpoint(name) }
  else
    found.weights, found.base = origin.checkpoint(name), origin.absolute(name)
  end
  return found
end

---@param name string
---@param fetch rille.Fetch
---@return rille.Origin
local function any_base(name, fetch)
  if not origin.checkpoint(name) or fs.kind(name .. "/config.json") then
    return plain_base(name, fetch)
  end
  local found = not fs.kind(name .. "/" .. origin.ADAPTER_CONFIG) and from_run(name, fetch)
  if not found or found.adapter then
    errors.raise("%s is itself an adapter", name)
  end
  return found --[[@as rille.Origin]]
end

--- What a run's final/, best/ or checkpoint says of its files. It changes when the run replaces the folder.
---@param name string
---@return string?
function origin.record_of(name)
  return fs.kind(name .. "/written.json") and fs.read(name .. "/written.json")
end

--- The base that an adapter names. As in PEFT, a relative path starts at the working folder.
---@param path string of its adapter_config.json
---@param fetch rille.Fetch
---@return rille.Origin
local function base_named_in(path, fetch)
  local config = read_object(path)
  local name = config.base_model_name_or_path
  local advice = ('set "base_model_name_or_path" in %s to the base\'s absolute path or hub name'):format(path)
  if type(name) ~= "string" or name == "" then
    errors.raise("the adapter names no base model; %s", advice)
  elseif type(config.revision) == "string" and not fs.kind(name) then
    name = name .. "@" .. config.revision
    advice = advice .. ', and "revision" to one that it has, or to null'
  end
  local stored = path:gsub("[^/]*$", "") .. origin.BASE_RECORD
  local record = fs.kind(stored) and origin.record_of(name)
  if record and record ~= fs.read(stored) then
    local text = "the adapter's base %s has been replaced since, by its own run; use the merged model, or delete %s "
      .. "to put the adapter on the new base"
    errors.raise(text, name, stored)
  end
  return errors.at(("the adapter's base model does not load; %s. The cause"):format(advice), any_base, name, fetch)
end

--- Unlike transformers, diffusers takes no notice of an adapter beside a model.
---@param folder string with its closing slash
---@return boolean
local function is_for_diffusers(folder)
  if fs.kind(folder .. "config.json") then
    return read_object(folder .. "config.json")._class_name ~= nil
  end
  return fs.kind(folder .. "model_index.json") ~= nil
end

--- Fetches the configs that say what the name stands for, and no weights.
---@param name string a folder, or a name on the Hugging Face hub
---@param subfolder? string
---@param fetch? rille.Fetch
---@return rille.Origin
function origin.of(name, subfolder, fetch)
  fetch = fetch or hub.folder
  local prefix = subfolder and subfolder .. "/" or ""
  local whole_name = subfolder and name .. "/" .. subfolder or name
  local folder = fetch(name, { prefix .. "config.json", prefix .. origin.ADAPTER_CONFIG }) .. "/" .. prefix
  local has_config, has_adapter = fs.kind(folder .. "config.json"), fs.kind(folder .. origin.ADAPTER_CONFIG)
  local checkpoint = origin.checkpoint(whole_name)
  local found = { model = name, subfolder = subfolder, base = origin.absolute(whole_name) }
  if has_adapter and not is_for_diffusers(fetch(name, { prefix .. "model_index.json" }) .. "/" .. prefix) then
    -- transformers takes the model beside an adapter as its base in a local folder, but not on the hub.
    if not (has_config and fs.kind(name)) then
      found = base_named_in(folder .. origin.ADAPTER_CONFIG, fetch)
    end
    found.adapter = { root = name, subfolder = subfolder, weights = checkpoint }
  elseif has_config then
    found.weights = checkpoint
  elseif fs.kind(folder .. "policy.json") then
    errors.raise("%s holds a control task's policy, which loads with rille.control.load", whole_name)
  elseif checkpoint then
    return from_run(whole_name, fetch)
  elseif fs.kind(folder .. "state.json") then
    errors.raise("%s is a checkpoint with no %s, so it holds no weights", whole_name, origin.STATE)
  end
  return found
end

--- Fetches a model's tokenizer. What was saved beside an adapter wins over what its base has.
---@param name string
---@param files string[] those that go with tokenizer.json
---@return string path of tokenizer.json, which may not exist
---@return { name: string, folder: string } owner of the other files
---@return string? template the path of one that takes the place of theirs
function origin.tokenizer(name, files)
  local function fetched(model)
    return { name = model, folder = hub.folder(model, { "tokenizer.json", unpack(files) }) }
  end
  local own = fetched(name)
  local base = fs.kind(own.folder .. "/tokenizer.json") and own or fetched(origin.of(name).model)
  if base.name == name or fs.kind(own.folder .. "/tokenizer_config.json") then
    return base.folder .. "/tokenizer.json", own
  end
  local template = own.folder .. "/chat_template.jinja"
  return base.folder .. "/tokenizer.json", base, fs.kind(template) and template or nil
end

return origin
