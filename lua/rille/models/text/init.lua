--- The families of language models, each a file in this folder, and the wrappers that hold one beside other towers.
local Naming = require("rille.models.naming")
local errors = require("rille.base.errors")
local transformers = require("rille.models.transformers")

local families = {}

--- What a family's file gives.
---@class rille.Family
---@field model_type string
---@field class string in transformers
---@field classifier? string its sequence classifier there, unless that is named after `class`
---@field defaults table what that gives to the keys that a config leaves out
---@field build fun(source: rille.NetworkSource): rille.Network
---@field wrapper? rille.Wrapper
---@field embedding? string the weight that a head can be tied to, unless it is `embed_tokens`
---@field respelled? table<string, string> parts of its parameters' names, and what its files have for them
---@field tie_key? string an older name for `tie_word_embeddings`, which wins
---@field implements? string a key that other families refuse

--- A checkpoint with the text model's settings under `text_config`. Its other weights are saved again untouched.
---@class rille.Wrapper
---@field model_type string
---@field class string
---@field is_tied boolean by default
---@field nests? boolean its files put the text model and the head under `language_model`
---@field is_optional? boolean AutoModelForCausalLM loads the text model without it
---@field may_hold? string the `model_type` of another family

--- What a network says of itself for export.
---@class rille.Network
---@field model_type? string its family's
---@field config? rille.ModelConfig of the text model, with the family's defaults
---@field layer_types? string[] in a family that has several
---@field eps? number of its RMS norms

---@class rille.NetworkSource
---@field config rille.ModelConfig of the text model
---@field weights rille.Weights
---@field prefix string of its weights
---@field is_tied boolean
---@field is_wrapped boolean
---@field has_score_head boolean in place of the head over the vocabulary
---@field longest? integer sequence that it will get

-- stylua: ignore
local FILES = {
  "gemma3", "gemma4", "gpt2", "lfm2", "lfm3", "llama", "ministral3", "mistral", "phi3", "qwen2", "qwen3", "qwen3_5",
  "qwen3_moe", "smollm3",
}

---@type table<string, rille.Family> by its `model_type`, and by its wrapper's
local BY_TYPE = {}
for _, file in ipairs(FILES) do
  local family = require("rille.models.text." .. file)
  BY_TYPE[family.model_type] = family
  if family.wrapper then
    BY_TYPE[family.wrapper.model_type] = family
  end
end

--- transformers' language model and sequence classifier for each `model_type`.
---@return table<string, { class: string, classifier: string }>
function families.classes()
  local classes = {}
  for model_type, family in pairs(BY_TYPE) do
    local own = model_type == family.model_type and family or assert(family.wrapper)
    local stem = own.class:match("^(.*)For") or own.class:match("^(.*)LMHeadModel$")
    classes[model_type] = { class = own.class, classifier = own.classifier or stem .. "ForSequenceClassification" }
  end
  return classes
end

---@param config rille.ModelConfig
---@return rille.Family
---@return rille.ModelConfig text_config
---@return rille.Wrapper?
local function unwrap(config)
  local family = BY_TYPE[config:get("model_type")]
  local wrapper = family.wrapper
  if not wrapper or config:get("model_type") ~= wrapper.model_type then
    return family, config
  end
  transformers.check_config(config, true, "text_config")
  local text = config:section("text_config") or errors.raise("%s has no text_config", config.place)
  ---@cast text -nil
  text:expect("model_type", family.model_type, wrapper.may_hold)
  text:expect("quantization_config")
  return BY_TYPE[text:get("model_type", family.model_type)], text, wrapper
end

--- Settles what the config and the files say together, and gives what builds the network on any such weights.
---@param config rille.ModelConfig
---@param weights rille.Weights
---@param longest? integer
---@param has_score_head boolean
---@return fun(weights: rille.Weights): rille.Network
function families.builder(config, weights, longest, has_score_head)
  local family, text, wrapper = unwrap(config)
  text = text:with_defaults(family.defaults)
  transformers.check_config(text, true, family.implements)
  local naming = Naming.new(wrapper, family.respelled)
  weights:use_naming(naming)
  local is_tied = text:flag("tie_word_embeddings", false)
  if family.tie_key then
    is_tied = text:flag(family.tie_key, is_tied)
  end
  if wrapper then
    is_tied = config:flag("tie_word_embeddings", wrapper.is_tied or is_tied)
    weights:carry("", naming.prefix)
  end
  if is_tied and not transformers.settle_tie(weights, family.embedding or naming.prefix .. "embed_tokens.weight") then
    is_tied = false
    config.values.tie_word_embeddings = false
    text.values[family.tie_key or "tie_word_embeddings"] = false
  end
  return function(any_weights)
    local network = family.build({
      config = text,
      weights = any_weights,
      prefix = naming.prefix,
      is_tied = is_tied,
      is_wrapped = wrapper ~= nil,
      has_score_head = has_score_head,
      longest = longest,
    })
    network.model_type, network.config = family.model_type, text
    return network
  end
end

return families
