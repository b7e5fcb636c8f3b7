--- adapter_config.json, which says what PEFT makes of an adapter's matrices.
local Config = require("rille.models.config")
local errors = require("rille.base.errors")
local hub = require("rille.formats.hub")
local json = require("rille.base.json")
local tables = require("rille.base.tables")

local peft_config = {}

--- The keys that are read below, or that leave a trained adapter's function as it is. Each release of PEFT brings new
--- variants, so any other key must be switched off.
local UNDERSTOOD = tables.set([[
  r lora_alpha use_rslora peft_type task_type bias init_lora_weights target_modules exclude_modules layers_to_transform
  layers_pattern fan_in_fan_out lora_dropout base_model_name_or_path revision inference_mode auto_mapping peft_version
  megatron_core qalora_group_size eva_config target_parameters rank_pattern alpha_pattern
]])

local TASK_TYPES = { language = "CAUSAL_LM", reward = "SEQ_CLS" }
--- What PEFT saves whole for a sequence classifier.
local HEADS = { "classifier", "score" }

--- Whether an adapter is a reward model's. TRL's documentation has those name their head, and not their task.
---@param config rille.ModelConfig
---@return boolean
function peft_config.has_score_head(config)
  local saved = config:get("modules_to_save")
  return config:get("task_type") == TASK_TYPES.reward or type(saved) == "table" and tables.contains(saved, "score")
end

--- What PEFT calls the target in a layer: its module, or else its weight.
---@param name string
---@param layer rille.Layer
---@return string
function peft_config.target(name, layer)
  return layer.is_bare and layer.weight._parameter_name or name
end

--- The adapted modules: by the last part of their names, as is usual, if no layer is left out, and PEFT could
--- not take those for another tower's layers or for experts.
---@param model rille.BaseModel
---@return string[]
local function target_modules(model)
  local naming, whole, short = model._stored.naming, {}, {}
  local is_all = naming.prefix == "model."
  for name, layer in pairs(model._linears) do
    if layer.adapter and not layer.is_bare then
      tables.overlay(whole, tables.set(naming:in_adapters(name)))
      short[name:match("[^.]+$")] = true
    elseif layer.adapter or not layer.is_left_alone then
      is_all = false
    end
  end
  return json.keys(is_all and short or whole)
end

---@param model rille.BaseModel with adapters
---@return table values
function peft_config.of(model)
  local parameters, ranks, alphas = {}, {}, {}
  for name, layer in pairs(model._linears) do
    local targets = layer.adapter and model._stored.naming:in_adapters(peft_config.target(name, layer)) or {}
    for _, target in ipairs(targets) do
      local pattern = target:gsub("%.", "\\.")
      parameters[target] = layer.is_bare
      if layer.adapter.rank ~= model.lora.rank or layer.adapter.alpha ~= model.lora.alpha then
        ranks[pattern], alphas[pattern] = layer.adapter.rank, layer.adapter.alpha
      end
    end
  end
  local base, revision = hub._split(model._source.base)
  return {
    peft_type = "LORA",
    task_type = TASK_TYPES[model.kind],
    modules_to_save = model.kind == "reward" and HEADS or nil,
    base_model_name_or_path = base,
    revision = revision,
    r = model.lora.rank,
    lora_alpha = model.lora.alpha,
    rank_pattern = next(ranks) and ranks,
    alpha_pattern = next(alphas) and alphas,
    lora_dropout = 0,
    target_modules = target_modules(model),
    target_parameters = next(parameters) and json.keys(parameters),
    fan_in_fan_out = select(2, next(model._linears)).in_out or false,
    bias = "none",
    inference_mode = true,
  }
end

--- A key of `rank_pattern` or `alpha_pattern` is a regular expression for the last parts of a name. This takes names
--- alone, which may follow `^` or `.*`, and gives a Lua pattern for a name with a dot before it.
---@param key string
---@param place string
---@return string
local function lua_pattern(key, place)
  local start, rest = "%.", key
  if key:sub(1, 1) == "^" then
    start, rest = "^%.", key:sub(2)
  elseif key:sub(1, 2) == ".*" then
    start, rest = "", key:sub(3)
  end
  if rest:gsub("\\%.", ""):find("[^%w_.]") then
    errors.raise("%s: the pattern %s is not supported; name the layers one by one", place, json.encode(key))
  end
  return start .. rest:gsub("\\", "%%") .. "$"
end

--- A setting as a function of the target. As in PEFT, the first pattern that matches decides.
---@param config rille.ModelConfig
---@param key string of the patterns
---@param read fun(section: rille.ModelConfig, key: string): number
---@param default number
---@return fun(target?: string): number
local function by_pattern(config, key, read, default)
  local section, rules = config:section(key) or Config.new(json.object(), config.place), {}
  for i, pattern in ipairs(json.keys(section.values)) do
    rules[i] = { pattern = lua_pattern(pattern, section.place), value = read(section, pattern) }
  end
  return function(target)
    for _, rule in ipairs(rules) do
      if target and ("." .. target):find(rule.pattern) then
        return rule.value
      end
    end
    return default
  end
end

--- Gives the rank and alpha of a target or, without one, of the adapter as a whole.
---@param config rille.ModelConfig
---@param kind? rille.ModelKind of the model that it is for
---@return fun(target?: string): rille.LoraSettings
function peft_config.settings(config, kind)
  config:expect("peft_type", "LORA")
  config:expect("task_type", "CAUSAL_LM", TASK_TYPES[kind])
  if kind == "reward" then
    config.values.modules_to_save = nil -- a module other than the head is refused by its tensors
  end
  config:expect("bias", "none")
  -- The others, such as PiSSA, also change the base model's weights.
  config:expect("init_lora_weights", true, false, "gaussian", "eva", "orthogonal")
  for _, key in ipairs(json.keys(config.values)) do
    local value = config:get(key)
    if not UNDERSTOOD[key] and value and (type(value) ~= "table" or next(value)) then
      config:expect(key)
    end
  end
  local rank_of = by_pattern(config, "rank_pattern", config.size, config:size("r"))
  local alpha_of = by_pattern(config, "alpha_pattern", config.number, config:number("lora_alpha"))
  local is_stabilised = config:flag("use_rslora", false)
  return function(target)
    local rank, alpha = rank_of(target), alpha_of(target)
    return { rank = rank, alpha = is_stabilised and alpha * math.sqrt(rank) or alpha }
  end
end

--- As `settings`, of an adapter_config.json.
---@param path string
---@param kind? rille.ModelKind
---@return fun(target?: string): rille.LoraSettings
function peft_config.read(path, kind)
  return peft_config.settings(Config.new(json.read(path), path), kind)
end

return peft_config
