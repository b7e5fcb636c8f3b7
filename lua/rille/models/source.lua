--- Where a model's files are: a folder or a hub name, and in a diffusers pipeline, a folder within that.
local Config = require("rille.models.config")
local errors = require("rille.errors")
local foreign_weights = require("rille.models.foreign_weights")
local fs = require("rille.fs")
local hub = require("rille.hub")
local json = require("rille.json")

---@class rille.ModelSource
---@field name string for messages
---@field folder? string nil for a model that was made, not loaded
---@field package root? string as the user named it
---@field package prefix string of its files within that
local Source = {}
Source.__index = Source

--- A model that has no files.
Source.NONE = setmetatable({ name = "a new model", prefix = "" }, Source)

--- The model's folder, after fetching those of these files that it has.
---@param files string[]
---@return string
function Source:fetch(files)
  local paths = {}
  for i, file in ipairs(files) do
    paths[i] = self.prefix .. file
  end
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

---@param root string
---@param subfolder? string
---@return rille.ModelSource
local function new(root, subfolder)
  foreign_weights.refuse_file(root)
  local self = setmetatable({ root = root, prefix = subfolder and subfolder .. "/" or "" }, Source)
  self.name, self.folder = subfolder and root .. "/" .. subfolder or root, self:fetch({ "config.json" })
  return self
end

--- Whether it is a diffusers pipeline, which has its models in folders.
---@param root string
---@return boolean
function Source.is_pipeline(root)
  local whole = new(root)
  return not whole:find("config.json") and whole:find("model_index.json") ~= nil
end

---@param root string
---@param subfolder? string
---@param part string the folder to take from a pipeline, if none is named
---@return rille.ModelSource
---@return rille.ModelConfig
function Source.open(root, subfolder, part)
  local self = new(root, subfolder or Source.is_pipeline(root) and part or nil)
  local config = self:config("config.json")
  if fs.kind(root) and fs.kind(self.folder) == "directory" then -- not the hub's cache, which may hold only some files
    foreign_weights.refuse_folder(self.folder)
  end
  if not config and fs.kind(self.folder .. "/adapter_config.json") then
    errors.raise("%s holds a LoRA adapter; load the merged model, or the base model and then load_adapter", self.name)
  elseif not config and fs.kind(self.folder .. "/pytorch_lora_weights.safetensors") then
    errors.raise("%s holds a LoRA adapter for diffusers; Rille loads only a merged model", self.name)
  elseif not config then
    errors.raise("%s has no config.json", self.name)
  elseif config:get("format_version") and not config:get("model_type") then
    errors.raise("%s is a run folder; its model is in %s/final", self.name, self.name)
  end
  ---@cast config -nil
  return self, config
end

return Source
