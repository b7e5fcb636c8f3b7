--- `--reward model:NAME`: a sequence classifier's score, computed in this process. Every rank holds the whole model.
local ChatFormat = require("rille.formats.chat.format")
local autograd = require("rille.tensor.autograd")
local errors = require("rille.base.errors")
local judged_text = require("rille.tasks.text.rewards.judged_text")
local models = require("rille.models")
local scope = require("rille.tensor.scope")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")
local tokenizers = require("rille.formats.tokenizer")

--- Of one pass, unless a single sample has more.
local TOKENS_AT_ONCE = 8192

---@class rille.ModelReward: rille.Reward
---@field outline rille.RewardModel
---@field package source string
---@field package format rille.ChatFormat its own, which need not be the policy's
---@field package has_warned? boolean
---@field package model? rille.RewardModel
local ModelReward = {}
ModelReward.__index = ModelReward

--- The ids that it reads of a sample. It raises if it cannot take them.
---@param self rille.ModelReward
---@param prompt rille.Prompt
---@param sample rille.ScoredSample
---@return integer[]
local function ids_of(self, prompt, sample)
  local ids, limit = judged_text.ids(self.format, prompt, sample), (self.model or self.outline).max_length
  if #ids > limit then
    errors.raise("the text has %d tokens, and it takes at most %d", #ids, limit)
  end
  self.outline:_check_ids(ids, "the text")
  return ids
end

--- Raises if the model could score no reply to this prompt.
---@param prompt rille.Prompt
function ModelReward:check_prompt(prompt)
  errors.at("the reward " .. self.name, ids_of, self, prompt, { text = "Yes" })
  local is_bare = not (prompt.conversation or prompt.is_formatted or prompt.text == "")
  if is_bare and not (self.has_warned or judged_text.is_plain(self.format.tokenizer)) then
    self.has_warned = true
    terminal.say("warning: the reward %s has a chat template, but gets plain text, as the policy does", self.name)
  end
end

--- Reads the weights, once.
---@param options table<string, any>
function ModelReward:load(options)
  local settings = { dtype = options.dtype, device = options.device, quantize = options.quantize }
  self.model = self.model or models.load(self.source, settings)
end

--- The outcome of each sample. One that the model cannot read stays unscored.
---@param samples rille.ScoredSample[]
---@param prompt_of fun(sample: rille.ScoredSample): rille.Prompt
---@return table<rille.ScoredSample, rille.BatchOutcome>
function ModelReward:score_samples(samples, prompt_of)
  local model, outcomes, passes = assert(self.model), {}, { { tokens = 0 } }
  for _, sample in ipairs(samples) do
    local ids, cause = errors.attempt(ids_of, self, prompt_of(sample), sample)
    if ids then
      if passes[#passes].tokens + #ids > TOKENS_AT_ONCE then
        table.insert(passes, { tokens = 0 })
      end
      table.insert(passes[#passes], { sample = sample, ids = ids })
      passes[#passes].tokens = passes[#passes].tokens + #ids
    else
      outcomes[sample] = { failure = { kind = "unreadable", cause = "could not read a sample: " .. cause } }
    end
  end
  for _, pass in ipairs(passes) do
    local scores = scope(function()
      return autograd.no_grad(model.scores, model, tables.pluck(pass, "ids")):totable()
    end)
    for i, score in ipairs(scores) do
      outcomes[pass[i].sample] = { value = score }
    end
  end
  return outcomes
end

--- Checks the model, and fetches all of it but its weights.
---@param name string a folder, or a name on the hub
---@return rille.ModelReward
return function(name)
  local outline = models._outline_config(name)
  if outline.kind ~= "reward" then
    errors.raise("--reward model:%s has no score head; train one with `rille run reward_model`", name)
  end
  local tokenizer = tokenizers.load(name)
  local self = setmetatable({ name = "model:" .. name, label = "model", source = name, outline = outline }, ModelReward)
  self.format = ChatFormat.new(tokenizer, outline)
  function self.score_batch(batch)
    return self:score_samples(batch.samples, batch.prompt_of)
  end
  return self
end
