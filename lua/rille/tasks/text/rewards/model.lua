--- `--reward model:NAME`: a sequence classifier's score, computed in this process. Every rank holds the whole model.
local ChatFormat = require("rille.formats.chat.format")
local Conversation = require("rille.formats.chat.conversation")
local autograd = require("rille.tensor.autograd")
local errors = require("rille.base.errors")
local escapes = require("rille.formats.chat.escapes")
local messages = require("rille.formats.chat.messages")
local models = require("rille.models")
local preferences = require("rille.tasks.text.data.preferences")
local scope = require("rille.tensor.scope")
local side_tokens = require("rille.tasks.text.data.side_tokens")
local tables = require("rille.base.tables")
local tokenizers = require("rille.formats.tokenizer")

--- Of one pass, unless a single sample has more.
local TOKENS_AT_ONCE = 8192

---@class rille.ModelReward: rille.Reward
---@field outline rille.RewardModel
---@field package source string
---@field package format rille.ChatFormat its own, which need not be the policy's
---@field package reads_text boolean it takes no chat template
---@field package model? rille.RewardModel
local ModelReward = {}
ModelReward.__index = ModelReward

--- The ids of a prompt and a reply, as the model was trained to read them: through its own chat template where the
--- policy's prompt went through one, and else as one text.
---@param self rille.ModelReward
---@param prompt rille.Prompt
---@param sample rille.ScoredSample
---@return integer[]
local function ids_of(self, prompt, sample)
  local format, asked = self.format, prompt.conversation
  if (asked or sample.sequences) and not self.reads_text then
    local list = require("rille.tasks.text.rollout.trl_shapes").conversation(sample, asked and asked.messages or {})
    local conversation = Conversation.new(format, messages.read(list, "the sample"), asked and asked.variables)
    return format.tokenizer:_encode_part(conversation:render(#list, {}, false))
  elseif asked and prompt.text == escapes.remove(prompt.rendered) then
    errors.raise("the prompt is a list of messages, and the reward model %s reads plain text", self.source)
  end
  local text = format.escape_reply(sample.text)
  local opening = { raw = asked and format.escape(prompt.text) or prompt.rendered, is_formatted = prompt.is_formatted }
  if format.tokenizer:_settings()[preferences.READS_PLAIN_TEXT] then
    return side_tokens.of_text(format, opening, text)
  end
  return format.tokenizer:_encode_prompt(opening.raw .. text)
end

--- As `ids_of`, which raises if the model cannot take them.
---@param self rille.ModelReward
---@param prompt rille.Prompt
---@param sample rille.ScoredSample
---@return integer[]
local function checked_ids(self, prompt, sample)
  local ids = ids_of(self, prompt, sample)
  local limit = (self.model or self.outline).max_length
  if #ids > limit then
    errors.raise("the text has %d tokens, and the reward model %s takes at most %d", #ids, self.source, limit)
  end
  self.outline:_check_ids(ids, "the text for the reward model")
  return ids
end

--- Raises if the model could score no reply to this prompt.
---@param prompt rille.Prompt
function ModelReward:check_prompt(prompt)
  checked_ids(self, prompt, { text = "Yes" } --[[@as rille.ScoredSample]])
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
    local ids, cause = errors.attempt(checked_ids, self, prompt_of(sample), sample)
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
  self.reads_text = tokenizer:_settings()[preferences.READS_PLAIN_TEXT] == true or not tokenizer:has_chat_template()
  function self.score_batch(batch)
    return self:score_samples(batch.samples, batch.prompt_of)
  end
  return self
end
