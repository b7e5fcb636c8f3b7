--- `rille.models`: language and image models from Hugging Face checkpoints.
local Config = require("rille.models.config")
local Fresh = require("rille.models.fresh")
local LocalPass = require("rille.models.pass")
local RwLock = require("rille.nn.rw_lock")
local Source = require("rille.models.source")
local Weights = require("rille.models.weights")
local check = require("rille.base.check")
local device = require("rille.tensor.device")
local diffusers = require("rille.models.image.diffusers")
local errors = require("rille.base.errors")
local families = require("rille.models.text")
local meta = require("rille.tensor.meta")
local json = require("rille.base.json")
local peft = require("rille.models.peft")
local quantize = require("rille.models.quantize")
local score_head = require("rille.models.score_head")
local scope = require("rille.tensor.scope")
local tables = require("rille.base.tables")
local task_local = require("rille.base.task_local")
local transformers = require("rille.models.transformers")

local models = {}

local TOO_LARGE = "the weights do not fit: choose a smaller --model"

--- For each kind: the module with its methods, what its files of weights are called, and its folder in a pipeline.
local KINDS = {
  language = { module = "language_model", stem = "model", title = "a language model" },
  reward = { module = "reward_model", stem = "model", title = "a reward model" },
  flow = {
    module = "image.flow_model",
    stem = diffusers.STEM,
    title = "a flow-matching transformer",
    part = "transformer",
  },
  decoder = { module = "image.decoder", stem = diffusers.STEM, title = "an image autoencoder", part = "vae" },
  classifier = { module = "image.classifier", stem = "model", title = "an image classifier" },
}

--- By config.json's model_type, or diffusers' _class_name: the module that builds it, and transformers' class.
--- text/init.lua has the language models.
local ARCHITECTURES = {
  FluxTransformer2DModel = { kind = "flow", module = "image.flux" },
  AutoencoderKL = { kind = "decoder", module = "image.autoencoder_kl" },
  vit = { kind = "classifier", module = "image.vit", class = "ViTForImageClassification" },
}
for model_type, classes in pairs(families.classes()) do
  local reward = { kind = "reward", class = classes.classifier, is_text = true }
  ARCHITECTURES[model_type] = { kind = "language", class = classes.class, is_text = true, reward = reward }
end

---@param kind rille.ModelKind
---@return string
local function names_of(kind)
  local names = {}
  for _, name in ipairs(json.keys(ARCHITECTURES)) do
    if ARCHITECTURES[name].kind == kind then
      table.insert(names, name)
    end
  end
  return table.concat(names, ", ")
end

---@param source rille.ModelSource
---@param config rille.ModelConfig
---@param wanted? rille.ModelKind
---@return table
---@return boolean is_classifier its own files have a score head
local function architecture_of(source, config, wanted)
  local key = config:get("_class_name") and "_class_name" or "model_type"
  local classes = config:get("architectures")
  local architecture = ARCHITECTURES[config:get(key)]
  local class = type(classes) == "table" and classes[1] or nil
  local reward = architecture and architecture.reward
  local is_classifier = reward ~= nil and transformers.names_class(class, reward.class)
  if not (architecture and (is_classifier or not class or transformers.names_class(class, architecture.class))) then
    errors.raise(
      "%s: the architecture %s(%s %s) is not supported; Rille has the causal language models %s, "
        .. "their sequence classifiers, and for images %s",
      config.place,
      class and json.encode(class) .. " " or "",
      key,
      json.encode(config:get(key, json.null)),
      names_of("language"),
      table.concat({ names_of("flow"), names_of("decoder"), names_of("classifier") }, ", ")
    )
  elseif is_classifier then
    score_head.check_one_label(config)
    architecture = reward
  elseif reward and (wanted == "reward" or score_head.is_in(source.adapter)) then
    score_head.describe(config)
    architecture = reward
  end
  if wanted and architecture.kind ~= wanted then
    local text = "%s describes %s, where %s is needed"
    local place = source.adapter and source.name or config.place
    errors.raise(text, place, KINDS[architecture.kind].title, KINDS[wanted].title)
  elseif config:get("quantization_config") then
    errors.raise(
      "%s has a quantization_config, and quantized weights cannot be trained; give the bf16 model",
      config.place
    )
  end
  if architecture.class then
    config.values.architectures = { architecture.class } -- as other programs know it
  else
    config:expect("_use_default_values") -- diffusers would ignore the keys that it lists
  end
  if architecture.kind == "classifier" then
    transformers.check_config(config, false)
  end
  return architecture, is_classifier
end

---@class rille.ModelOptions
---@field dtype? rille.Dtype bf16 by default
---@field device? rille.Device `rille.device()` by default
--- Any other is refused, but "reward" gives a language model a new score head. Of a diffusers pipeline, this picks the
--- part; by default, "flow".
---@field kind? rille.ModelKind
---@field subfolder? string where the model is within the folder or the hub's repository
--- The longest sequence that it must take. Only longrope (Phi-3) needs to know: it has other frequencies past the
--- context that the model was first trained on, and by default stays within that.
---@field max_length? integer
---@field quantize? "int8" freezes a language model, and holds and multiplies its matrices as integers; for `load` only
---@field seed? integer of the weights that `new` draws, or of a new score head

--- Builds a network on these weights, and gives what builds it again on others.
---@param architecture table
---@param config rille.ModelConfig
---@param weights rille.Weights
---@param max_length? integer
---@return any network
---@return fun(weights: table): any
local function build_network(architecture, config, weights, max_length)
  local function build(any_weights)
    return require("rille.models." .. architecture.module)(config, any_weights)
  end
  if architecture.is_text then
    build = families.builder(config, weights, max_length, architecture.kind == "reward")
  end
  return build(weights), build
end

---@param source rille.ModelSource
---@param config rille.ModelConfig
---@param options rille.ModelOptions
---@param what string
---@param is_stored? boolean its weights are in the source's files, and not random
---@return any model
---@return rille.Weights
---@return fun(weights: table): any
local function outline(source, config, options, what, is_stored)
  local dtype = check.one_of(options.dtype or "bf16", { "bf16", "f32" }, what .. ": dtype")
  local place = device.require(options.device, what .. ": device")
  local max_length = options.max_length and check.integer(options.max_length, what .. ": max_length", 1)
  local architecture, is_classifier = architecture_of(source, config, options.kind)
  local kind = KINDS[architecture.kind]
  if
    options.quantize ~= nil
    and check.one_of(options.quantize, { "int8" }, what .. ": quantize")
    and not architecture.is_text
  then
    errors.raise("%s: quantize is for language models, and %s is %s", what, source.name, kind.title)
  end
  local seed = check.integer(options.seed or 0, what .. ": seed")
  local weights = Fresh.new(seed, dtype, place) ---@type rille.Weights
  if is_stored then
    scope(build_network, architecture, config, weights, max_length) -- so that a refusal comes before the download
    local named = architecture.class and config:get("transformers_weights")
    weights = Weights.open(source, kind.stem, dtype, place, named)
    if architecture.kind == "reward" then
      score_head.provide(weights, source, is_classifier, seed)
    end
  end
  local network, build = build_network(architecture, config, weights, max_length)
  weights:check_all_taken()
  local model = setmetatable({
    config = config.values,
    dtype = dtype,
    device = place,
    quantize = options.quantize,
    version = 0,
    _name = source.name,
    _source = source,
    _network = network,
    _weights = weights.taken,
    _linears = weights.linears,
    _stored = weights,
    _load_options = { kind = architecture.kind, dtype = dtype, device = place, max_length = max_length },
  }, (require("rille.models." .. kind.module)))
  model._pass = LocalPass.new(model)
  model._lock = RwLock.new(model)
  for name, weight in model:parameters() do
    weight._parameter_name = name
    model._lock:guard(weight)
  end
  if model._finish_loading then
    model:_finish_loading(config)
  end
  if options.quantize then
    task_local.with("memory_advice", TOO_LARGE, quantize.load, model)
  end
  if is_stored and source.adapter then
    tables.extend(weights.paths, scope(peft.attach, model, source.adapter))
  end
  return model, weights, build
end

--- A model whose weights are still meta tensors, what reads them, and what builds its network on other weights.
---@param name string
---@param options? rille.ModelOptions
---@return any model
---@return rille.Weights
---@return fun(weights: table): any
function models._outline(name, options)
  local known = { "dtype", "device", "kind", "subfolder", "max_length", "quantize", "seed" }
  options = check.options(options, known, "models.load")
  check.one_of(options.dtype or "bf16", { "bf16", "f32" }, "models.load: dtype")
  device.require(options.device, "models.load: device")
  local kind = KINDS[check.one_of(options.kind or "flow", json.keys(KINDS), "models.load: kind")]
  local subfolder = options.subfolder and check.type(options.subfolder, "string", "models.load: subfolder")
  local source, config =
    Source.open(check.type(name, "string", "models.load: the name"), subfolder, kind.part or KINDS.flow.part)
  return outline(source, config, options, "models.load", true)
end

--- The shapes of a model, for which only its config.json is fetched.
---@param name string
---@param kind? rille.ModelKind
---@return any model
function models._outline_config(name, kind)
  local source, config = Source.open(name, nil, kind and KINDS[kind].part or KINDS.flow.part)
  return (outline(source, config, { kind = kind, max_length = 2 ^ 31 - 1 }, "models.load"))
end

--- As `_outline`, for a new model.
---@param config table
---@param options? rille.ModelOptions
---@return any model
---@return rille.Weights
---@return fun(weights: table): any
function models._outline_new(config, options)
  options = check.options(options, { "dtype", "device", "seed", "max_length" }, "models.new")
  local copy = json.decode(json.encode(check.type(config, "table", "models.new: the config")))
  return outline(Source.NONE, Config.new(copy, "models.new: the config"), options, "models.new")
end

---@param model rille.BaseModel
---@param weights rille.Weights
---@return any model
local function filled(model, weights)
  local all = tables.overlay(tables.overlay({}, model._weights), weights.constants)
  for _, key in ipairs(json.keys(all)) do
    local weight = all[key]
    if weight._is_meta and not weight._int8 then
      task_local.with("memory_advice", TOO_LARGE, scope, function()
        meta.settle(weight, weights:read(key))
      end)
    end
  end
  task_local.with("memory_advice", TOO_LARGE, model._prepare_fusion, model)
  return model
end

--- Loads a model whose parameters all require gradients. Its config.json decides whether it is a `Model` of language, a
--- `RewardModel`, a `FlowModel`, a `Decoder` or a `Classifier`. An adapter brings its base, which is frozen.
---@param name string the folder of a model, an adapter or a run's checkpoint, or a name on the Hugging Face hub
---@param options? rille.ModelOptions
---@return any model
function models.load(name, options)
  local model, weights = models._outline(name, options)
  return filled(model, weights)
end

--- Makes a model with random weights.
---@param config table what its config.json would hold
---@param options? rille.ModelOptions
---@return any model
function models.new(config, options)
  local model, weights = models._outline_new(config, options)
  return filled(model, weights)
end

return models
