--- A reward model: a language model's blocks under a head with one output, as transformers' sequence classifiers are.
local TextModel = require("rille.models.text_model")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local new_class = require("rille.models.base")
local origin = require("rille.formats.hub.origin")
local scoring = require("rille.models.scoring")
local tokenizers = require("rille.formats.tokenizer")

--- A model that gives a whole text one score.
---@class rille.RewardModel: rille.TextModel
---@field pad_id? integer a sequence is scored at its last token that is not this one
local RewardModel = new_class("reward", TextModel)

---@param config rille.ModelConfig
function RewardModel:_finish_loading(config)
  TextModel._finish_loading(self, config)
  self.pad_id = self._network.config:get("pad_token_id")
  local adapter = self._source.adapter
  if adapter and fs.kind((origin.tokenizer(adapter.name, {}))) then -- its base's config is not the one that it trained with
    self:_pad_as(tokenizers.load(adapter.name))
  end
end

--- Takes the tokenizer's padding token, or else its end token, as TRL does. transformers needs one to score a batch.
---@param tokenizer rille.Tokenizer
function RewardModel:_pad_as(tokenizer)
  self.pad_id = tokenizer:_ensure_pad()
  self._network.config.values.pad_token_id = self.pad_id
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
