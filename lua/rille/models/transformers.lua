--- What transformers does alike for all its models: the keys that any config may have, and the files that it saves.
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local rotary = require("rille.models.rotary")
local safetensors = require("rille.formats.safetensors")
local tables = require("rille.base.tables")

local transformers = {}

local WEIGHTS, HEAD = "model.safetensors", "lm_head.weight"

--- With these, transformers builds the model or its cache from another config, or differently for each layer.
-- stylua: ignore
local UNSUPPORTED = {
  "configuration_files", "text_config", "decoder", "generator", "fusion_config", "per_layer_config",
  "kv_sharing_modes", "attention_chunk_size",
}

--- Whether `architectures` means this class. PyTorch's FSDP puts its prefix on a class that it wraps, and the first
--- Llama checkpoints are spelled LLaMA.
---@param name any
---@param class? string
---@return boolean
function transformers.names_class(name, class)
  return type(name) == "string" and class ~= nil and name:gsub("^FSDP", ""):lower() == class:lower()
end

--- Refuses what no architecture here implements, and gives the class the name by which other programs know it.
---@param config rille.ModelConfig
---@param class string
---@param is_causal boolean
function transformers.settle_config(config, class, is_causal)
  for _, key in ipairs(UNSUPPORTED) do
    config:expect(key)
  end
  config:expect("is_encoder_decoder", false)
  config:expect("is_causal", is_causal)
  config.values.architectures = { class }
end

--- Where a config ties the head to the embedding, the files have the last word: either name may hold the one matrix,
--- and two matrices that differ are not tied.
---@param config rille.ModelConfig
---@param weights rille.Weights
---@param embedding string its name
---@param default boolean of tie_word_embeddings
function transformers.settle_tie(config, weights, embedding, default)
  if not (config:flag("tie_word_embeddings", default) and weights:has(HEAD)) then
    return
  elseif not weights:has(embedding) then
    weights.aliases[embedding] = HEAD
  elseif not weights:are_equal(embedding, HEAD) then
    config.values.tie_word_embeddings = false
  end
end

--- Writes the weights as one file, and removes the shards that were there before: vLLM and Ollama would read those.
---@param folder string
---@param weights table<string, rille.Tensor|rille.DeferredTensor>
function transformers.save_weights(folder, weights)
  safetensors.save(folder .. "/" .. WEIGHTS, weights)
  for _, file in ipairs(fs.list(folder)) do
    if file == WEIGHTS .. ".index.json" or file:match("^model%-%d+%-of%-%d+%.safetensors$") then
      fs.remove(folder .. "/" .. file)
    end
  end
end

--- Writes config.json without the keys that name files of the folder that the model came from.
---@param folder string
---@param config rille.ModelConfig
---@param has_rope? boolean
function transformers.save_config(folder, config, has_rope)
  local values = json.decode(json.encode(config.values))
  values.transformers_weights, values.auto_map = nil, nil
  json._write(folder .. "/config.json", tables.overlay(values, has_rope and rotary.in_both_spellings(config) or nil))
end

return transformers
