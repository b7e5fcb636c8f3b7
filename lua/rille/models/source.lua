--- Where a model's files are: a folder or a hub name, and in a diffusers pipeline, a folder within that. An adapter or
--- a checkpoint may have some of them, and its base the rest.
local Config = require("rille.models.config")
local errors = require("rille.base.errors")
local foreign_weights = require("rille.models.foreign_weights")
local fs = require("rille.base.fs")
local hub = require("rille.formats.hub")
local json = require("rille.base.json")
local origin = require("rille.formats.hub.origin")
local tables = require("rille.base.tables")
local tokenizer_config = require("rille.formats.tokenizer.config")
local tokenizers = require("rille.formats.tokenizer")

---@class rille.ModelSource
---@field name string for messages
---@field folder? string with config.json; nil for a model that was made, not loaded
---@field base string what an adapter for this model names as its base
---@field base_record? string its written.json, if a run wrote it
---@field checkpoint? string a run's optimizer.safetensors, which takes the place of the files of weights
---@field adapter? rille.ModelSource that comes with the model
---@field lora? rille.LoraSettings of an adapter that has no adapter_config.json
---@field package root? string a folder or a hub name
---@field package prefix string of its files within that
local Source = {}
Source.__index = Source

--- A model that has no files.
Source.NONE = setmetatable({ name = "a new model", base = "a new model", prefix = "" }, Source)

--- The model's folder, after fetching those of these files that it has.
---@param files string[]
---@return string
function Source:fetch(files)
  local paths = tables.map(files, function(file)
    return self.prefix .. file
  end)
  return (hub.folder(assert(self.root), paths) .. "/" .. self.prefix):sub(1, -2)
end

--- The path of a file, if the model has it.
---@param file string
---@return string?
function Source:find(file)
  local path = self.root and self:fetch({ file }) .. "/" .. file
  return path and fs.kind(path) and path or nil
end

---@param file string
---@return rille.ModelConfig?
function Source:config(file)
  local path = self:find(file)
  return path and Config.new(json.read(path), path)
end

--- The model's generation_config.json. An adapter has its own if it was trained to end its turns with another token
--- than its base, and then `config` is made to name that token too, as the merged model's does.
---@param config rille.ModelConfig
---@return rille.ModelConfig?
function Source:generation_config(config)
  local base = self:config("generation_config.json")
  local own = self.adapter and self.adapter:config("generation_config.json")
  local id = own and own:ids("eos_token_id")[1]
  if id and not tables.contains((base or config):ids("eos_token_id"), id) then
    config.values.eos_token_id = id
  end
  return own or base
end

--- Copies the tokenizer that came with the model, if one did. What was saved beside an adapter wins.
---@param target string a folder
function Source:copy_tokenizer(target)
  local own = self.adapter and self.adapter.folder
  local function has(folder, file)
    return folder and fs.kind(folder .. "/" .. file)
  end
  local from = has(own, "tokenizer.json") and own or self.folder
  if not has(from, "tokenizer.json") then
    return
  elseif from ~= own and (has(own, "tokenizer_config.json") or has(own, "chat_template.jinja")) then
    tokenizers.load(own --[[@as string]]):save(target)
  else
    tokenizer_config.copy(from --[[@as string]], target)
  end
end

---@param root string
---@param subfolder? string
---@return rille.ModelSource
local function new(root, subfolder)
  local self = setmetatable({ root = root, prefix = subfolder and subfolder .. "/" or "" }, Source)
  self.name = subfolder and root .. "/" .. subfolder or root
  if fs.kind(root) == "directory" and not root:find("^/") then
    self.root = fs.real_path(root) -- saving reads it again, and the working folder may change until then
  end
  self.folder = self:fetch({ "config.json" })
  return self
end

--- The files of an adapter, or of a checkpoint of one, whatever base it names.
---@param name string
---@return rille.ModelSource
function Source.of_adapter(name)
  local self = new(name)
  self.checkpoint = origin.checkpoint(name)
  return self
end

---@param name string
---@param subfolder? string
---@return rille.Origin
local function origin_of(name, subfolder)
  foreign_weights.refuse_file(name)
  return origin.of(name, subfolder)
end

---@param root string
---@return boolean
local function is_pipeline(root)
  local whole = new(root)
  return not whole:find("config.json") and whole:find("model_index.json") ~= nil
end

--- Whether it is a diffusers pipeline, which has its models in folders, or has one as its base.
---@param name string
---@return boolean
function Source.is_pipeline(name)
  return is_pipeline(origin_of(name).model)
end

---@param name string
---@param subfolder? string
---@param part string
---@return rille.ModelSource
local function locate(name, subfolder, part)
  local found = origin_of(name, subfolder)
  local is_part = not found.subfolder and is_pipeline(found.model)
  local self = new(found.model, is_part and part or found.subfolder)
  if is_part and part ~= "transformer" then -- which is the only part that runs train
    self.base = origin.absolute(self.name)
    return self
  end
  self.base, self.checkpoint = found.base, found.weights
  self.base_record = origin.record_of(found.base)
  if found.adapter then
    self.adapter = new(found.adapter.root, found.adapter.subfolder)
    self.adapter.checkpoint, self.adapter.lora = found.adapter.weights, found.adapter.settings
  end
  if self.adapter or self.checkpoint then
    self.name = subfolder and name .. "/" .. subfolder or name
  end
  return self
end

---@param name string
---@param subfolder? string
---@param part string the folder to take from a pipeline, if none is named
---@return rille.ModelSource
---@return rille.ModelConfig
function Source.open(name, subfolder, part)
  local self = locate(name, subfolder, part)
  local config = self:config("config.json")
  -- Not the hub's cache, which may hold only some files.
  if not self.checkpoint and fs.kind(self.root) and fs.kind(self.folder) == "directory" then
    foreign_weights.refuse_folder(self.folder)
  end
  if not config and fs.kind(self.folder .. "/pytorch_lora_weights.safetensors") then
    local text = "%s holds a LoRA adapter for diffusers, which names no base; load that, and call its load_adapter"
    errors.raise(text, self.name)
  elseif not config and fs.kind(self.folder .. "/adapter/" .. origin.ADAPTER_CONFIG) then
    errors.raise("%s has no config.json, but only an adapter; give %s/adapter", self.name, self.name)
  elseif not config then
    errors.raise("%s has no config.json", self.name)
  elseif config:get("format_version") and not config:get("model_type") then
    errors.raise("%s is a run folder; its model is in %s/final, or in one of its checkpoints", self.name, self.name)
  end
  ---@cast config -nil
  return self, config
end

local SMALL_FILES = {
  "added_tokens.json",
  "chat_template.json",
  "config.json",
  "generation_config.json",
  "model_index.json",
  "preprocessor_config.json",
  "scheduler/scheduler_config.json",
  "tokenizer.json",
  unpack(tokenizer_config.FILES),
}
local ADAPTER_FILES = { origin.ADAPTER_CONFIG, "adapter_model.safetensors", "pytorch_lora_weights.safetensors" }

--- The names that a model's weights may have in this folder.
---@param folder string
---@return string[]
local function weight_names(folder)
  local config = fs.kind(folder .. "/config.json") and json.read(folder .. "/config.json") or {}
  local names = { config.transformers_weights }
  if type(names[1]) ~= "string" then
    local whole = config._class_name and "diffusion_pytorch_model.safetensors" or "model.safetensors"
    names[1] = fs.kind(folder .. "/" .. whole) and whole or whole .. ".index.json"
  end
  if names[1]:match("%.json$") and fs.kind(folder .. "/" .. names[1]) then
    for _, shard in pairs(json.read(folder .. "/" .. names[1]).weight_map) do
      table.insert(names, shard)
    end
  end
  return names
end

--- The sorted absolute paths of the files that decide a model which has been loaded. It fetches nothing.
---@param name string whatever `rille.models.load` takes
---@return string[]
function Source.files(name)
  local function cached(root)
    return origin.absolute(hub.folder(root, {}))
  end
  local found = origin.of(name, nil, cached)
  local paths = {}
  local function add(folder, names)
    for _, file in ipairs(names) do
      if fs.kind(folder .. "/" .. file) == "file" then
        paths[folder .. "/" .. file] = true
      end
    end
  end
  local function add_model(folder, checkpoint)
    add(folder, SMALL_FILES)
    if checkpoint then
      add(origin.absolute(checkpoint:match("^(.*)/")), { origin.STATE })
      if fs.kind(folder .. "/" .. origin.UNTRAINED) then
        local base = cached(json.read(folder .. "/" .. origin.UNTRAINED).model)
        add(base, weight_names(base))
      end
    else
      add(folder, weight_names(folder))
    end
  end
  local folder = cached(found.model)
  if fs.kind(folder .. "/config.json") then
    add_model(folder, found.weights)
  else
    add(folder, SMALL_FILES)
    add_model(folder .. "/transformer", found.weights)
    add_model(folder .. "/vae")
  end
  if found.adapter then
    add(cached(found.adapter.root), SMALL_FILES)
    add(cached(found.adapter.root), found.adapter.weights and { origin.ADAPTER_CONFIG, origin.STATE } or ADAPTER_FILES)
  end
  return json.keys(paths)
end

return Source
