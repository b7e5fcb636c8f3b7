--- What every kind of model can do with its weights.
local Source = require("rille.models.source")
local check = require("rille.base.check")
local checkpoint = require("rille.models.checkpoint")
local diffusers_lora = require("rille.models.image.diffusers_lora")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local fusion = require("rille.nn.fusion")
local json = require("rille.base.json")
local lora = require("rille.models.lora")
local peft = require("rille.models.peft")
local scope = require("rille.tensor.scope")
local tables = require("rille.base.tables")

--- Which class a model has: `Model`, `RewardModel`, `FlowModel`, `Decoder` or `Classifier`.
---@alias rille.ModelKind "language"|"reward"|"flow"|"decoder"|"classifier"

---@class rille.BaseModel
---@field kind rille.ModelKind
---@field config table config.json, as decoded
---@field dtype rille.Dtype
---@field device rille.Device
---@field quantize? "int8" how its frozen matrices are held
---@field version integer how many updates optimizers have made since it was loaded
---@field lora? rille.LoraSettings of its adapters, if it has any
---@field _linears table<string, rille.Layer> the blocks' linear layers, by name
---@field _lock rille.RwLock
---@field _name string
---@field _source rille.ModelSource
---@field _network any what its architecture built
---@field _weights table<string, rille.Tensor>
---@field _stored rille.Weights how its files hold those, and what else they hold
---@field _load_options rille.ModelOptions
---@field _pass rille.ModelPass local, or sharded across ranks
---@field _save_text_files? fun(self: rille.BaseModel, folder: string)
local Base = { __name = "model" }

--- Raises unless a method was called on a model.
---@param self any
---@param method string
local function check_self(self, method)
  local class = getmetatable(self)
  check.self(self, type(class) == "table" and getmetatable(class) == Base and class or Base, method)
end
Base._check_self = check_self

--- Iterates over (name, tensor) in name order; tied weights come once. Frozen weights and adapters are both here.
---@return fun(): string?, rille.Tensor?
function Base:parameters()
  check_self(self, "parameters")
  local names = json.keys(self._weights)
  local index = 0
  return function()
    index = index + 1
    return names[index], self._weights[names[index]]
  end
end

--- Calls `fn(...)`, and makes other tasks' updates wait until it returns: for a forward pass with its backward.
--- Only optimizers wait; writing to a weight in place does not.
---@param fn function
---@param ... any
---@return any ...
function Base:hold_weights(fn, ...)
  check_self(self, "hold_weights")
  return self._lock:read(check.type(fn, "function", "hold_weights: its first argument"), ...)
end

--- Lays out the weights and adapters for the network's fused products, unless the model is an outline or sharded.
function Base:_prepare_fusion()
  for _, weight in pairs(self._weights) do
    if weight._is_meta and not weight._int8 then
      return
    end
  end
  for _, layers in ipairs(self._network.fused or {}) do
    fusion.prepare(layers)
  end
end

--- Freezes the weights, and adds an adapter to each linear layer of the blocks. Make optimizers and engines afterwards.
---@param options { rank: integer, alpha: number?, seed: integer? } alpha is twice the rank by default
function Base:add_lora(options)
  check_self(self, "add_lora")
  scope(function()
    lora.attach(self, lora.initial(self, options))
  end)
  self:_prepare_fusion()
end

---@param model rille.BaseModel
---@param name string
---@return rille.LoraSettings
---@return rille.LoraMatrices
---@return string[] paths
local function read_adapter(model, name)
  if model.kind == "flow" and (fs.kind(name) == "file" or name:find("%.safetensors$") and not fs.kind(name)) then
    return diffusers_lora.read_file(model, name)
  end
  return peft.read(model, Source.of_adapter(name))
end

--- As `add_lora`, with the adapters that `save_adapter` wrote, or PEFT for a language model, or diffusers for a flow
--- model.
---@param name string a folder, or a name on the Hugging Face hub; for a flow model also a safetensors file
function Base:load_adapter(name)
  check_self(self, "load_adapter")
  check.type(name, "string", "load_adapter: the folder")
  scope(function()
    local settings, matrices = read_adapter(self, name)
    lora.attach(self, settings, matrices)
  end)
  self:_prepare_fusion()
end

--- As `add_lora`, but a model that came with adapters keeps those. They must be what the options describe.
---@param options { rank: integer, alpha: number?, seed: integer? }
function Base:_ensure_lora(options)
  if self.lora then
    peft.check_settings(self._name, self.lora, options)
  else
    self:add_lora(options)
  end
end

--- Raises unless there are adapters to save there.
---@param folder any
function Base:_check_adapter_save(folder)
  check_self(self, "save_adapter")
  check.type(folder, "string", "save_adapter: the folder")
  if not self.lora then
    errors.raise("save_adapter: %s has no adapters; call add_lora first, or use save", self._name)
  end
end

--- Writes the small files that make a model of a checkpoint's weights.
---@param folder string
function Base:_describe(folder)
  if self.lora then
    peft.write_config(self, folder)
  else
    json._write(folder .. "/config.json", self.config)
    if next(self._stored.carried) then
      checkpoint.write_untrained(folder, self._source, json.keys(self._stored.carried))
    end
  end
  if self._save_text_files then
    self:_save_text_files(folder)
  end
end

---@param model rille.BaseModel
---@return string
local function describe(model)
  local count = 0
  for _, tensor in pairs(model._weights) do
    count = count + tensor._count
  end
  local precision = model.quantize and ("%s on %s"):format(model.dtype, model.quantize) or model.dtype
  local kind = model.lora and ("%s, LoRA of rank %d"):format(precision, model.lora.rank) or precision
  local architecture = model.config._class_name or model.config.model_type
  local size = count < 9.999e9 and ("%.4gM"):format(count / 1e6) or ("%.4gB"):format(count / 1e9)
  return ("%s (%s, %s parameters, %s)"):format(model._name, architecture, size, kind)
end

Base.__index = Base

--- A new class of models.
---@param kind rille.ModelKind
---@param parent? table a class whose methods it starts with
---@return any
return function(kind, parent)
  local class = setmetatable(tables.overlay({ __name = "model", __tostring = describe }, parent), Base)
  class.kind = kind
  class.__index = class
  return class
end
