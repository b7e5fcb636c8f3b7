--- What transformers does alike for all its models: the keys that any config may have, and the files that it saves.
local deferred = require("rille.tensor.deferred")
local fs = require("rille.base.fs")
local handle = require("rille.tensor.handle")
local json = require("rille.base.json")
local safetensors = require("rille.formats.safetensors")
local shapes = require("rille.tensor.shapes")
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

--- Refuses what an architecture does not implement unless it says so.
---@param config rille.ModelConfig
---@param is_causal boolean
---@param implemented? string one of those keys
function transformers.check_config(config, is_causal, implemented)
  for _, key in ipairs(UNSUPPORTED) do
    if key ~= implemented then
      config:expect(key)
    end
  end
  config:expect("is_encoder_decoder", false)
  config:expect("is_causal", is_causal)
end

--- For a config that ties the head to the embedding. The files have the last word: either name may hold the one matrix,
--- and two matrices that differ are not tied.
---@param weights rille.Weights
---@param embedding string its name
---@return boolean is_tied
function transformers.settle_tie(weights, embedding)
  if weights:has(HEAD) and not weights:has(embedding) then
    weights:alias(embedding, HEAD)
    return true
  end
  return not weights:has(HEAD) or weights:are_equal(embedding, HEAD)
end

--- Adds a weight's pieces to those to be saved. It is made once, and held until the last is written.
---@param stored table<string, any>
---@param weight rille.DeferredTensor
---@param pieces rille.WeightPiece[]
---@param naming rille.Naming
local function add_pieces(stored, weight, pieces, naming)
  local whole, left, start = nil, #pieces, 1
  for _, piece in ipairs(pieces) do
    local first, count = start, shapes.count(piece.shape)
    stored[naming:stored(piece.name)] = deferred.new(piece.shape, weight._dtype, function()
      whole = whole or handle.view(weight.make(), { weight._count }):keep()
      local part = whole:narrow(1, first, count)
      left = left - 1
      if left == 0 then
        whole:free()
      end
      return part
    end)
    start = start + count
  end
end

--- Writes the weights as one file, as transformers lays them out, with all that was carried along. It removes the
--- shards that were there before: vLLM and Ollama would read those.
---@param folder string
---@param parameters table<string, rille.DeferredTensor>
---@param weights rille.Weights
function transformers.save_weights(folder, parameters, weights)
  local stored = tables.overlay({}, weights.carried)
  for name, weight in pairs(parameters) do
    if weights.pieces[name] then
      add_pieces(stored, weight, weights.pieces[name], weights.naming)
    else
      stored[weights.naming:stored(name)] = weight
    end
  end
  safetensors.save(folder .. "/" .. WEIGHTS, stored)
  for _, file in ipairs(fs.list(folder)) do
    if file == WEIGHTS .. ".index.json" or file:match("^model%-%d+%-of%-%d+%.safetensors$") then
      fs.remove(folder .. "/" .. file)
    end
  end
end

--- Writes config.json without the keys that name files of the folder that the model came from.
---@param folder string
---@param config table
---@param more? table keys to set
function transformers.save_config(folder, config, more)
  local values = json.decode(json.encode(config))
  values.transformers_weights, values.auto_map = nil, nil
  json._write(folder .. "/config.json", tables.overlay(values, more))
end

return transformers
