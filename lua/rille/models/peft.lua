--- LoRA adapters as PEFT stores them: a folder with adapter_config.json and adapter_model.safetensors.
local Config = require("rille.models.config")
local Weights = require("rille.models.weights")
local errors = require("rille.errors")
local fs = require("rille.fs")
local hub = require("rille.hub")
local json = require("rille.json")
local lora = require("rille.models.lora")
local safetensors = require("rille.safetensors")
local shapes = require("rille.tensor.shapes")
local uv = require("luv")

local peft = {}

local CONFIG, TENSORS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."

--- The keys that are read below, or that leave a trained adapter's function as it is. Each release of PEFT brings new
--- variants, so any other key must be switched off.
local UNDERSTOOD = {}
for key in
  ([[r lora_alpha use_rslora peft_type task_type bias init_lora_weights target_modules exclude_modules
  layers_to_transform layers_pattern fan_in_fan_out lora_dropout base_model_name_or_path revision inference_mode
  auto_mapping peft_version megatron_core qalora_group_size eva_config]]):gmatch("%S+")
do
  UNDERSTOOD[key] = true
end

--- The adapted layers: by the last part of their names, as is usual, if no layer is left out.
---@param model rille.Model
---@return string[]
local function target_modules(model)
  local whole, short, is_all = {}, {}, true
  for name, layer in pairs(model._linears) do
    whole[name], short[name:match("[^.]+$")] = layer.adapter, true
    is_all = is_all and layer.adapter ~= nil
  end
  return json.keys(is_all and short or whole)
end

---@param model rille.Model with adapters
---@param folder string
function peft.write(model, folder)
  local tensors, in_out = {}, false
  for name, layer in pairs(model._linears) do
    if layer.adapter then
      local name_a, name_b = lora.names(name)
      tensors[PREFIX .. name_a], tensors[PREFIX .. name_b] = model:_whole(name_a), model:_whole(name_b)
      in_out = layer.in_out or false
    end
  end
  local base, revision = hub._split(model._name)
  local config = {
    peft_type = "LORA",
    task_type = "CAUSAL_LM",
    base_model_name_or_path = uv.fs_realpath(model._name) or base,
    revision = revision,
    r = model.lora.rank,
    lora_alpha = model.lora.alpha,
    lora_dropout = 0,
    target_modules = target_modules(model),
    fan_in_fan_out = in_out,
    bias = "none",
    inference_mode = true,
  }
  fs.make_folder(folder)
  safetensors.save(folder .. "/" .. TENSORS, tensors)
  json._write(folder .. "/" .. CONFIG, config)
end

---@param path string
---@return rille.LoraSettings
local function read_settings(path)
  local config = Config.new(json.read(path), path)
  config:expect("peft_type", "LORA")
  config:expect("task_type", "CAUSAL_LM")
  config:expect("bias", "none")
  -- The others, such as PiSSA, also change the base model's weights.
  config:expect("init_lora_weights", true, false, "gaussian", "eva", "orthogonal")
  for _, key in ipairs(json.keys(config.values)) do
    local value = config:get(key)
    if not UNDERSTOOD[key] and value and (type(value) ~= "table" or next(value)) then
      config:expect(key)
    end
  end
  local rank, alpha = config:size("r"), config:number("lora_alpha")
  return { rank = rank, alpha = config:flag("use_rslora", false) and alpha * math.sqrt(rank) or alpha }
end

---@param file rille.TensorFile
---@param name string
---@param shape integer[]
---@return rille.Tensor
local function read_matrix(file, name, shape)
  local entry = file.entries[name]
  if not entry then
    errors.raise("%s lacks %s", file.path, name)
  elseif not (shapes.equal(entry.shape, shape) and entry.dtype:match("^B?F%d+$")) then
    local text = "%s: %s is %s%s, but this model and rank call for floats %s; was it made for another model?"
    errors.raise(text, file.path, name, entry.dtype, shapes.text(entry.shape), shapes.text(shape))
  end
  return Weights.read_finite(file, name)
end

--- Reads and checks an adapter for the model, which it leaves unchanged.
---@param model rille.Model
---@param name string a folder or a hub name
---@return rille.LoraSettings
---@return rille.LoraMatrices
function peft.read(model, name)
  local folder = hub.folder(name, { CONFIG, TENSORS })
  for _, file in ipairs({ CONFIG, TENSORS }) do
    if not fs.kind(folder .. "/" .. file) then
      errors.raise("%s has no %s; a run keeps its adapter in final/adapter", name, file)
    end
  end
  local settings, matrices = read_settings(folder .. "/" .. CONFIG), {}
  local file = safetensors.open(folder .. "/" .. TENSORS)
  for _, stored in ipairs(json.keys(file.entries)) do
    local layer = stored:match("^base_model%.model%.(.+)%.lora_[AB]%.weight$")
    if not model._linears[layer] then
      errors.raise("%s holds %s, which is no LoRA matrix of a linear layer in this model's blocks", file.path, stored)
    elseif not matrices[layer] then
      local inputs, outputs = lora.sizes(model._linears[layer])
      local name_a, name_b = lora.names(PREFIX .. layer)
      local a = read_matrix(file, name_a, { settings.rank, inputs })
      matrices[layer] = { a = a, b = read_matrix(file, name_b, { outputs, settings.rank }) }
    end
  end
  if not next(matrices) then
    errors.raise("%s holds no tensors", file.path)
  end
  return settings, matrices
end

return peft
