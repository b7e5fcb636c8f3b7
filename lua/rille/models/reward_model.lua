--- A reward model: a language model's blocks under a head with one output, as transformers' sequence classifiers are.
local Source = require("rille.models.source")
local TextModel = require("rille.models.text_model")
local autograd = require("rille.tensor.autograd")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local new_class = require("rille.models.base")
local origin = require("rille.formats.hub.origin")
local peft = require("rille.models.peft")
local score_head = require("rille.models.score_head")
local scoring = require("rille.models.scoring")
local tokenizers = require("rille.formats.tokenizer")

--- A model that gives a whole text one score.
---@class rille.RewardModel: rille.TextModel
---@field pad_id? integer a sequence is scored at its last token that is not this one
local RewardModel = new_class("reward", TextModel)

--- Training set the padding token, and an adapter keeps that only in its tokenizer.
---@param model rille.RewardModel
---@param adapter? rille.ModelSource
local function pad_as_adapter(model, adapter)
  if adapter and fs.kind((origin.tokenizer(adapter.name, {}))) then
    model:_pad_as(tokenizers.load(adapter.name))
  end
end

---@param config rille.ModelConfig
function RewardModel:_finish_loading(config)
  TextModel._finish_loading(self, config)
  self.pad_id = self._network.config:get("pad_token_id")
  pad_as_adapter(self, self._source.adapter)
end

--- Takes the tokenizer's padding token, or else its end token, as TRL does. transformers needs one to score a batch.
---@param tokenizer rille.Tokenizer
function RewardModel:_pad_as(tokenizer)
  self.pad_id = tokenizer:_ensure_pad()
  self._network.config.values.pad_token_id = self.pad_id
end

--- As for a language model. A head that the adapter holds takes the place of this model's.
---@param name string a folder, or a name on the Hugging Face hub
function RewardModel:load_adapter(name)
  check.self(self, RewardModel, "load_adapter")
  local adapter, weight =
    Source.of_adapter(check.type(name, "string", "load_adapter: the folder")), self._network.head.weight
  local head = score_head.is_in(adapter) and peft.read_score_head(adapter, weight._shape)
  TextModel.load_adapter(self, name)
  if head then
    autograd.no_grad(weight.copy_, weight, head:to(self.device))
    pad_as_adapter(self, adapter)
  end
end

--- The f32 score of each sequence. Differentiable. A prefix that sequences share is computed once.
---@param sequences integer[][]
---@param options? rille.ScoringOptions
---@return rille.Tensor
function RewardModel:scores(sequences, options)
  check.self(self, RewardModel, "scores")
  local list = {}
  for i, ids in ipairs(check.list(sequences, "scores: sequences")) do
    local what = "scores: sequence " .. i
    self:_check_ids(ids, what)
    if #ids == 0 then
      errors.raise("%s is empty", what)
    end
    local last = #ids
    while last > 1 and ids[last] == self.pad_id do
      last = last - 1
    end
    list[i] = { ids = table.move(ids, 1, last, 1, {}), scored = {}, what = what }
  end
  return scoring.scores(self, list, options, "scores")
end

return RewardModel
