--- What every language model can do, whatever its architecture.
local Batch = require("rille.models.batch")
local blocks = require("rille.models.blocks")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local hooks = require("rille.models.hooks")
local json = require("rille.base.json")
local lora = require("rille.models.lora")
local new_class = require("rille.models.base")
local origin = require("rille.formats.hub.origin")
local peft = require("rille.models.peft")
local scope = require("rille.tensor.scope")
local scoring = require("rille.models.scoring")
local transformers = require("rille.models.transformers")

--- What a family builds. Rows are tokens: x is [N, hidden_size], and q, k and v are [N, heads, head_dim].
--- A block takes its number of heads from its weights, since tensor parallelism gives it a part of each.
---@class rille.Network
--- Gives x, and then perhaps a tensor for each layer, which that finds as its mixer's `layer_input`.
---@field embed fun(ids: rille.Tensor, positions: rille.Tensor): ...
---@field blocks (fun(x: rille.Tensor, mixer: rille.Mixer): rille.Tensor)[]
---@field states rille.LayerState[] of each block
---@field norm rille.Layer
---@field head rille.Head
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
---@class rille.Model: rille.BaseModel
---@field vocab_size integer
---@field max_length integer the most tokens that a sequence may have
---@field eos_ids integer[] the tokens that end a sample
---@field _generation_config? table
---@field _processor_configs table<string, rille.ModelConfig> by file
---@field _tokenizer? rille.Tokenizer that a job trains it with
---@field _chat { answers: integer, defaults: table?, tokenizer: rille.Tokenizer? } what `chat` keeps
---@field _network rille.Network
local Model = new_class("language")

--- What a wrapper's other towers need in order to be used.
local PROCESSOR_FILES = { "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json" }

---@param config rille.ModelConfig
function Model:_finish_loading(config)
  local generation = self._source:generation_config(config)
  local eos_ids = generation and generation:ids("eos_token_id") or {}
  self.vocab_size = check.integer(self._network.head.weight:size(1), config.place .. ": vocab_size", 1, Batch.ID_LIMIT)
  self.max_length = self._network.max_length
  local text_config = config:section("text_config")
  self.eos_ids = eos_ids[1] and eos_ids or config:ids("eos_token_id")
  if text_config and not self.eos_ids[1] then
    self.eos_ids = text_config:ids("eos_token_id")
  end
  self._processor_configs = {}
  for _, file in ipairs(text_config and PROCESSOR_FILES or {}) do
    self._processor_configs[file] = self._source:config(file)
  end
  self._generation_config = generation and generation.values
  self._chat = { answers = 0 }
end

--- The final hidden state of each row, for sampling.
---@param rows rille.BatchTensors
---@param options rille.PassOptions
---@return rille.Tensor
function Model:_hidden(rows, options)
  return blocks.hidden(self._pass:for_sampling(), rows, options)
end

--- Raises unless `ids` is a list of this model's token ids.
---@param ids any
---@param what string
function Model:_check_ids(ids, what)
  for i = 1, #check.list(ids, what) do
    local id = ids[i]
    if type(id) ~= "number" or not (id >= 0 and id < self.vocab_size and id % 1 == 0) then
      check.integer(id, ("%s: token %d"):format(what, i), 0, self.vocab_size - 1)
    end
  end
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

--- Writes the adapters alone, as PEFT loads them.
---@param folder string
function Model:save_adapter(folder)
  self:_check_adapter_save(folder)
  if fs.kind(folder .. "/config.json") and origin.absolute(folder) ~= self._source.base then
    errors.raise("save_adapter: %s holds a model, which would become the adapter's base; choose another folder", folder)
  end
  scope(peft.write, self, folder)
end

--- Writes the end tokens, a wrapper's processor and, unless the folder has one, the tokenizer.
---@param folder string
function Model:_save_text_files(folder)
  for file, config in pairs(self._processor_configs) do
    json._write(folder .. "/" .. file, config.values)
  end
  if self._generation_config then
    json._write(folder .. "/generation_config.json", self._generation_config)
  else
    fs.remove(folder .. "/generation_config.json") -- another model's end tokens would win over config.json's
  end
  if fs.kind(folder .. "/tokenizer.json") then
    return
  elseif self._tokenizer then
    self._tokenizer:save(folder)
  else
    self._source:copy_tokenizer(folder)
  end
end

--- Writes a folder that Rille and transformers load, with any adapters merged in. The tokenizer that came with the
--- model goes along, unless the folder has one. Shards that were in the folder are removed.
---@param folder string
function Model:save(folder)
  check.self(self, Model, "save")
  fs.make_folder(check.type(folder, "string", "save: the folder"))
  if fs.kind(folder .. "/" .. origin.ADAPTER_CONFIG) then
    errors.raise("save: %s holds an adapter, which would be added to the saved model; choose another folder", folder)
  end
  transformers.save_weights(folder, lora.merged(self), self._stored)
  local dtype = self.dtype == "f32" and "float32" or "bfloat16"
  for _, config in ipairs({ self.config, self.config.text_config ~= json.null and self.config.text_config or nil }) do
    config.dtype = dtype
    config.torch_dtype = config.torch_dtype and dtype
  end
  transformers.save_config(folder, self.config, self._network.config_keys)
  self:_save_text_files(folder)
end

return Model
