--- What every language model can do, whatever its architecture.
local TextModel = require("rille.models.text_model")
local blocks = require("rille.models.blocks")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local hooks = require("rille.models.hooks")
local new_class = require("rille.models.base")
local scoring = require("rille.models.scoring")

--- What a family builds. Rows are tokens: x is [N, hidden_size], and q, k and v are [N, heads, head_dim].
--- A block takes its number of heads from its weights, since tensor parallelism gives it a part of each.
---@class rille.Network
--- Gives x, and then perhaps a tensor for each layer, which that finds as its mixer's `layer_input`.
---@field embed fun(ids: rille.Tensor, positions: rille.Tensor): ...
---@field blocks (fun(x: rille.Tensor, mixer: rille.Mixer): rille.Tensor)[]
---@field states rille.LayerState[] of each block
---@field norm rille.Layer
---@field head rille.Head a reward model's has one output
---@field heads integer
---@field hidden_size integer
---@field embedding rille.Tensor
---@field fused? rille.Layer[][] linear layers that share an input, and may make one product
---@field max_length integer
---@field saved_per_token number the elements that a token leaves on the tape in a mean block, for the memory plan
---@field window? integer the longest of its sliding windows
---@field has_fixed_states? boolean some layer is a convolution or a recurrence
---@field links_blocks? boolean more than x goes into some block
---@field config_keys? table for a saved config.json, beside those that it came with

--- A causal language model. Its scoring calls are differentiable, and compute a prefix that sequences share only once.
---@class rille.Model: rille.TextModel
local Model = new_class("language", TextModel)

--- The final hidden state of each row, for sampling.
---@param rows rille.BatchTensors
---@param options rille.PassOptions
---@return rille.Tensor
function Model:_hidden(rows, options)
  return blocks.hidden(self._pass:for_sampling(), rows, options)
end

--- The f32 log-probs of all tokens but each sequence's first, one after another, and the entropies there.
---@param sequences integer[][]
---@param options? rille.ScoringOptions
---@return rille.Tensor logprobs
---@return rille.Tensor entropy
function Model:logprobs(sequences, options)
  check.self(self, Model, "logprobs")
  return scoring.logprobs(self, scoring.of_sequences(self, sequences), options, "logprobs")
end

--- The f32 log-probs of the completions' tokens, one after another, and the entropies there.
---@param groups rille.ScoringGroup[]
---@param options? rille.ScoringOptions
---@return rille.Tensor logprobs
---@return rille.Tensor entropy
---@return rille.Tensor? states with the option of that name, as `completion_states` gives them
---@return rille.Tensor? is_top1 with the option `top1`: 1 where the token is the likeliest, and else 0
function Model:completion_logprobs(groups, options)
  local call = "completion_logprobs"
  check.self(self, Model, call)
  return scoring.logprobs(self, scoring.of_groups(self, groups, call), options, call)
end

--- For each completion, the final hidden state from which each token is predicted, and the one after the last.
---@param groups rille.ScoringGroup[]
---@param options? rille.ScoringOptions
---@return rille.Tensor states [tokens + completions, hidden_size]
function Model:completion_states(groups, options)
  local call = "completion_states"
  check.self(self, Model, call)
  return scoring.states(self, scoring.of_groups(self, groups, call), options, call)
end

--- The f32 logits from which the completions' tokens are predicted, all at once and at temperature 1.
---@param groups rille.ScoringGroup[]
---@param options? rille.ScoringOptions
---@return rille.Tensor logits [tokens, vocab_size]
function Model:completion_logits(groups, options)
  local call = "completion_logits"
  check.self(self, Model, call)
  return scoring.logits(self, scoring.of_groups(self, groups, call), options, call)
end

--- At each completion token, how far this model's whole distribution is from a teacher's. It holds no more logits
--- than a chunk's.
---@param groups rille.ScoringGroup[]
---@param teacher rille.Model from `rille.models.load`, with the same tokenizer; it gets no gradient
---@param beta number 0 for the forward KL, from the teacher; 1 for the reverse; between them, the generalised JSD
---@param options? rille.ScoringOptions whose temperature is the teacher's too
---@return rille.Tensor divergence
---@return rille.Tensor kl the reverse KL whatever `beta` is, with no gradient
function Model:completion_divergence(groups, teacher, beta, options)
  local call = "completion_divergence"
  check.self(self, Model, call)
  if getmetatable(teacher) ~= Model or teacher._pass.network ~= teacher._network then
    errors.raise(
      "%s: the teacher must be a language model from rille.models.load, got %s",
      call,
      check.describe(teacher)
    )
  end
  self:_check_teacher(teacher)
  check.number(beta, call .. ": beta", 0, 1)
  return scoring.divergence(
    self,
    scoring.of_groups(self, groups, call),
    { model = teacher, beta = beta },
    options,
    call
  )
end

--- Raises unless the teacher has a logit for each of this model's. It may have more, as padding.
---@param teacher rille.Model
function Model:_check_teacher(teacher)
  if teacher.vocab_size < self.vocab_size then
    local text =
      "the teacher %s has an embedding of %d rows, and the student %s of %d; a teacher needs at least as many"
    errors.raise(text, teacher._name, teacher.vocab_size, self._name, self.vocab_size)
  end
end

--- By default it is greedy, unless the model's generation_config.json samples, and each call has a new seed.
---@class rille.ChatOptions: rille.SamplingOptions
---@field max_new_tokens? integer 2048 by default, and never more than the context has room for
---@field stop? string|string[] text that ends the answer
---@field system? string the system message, unless the messages have one
---@field chat_kwargs? table variables of the chat template, such as `enable_thinking`
---@field chat? "auto"|"off" "off" continues a text as it is, as does a model with no chat template
---@field tokenizer? rille.Tokenizer by default the one that came with the model

--- The model's answer to a message or a conversation, from its weights as they are now. A model that a recipe has
--- loaded gets that recipe's system message and chat template.
---@param prompt string|table[] the user's message, or a list of messages
---@param options? rille.ChatOptions
---@return string answer with any reasoning
---@return "stop"|"length" finish why it ended
function Model:chat(prompt, options)
  check.self(self, Model, "chat")
  return hooks.chat(self, prompt, options)
end

return Model
