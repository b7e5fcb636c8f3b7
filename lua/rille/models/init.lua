--- `rille.models`: language models from Hugging Face checkpoints.
local Batch = require("rille.models.batch")
local Config = require("rille.models.config")
local Lease = require("rille.lease")
local Model = require("rille.models.model")
local Weights = require("rille.models.weights")
local check = require("rille.check")
local device = require("rille.device")
local errors = require("rille.errors")
local fs = require("rille.fs")
local hollow = require("rille.tensor.hollow")
local hub = require("rille.hub")
local json = require("rille.json")
local scope = require("rille.scope")
local task_local = require("rille.task_local")

local models = {}

--- By config.json's model_type: the module that builds it, and the class that transformers names.
local ARCHITECTURES = {
  gpt2 = { module = "rille.models.gpt2", class = "GPT2LMHeadModel" },
  llama = { module = "rille.models.llama", class = "LlamaForCausalLM" },
  qwen2 = { module = "rille.models.llama", class = "Qwen2ForCausalLM" },
  qwen3 = { module = "rille.models.llama", class = "Qwen3ForCausalLM" },
}

---@param path string
---@return rille.ModelConfig?
local function read_config(path)
  return fs.kind(path) and Config.new(json.read(path), path) or nil
end

---@param config rille.ModelConfig
---@return fun(config: rille.ModelConfig, weights: rille.Weights): rille.Network
local function builder_for(config)
  local model_type, classes = config:get("model_type"), config:get("architectures")
  local architecture, class = ARCHITECTURES[model_type], type(classes) == "table" and classes[1] or nil
  if not architecture or class and class ~= architecture.class then
    errors.raise(
      "%s: the architecture %s(model_type %s) is not supported; Rille has the causal language models %s",
      config.place,
      class and json.encode(class) .. " " or "",
      json.encode(model_type or json.null),
      table.concat(json.keys(ARCHITECTURES), ", ")
    )
  end
  if config:get("quantization_config") then
    errors.raise("%s has a quantization_config, and quantized weights cannot be trained", config.place)
  end
  return require(architecture.module)
end

--- A model whose weights are still hollow, what reads them, and a function that builds its network on other weights.
---@param name string
---@param options? { dtype: rille.Dtype?, device: rille.Device? }
---@return rille.Model
---@return rille.Weights
---@return fun(weights: table): rille.Network
function models._outline(name, options)
  options = check.options(options, { "dtype", "device" }, "models.load")
  local dtype = check.one_of(options.dtype or "bf16", { "bf16", "f32" }, "models.load: dtype")
  local place = device.require(options.device, "models.load: device")
  local folder =
    hub.folder(check.type(name, "string", "models.load: the name"), { "config.json", "generation_config.json" })
  local config = read_config(folder .. "/config.json")
  if not config and fs.kind(folder .. "/adapter_config.json") then
    errors.raise("%s holds a LoRA adapter; load the merged model, or the base model and then load_adapter", name)
  elseif not config then
    errors.raise("%s has no config.json", name)
  elseif config:get("format_version") and not config:get("model_type") then
    errors.raise("%s is a run folder; its model is in %s/final", name, name)
  end
  ---@cast config -nil
  local build, generation = builder_for(config), read_config(folder .. "/generation_config.json")
  local weights = Weights.open(name, dtype, place)
  local network = build(config, weights)
  weights:check_all_taken()
  local eos_ids = generation and generation:ids("eos_token_id") or {}
  local model = setmetatable({
    config = config.values,
    dtype = dtype,
    device = place,
    vocab_size = check.integer(network.head:size(1), config.place .. ": vocab_size", 1, Batch.ID_LIMIT),
    max_length = network.max_length,
    eos_ids = eos_ids[1] and eos_ids or config:ids("eos_token_id"),
    version = 0,
    _name = name,
    _folder = folder,
    _generation_config = generation and generation.values,
    _network = network,
    _weights = weights.taken,
    _linears = weights.linears,
  }, Model)
  model._lease = Lease.new(model)
  for _, weight in model:parameters() do
    model._lease:guard(weight)
  end
  return model, weights, function(others)
    return build(config, others)
  end
end

--- Loads a model whose parameters all require gradients.
---@param name string a folder, or a name on the Hugging Face hub
---@param options? { dtype: rille.Dtype?, device: rille.Device? } bf16 by default
---@return rille.Model
function models.load(name, options)
  local model, weights = models._outline(name, options)
  for key, weight in model:parameters() do
    task_local.with("memory_advice", "the weights do not fit: choose a smaller --model", scope, function()
      hollow.settle(weight, weights:read(key))
    end)
  end
  return model
end

return models
