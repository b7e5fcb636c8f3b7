--- What every language model can do, whatever its architecture.
local async = require("rille.async")
local blocks = require("rille.models.blocks")
local check = require("rille.check")
local errors = require("rille.errors")
local fs = require("rille.fs")
local json = require("rille.json")
local lora = require("rille.models.lora")
local peft = require("rille.models.peft")
local safetensors = require("rille.safetensors")
local scope = require("rille.scope")
local scoring = require("rille.models.scoring")

--- What an architecture builds. Rows are tokens: x is [N, width], and q, k and v are [N, heads, head_width].
--- A block takes its number of heads from its weights, since tensor parallelism gives it a part of each.
---@class rille.Network
---@field embed fun(ids: rille.Tensor, positions: rille.Tensor): rille.Tensor
---@field angles? fun(positions: rille.Tensor): ... more arguments for each block
---@field blocks (fun(x: rille.Tensor, attend: rille.Attend, ...): rille.Tensor)[]
---@field norm rille.Layer
---@field head rille.Tensor [vocabulary, width]
---@field heads integer
---@field kv_heads integer
---@field head_width integer
---@field max_length integer

---@alias rille.Attend fun(q: rille.Tensor, k: rille.Tensor, v: rille.Tensor): rille.Tensor [N, heads * head_width]

---@class rille.Model
---@field config table config.json, as decoded
---@field dtype rille.Dtype
---@field device rille.Device
---@field vocab_size integer
---@field max_length integer the most tokens that a sequence may have
---@field eos_ids integer[]
---@field version integer how many updates optimizers have made since it was loaded
---@field lora? rille.LoraSettings of its adapters, if it has any
---@field _linears table<string, rille.Layer> the blocks' linear layers, by name
---@field _lease rille.Lease
---@field _name string
---@field _folder string
---@field _generation_config? table
---@field _network rille.Network
---@field _weights table<string, rille.Tensor>
---@field _spread? rille.Spread how it lies across ranks, if it does
local Model = { __name = "model" }
Model.__index = Model

--- Iterates over (name, tensor) in name order; tied weights come once. Frozen weights and adapters are both here.
---@return fun(): string?, rille.Tensor?
function Model:parameters()
  check.self(self, Model, "parameters")
  local names, index = json.keys(self._weights), 0
  return function()
    index = index + 1
    return names[index], self._weights[names[index]]
  end
end

--- The final hidden state of each row.
---@param rows rille.BatchTensors
---@param options rille.PassOptions
---@return rille.Tensor
function Model:_hidden(rows, options)
  if self._spread and not self._spread.is_whole then
    return self._spread:decode(rows, options)
  elseif async.state().graph then
    async.state().graph:prepare_with(lora.check_recorded, self, self.lora)
  end
  local network = self._network
  local x, run_block = scope(network.embed, rows.ids, rows.positions), blocks.runner(network, rows, options)
  for layer = 1, #network.blocks do
    x = run_block(layer, x)
  end
  return network.norm(x)
end

--- A weight with all its elements, wherever they lie.
---@param name string
---@return rille.Tensor
function Model:_whole(name)
  return self._spread and self._spread:whole(name) or self._weights[name]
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
  return scoring.run(scoring.logprobs, self, scoring.of_sequences(self, sequences), options, "logprobs")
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
  return scoring.run(scoring.logprobs, self, scoring.of_groups(self, groups, call), options, call)
end

--- For each completion, the final hidden state from which each token is predicted, and the one after the last.
---@param groups rille.ScoringGroup[]
---@param options? rille.ScoringOptions
---@return rille.Tensor states [tokens + completions, width]
function Model:completion_states(groups, options)
  local call = "completion_states"
  check.self(self, Model, call)
  return scoring.run(scoring.states, self, scoring.of_groups(self, groups, call), options, call)
end

--- Calls `fn(...)`, and makes other tasks' updates wait until it returns: for a forward pass with its backward.
---@param fn function
---@param ... any
---@return any ...
function Model:hold_weights(fn, ...)
  check.self(self, Model, "hold_weights")
  return self._lease:read(check.type(fn, "function", "hold_weights: its first argument"), ...)
end

--- Freezes the weights, and adds an adapter to each linear layer of the blocks. Make optimizers and engines afterwards.
---@param options { rank: integer, alpha: number?, seed: integer? } alpha is twice the rank by default
function Model:add_lora(options)
  check.self(self, Model, "add_lora")
  scope(function()
    lora.attach(self, lora.initial(self, options))
  end)
end

--- As `add_lora`, with the adapters that PEFT or `save_adapter` wrote.
---@param name string a folder, or a name on the Hugging Face hub
function Model:load_adapter(name)
  check.self(self, Model, "load_adapter")
  check.type(name, "string", "load_adapter: the folder")
  scope(function()
    lora.attach(self, peft.read(self, name))
  end)
end

--- Writes the adapters alone, as PEFT loads them.
---@param folder string
function Model:save_adapter(folder)
  check.self(self, Model, "save_adapter")
  if not self.lora then
    errors.raise("save_adapter: %s has no adapters; call add_lora first, or use save", self._name)
  end
  scope(peft.write, self, check.type(folder, "string", "save_adapter: the folder"))
end

local TOKENIZER_FILES = { "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja" }

--- Writes a folder that Rille and transformers load, with any adapters merged in. The tokenizer that came with the
--- model goes along, unless the folder has one.
---@param folder string
function Model:save(folder)
  check.self(self, Model, "save")
  fs.make_folder(check.type(folder, "string", "save: the folder"))
  safetensors.save(folder .. "/model.safetensors", lora.merged(self))
  local dtype = (self.dtype == "f32" or self.lora) and "float32" or "bfloat16"
  self.config.dtype, self.config.torch_dtype = dtype, self.config.torch_dtype and dtype
  fs.write(folder .. "/config.json", json.encode(self.config, { indent = 2 }) .. "\n")
  if self._generation_config then
    fs.write(folder .. "/generation_config.json", json.encode(self._generation_config, { indent = 2 }) .. "\n")
  end
  for _, name in ipairs(fs.kind(folder .. "/tokenizer.json") and {} or TOKENIZER_FILES) do
    if fs.kind(self._folder .. "/" .. name) then
      fs.write(folder .. "/" .. name, fs.read(self._folder .. "/" .. name))
    end
  end
end

---@return string
function Model:__tostring()
  local count = 0
  for _, tensor in pairs(self._weights) do
    count = count + tensor._count
  end
  local kind = self.lora and ("%s, LoRA of rank %d"):format(self.dtype, self.lora.rank) or self.dtype
  return ("%s (%s, %.4gM parameters, %s)"):format(self._name, self.config.model_type, count / 1e6, kind)
end

return Model
