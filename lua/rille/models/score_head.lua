--- Tells a reward model from a language model, and finds its head: in its files, in its adapter, or newly drawn.
local Head = require("rille.models.head")
local create = require("rille.tensor.create")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local peft = require("rille.models.peft")
local peft_config = require("rille.models.peft_config")
local origin = require("rille.formats.hub.origin")

local score_head = {}

--- Clear of the streams of new models, of adapters, and of those that shuffle the data under the same seed.
local STREAM = 2 ^ 37
--- That of transformers' new heads.
local DEVIATION = 0.02

--- Whether there is an adapter, and it has a head.
---@param adapter? rille.ModelSource
---@return boolean
function score_head.is_in(adapter)
  local config = adapter and adapter:config(origin.ADAPTER_CONFIG)
  return config ~= nil and peft_config.has_score_head(config)
end

--- Raises if a sequence classifier has several outputs, since nothing says which of them is good.
---@param config rille.ModelConfig
function score_head.check_one_label(config)
  local labels = config:section("id2label")
  local count = labels and #json.keys(labels.values) or config:size("num_labels", 2)
  if count ~= 1 then
    local text = "%s has %d labels, and a reward model has one score; to choose a label, call it from a Python reward"
    errors.raise(text, config.place, count)
  end
end

--- Makes a language model's config that of a sequence classifier with one output.
---@param config rille.ModelConfig
function score_head.describe(config)
  config.values.id2label = { ["0"] = "LABEL_0" }
  config.values.label2id = { LABEL_0 = 0 }
  config.values.num_labels = nil
end

--- Sees to it that `weights` has the head, where the model's own files lack it or its adapter has a newer one.
---@param weights rille.Weights
---@param source rille.ModelSource
---@param is_classifier boolean the files have a head
---@param seed integer
function score_head.provide(weights, source, is_classifier, seed)
  if score_head.is_in(source.adapter) then
    weights:provide(Head.SCORE, function(shape)
      return peft.read_score_head(source.adapter, shape)
    end)
  elseif not is_classifier then
    weights:provide(Head.SCORE, function(shape)
      return create.randn(shape, { seed = seed, stream = STREAM, device = "cpu" }) * DEVIATION
    end)
  end
end

return score_head
