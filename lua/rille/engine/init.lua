--- `rille.rollout`: the engine that samples from a model's live weights. Calls from several tasks share its passes.
local Activations = require("rille.models.activations")
local Cache = require("rille.models.kv_cache")
local ChatFormat = require("rille.formats.chat.format")
local Conversation = require("rille.formats.chat.conversation")
local Driver = require("rille.engine.driver")
local Episode = require("rille.engine.episode")
local Pages = require("rille.engine.pages")
local Runner = require("rille.engine.runner")
local Scheduler = require("rille.engine.scheduler")
local Stopping = require("rille.engine.stopping")
local async = require("rille.base.async")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local escapes = require("rille.formats.chat.escapes")
local messages = require("rille.formats.chat.messages")
local sampling = require("rille.nn.ops.sampling")
local tables = require("rille.base.tables")
local tool_calls = require("rille.formats.chat.tool_calls")

local rollout = {}

--- The well-formed tool calls in a model's reply: JSON between `<tool_call>` tags, as Qwen writes them, or the whole
--- text, as Llama 3 does. Those in its reasoning do not count, and nothing in them is run.
---@param reply string|rille.Sample a sample also knows whether its prompt opened the reasoning
---@return rille.ToolCall[]
function rollout.tool_calls(reply)
  local sample = type(reply) == "table" and reply or { text = reply } ---@type any
  return tool_calls(check.type(sample.text, "string", "tool_calls: the text"), sample.starts_in_reasoning)
end

local LARGEST_WORD = 2 ^ 32 - 1

---@class rille.EngineOptions
---@field use_graph_capture? boolean record decode steps once, and replay them
---@field max_sequences? integer that run at once; 256 by default
---@field cache_tokens? integer room in the KV cache; by default 2 GiB of them, or an eighth of a GPU
---@field prefill_tokens? integer prompt tokens per pass; 2048 by default
---@field keep_activations? integer tokens whose matrix products are kept for the training pass; 0 by default

---@class rille.GenerateOptions: rille.SamplingOptions
---@field n? integer samples per prompt, 1 by default
---@field max_new_tokens? integer 64 by default
---@field ignore_eos? boolean go on past the model's end tokens
---@field stop? string|string[] text that ends a sample
---@field stop_ids? integer[] tokens that end a sample
---@field step? integer with the seed and the keys, picks the random streams; 0 by default
---@field keys? integer[] one per prompt; its position by default

--- One completion of a prompt.
---@class rille.Sample
---@field tokens integer[] with the stop token
---@field logprobs number[] of each token, before top-k and top-p
---@field text? string up to the stop token or text; nil if the engine has no tokenizer
---@field finish "stop"|"length"|"timeout" why it ended
---@field versions integer[] the `model.version` that drew each token
---@field entropy number the mean over its tokens
---@field starts_in_reasoning? boolean its prompt opened a `<think>` block

---@class rille.Request
---@field sampling rille.Sampling
---@field seed integer
---@field step integer
---@field key integer
---@field opens_reasoning? boolean
---@field drawn integer tokens of earlier turns; the random streams go on from there

---@class rille.Sequence
---@field member integer

--- Samples from a model. Calls from several tasks share its passes.
---@class rille.Engine
---@field activations? rille.Activations with `keep_activations`, for the scoring option `activations`
---@field model rille.Model
---@field tokenizer? rille.Tokenizer
---@field format? rille.ChatFormat
---@field package runner rille.Runner
---@field package driver rille.Driver
local Engine = { __name = "engine" }
Engine.__index = Engine

local ENGINE_OPTIONS = { "use_graph_capture", "max_sequences", "cache_tokens", "prefill_tokens", "keep_activations" }

--- Makes an engine that samples from the model's live weights.
---@param model rille.Model
---@param tokenizer? rille.Tokenizer without one, prompts are id lists and samples have no text
---@param options? rille.EngineOptions
---@return rille.Engine
function rollout.new(model, tokenizer, options)
  if check.describe(model) ~= "a model" or tokenizer ~= nil and check.describe(tokenizer) ~= "a tokenizer" then
    errors.raise(
      "rollout.new needs a model and a tokenizer, got %s and %s",
      check.describe(model),
      check.describe(tokenizer)
    )
  end
  options = check.options(options, ENGINE_OPTIONS, "rollout.new")
  local captures = check.type(options.use_graph_capture or false, "boolean", "rollout.new: use_graph_capture")
  local kept_tokens = check.integer(options.keep_activations or 0, "rollout.new: keep_activations", 0, 2 ^ 24)
  local activations = kept_tokens > 0 and Activations.new(model, kept_tokens) or nil
  local runner = Runner.new(model, captures, activations)
  local affordable = Cache.default_tokens(model._network, model.dtype, model.device)
  local limits = {
    max_sequences = check.integer(options.max_sequences or Scheduler.MAX_SEQUENCES, "rollout.new: max_sequences", 1),
    cache_tokens = check.integer(options.cache_tokens or affordable, "rollout.new: cache_tokens", 1),
    prefill_tokens = check.integer(
      options.prefill_tokens or Scheduler.PREFILL_TOKENS,
      "rollout.new: prefill_tokens",
      1
    ),
  }
  local fields = { model = model, tokenizer = tokenizer, runner = runner, activations = activations }
  fields.format = tokenizer and ChatFormat.new(tokenizer, model)
  fields.driver = Driver.new(model, runner, limits, activations)
  return setmetatable(fields, Engine)
end

--- Does nothing: the engine reads the weights that are trained.
---@type fun(self: rille.Engine, step?: integer)
Engine.sync_weights = function() end

--- Totals since the engine was made: `tokens`, `prefill_tokens`, `reused_tokens`, `passes` and `graph_replays`. And in
--- tokens, `cache_used`, `cache_peak` and `cache_capacity`.
---@return table<string, integer>
function Engine:stats()
  check.self(self, Engine, "stats")
  local counts, pages = self.driver.counts, self.driver.scheduler.pages
  return {
    tokens = counts.tokens,
    prefill_tokens = counts.prefill_tokens,
    passes = counts.passes,
    cache_used = pages.used * Pages.SIZE,
    cache_peak = pages.made * Pages.SIZE,
    cache_capacity = self.runner.cache.capacity,
    graph_replays = self.runner.graphs and self.runner.graphs.replays or 0,
    reused_tokens = self.activations and self.activations.lookups or 0,
  }
end

---@param engine rille.Engine
---@param prompt any
---@param max_new_tokens integer
---@param what string
---@return integer[]
local function prompt_ids(engine, prompt, max_new_tokens, what)
  if type(prompt) == "string" and engine.tokenizer then
    prompt = errors.at(what, engine.tokenizer._encode_prompt, engine.tokenizer, escapes.none(prompt))
  end
  engine.model:_check_ids(prompt, what)
  if #prompt == 0 then
    errors.raise("%s is empty", what)
  elseif #prompt + max_new_tokens > engine.model.max_length then
    local text = "%s has %d tokens; with %d new ones that is over the model's limit of %d"
    errors.raise(text, what, #prompt, max_new_tokens, engine.model.max_length)
  end
  return prompt
end

-- stylua: ignore
local GENERATE_OPTIONS = {
  "n", "max_new_tokens", "temperature", "top_p", "top_k", "seed", "step", "keys", "ignore_eos", "stop", "stop_ids",
}

---@param engine rille.Engine
---@param prompts (string|integer[])[]
---@param options rille.GenerateOptions
---@param what string
---@return rille.Request[]
local function requests_for(engine, prompts, options, what)
  local settings, requests = sampling.settings(options, what), {}
  local members = check.integer(options.n or 1, what .. ": n", 1, 2 ^ 20)
  local max_new_tokens = check.integer(options.max_new_tokens or 64, what .. ": max_new_tokens", 1)
  if options.keys ~= nil and #check.list(options.keys, what .. ": keys") ~= #prompts then
    errors.raise("%s: there are %d keys for %d prompts", what, #options.keys, #prompts)
  end
  for i, prompt in ipairs(prompts) do
    requests[i] = {
      prompt = prompt_ids(engine, prompt, max_new_tokens, what .. ": prompt " .. i),
      max_new_tokens = max_new_tokens,
      sampling = settings,
      seed = check.integer(options.seed or 0, what .. ": seed"),
      step = check.integer(options.step or 0, what .. ": step", 0, LARGEST_WORD),
      key = check.integer(options.keys and options.keys[i] or i, what .. ": a key", 0, LARGEST_WORD),
      drawn = 0,
      sequences = {},
    }
    for member = 1, members do
      requests[i].sequences[member] = { member = member, cached = { slots = {}, pages = {} } }
    end
  end
  return requests
end

--- Runs the requests' sequences, each of which has its member and its part of the cache.
---@param requests rille.Request[]
---@param options rille.GenerateOptions how they stop
---@return rille.Sample[]
function Engine:_sample(requests, options)
  local stopping, sequences, samples = Stopping.new(self.model, self.format, options), {}, {}
  local call = { stopping = stopping, requests = requests }
  for _, request in ipairs(requests) do
    request.call = call
    request.opens_reasoning = self.format and self.format:opens_reasoning(request.prompt) or nil
    for _, sequence in ipairs(request.sequences) do
      sequence.request, sequence.tokens, sequence.logprobs, sequence.versions = request, {}, {}, {}
      sequence.entropy, sequences[#sequences + 1] = 0, sequence
    end
  end
  call.unfinished = #sequences
  if sequences[1] then
    self.driver:complete(call)
  end
  for i, sequence in ipairs(sequences) do
    samples[i] = {
      tokens = sequence.tokens,
      logprobs = sequence.logprobs,
      versions = sequence.versions,
      text = stopping:text(sequence.tokens),
      finish = sequence.finish,
      entropy = sequence.entropy / #sequence.tokens,
      starts_in_reasoning = sequence.request.opens_reasoning,
    }
  end
  return samples
end

--- Calls `fn`, during which this engine can sample even if its model lies across ranks. Every rank must call it.
---@param fn function
---@return any result the first result of `fn`
function Engine:_with_weights(fn)
  return self.model._pass:with_full_weights(fn, function()
    self.runner:forget_graphs()
  end)
end

---@param cached rille.Cached
function Engine:_drop(cached)
  self.driver.scheduler:drop(cached)
end

--- Samples `n` completions of each prompt; a prompt's samples are adjacent. What a prompt draws depends on its seed,
--- step and key, and never on the rest of the batch.
---@param prompts (string|integer[])[]
---@param options? rille.GenerateOptions
---@return rille.Sample[]
function Engine:generate(prompts, options)
  check.self(self, Engine, "generate")
  check.list(prompts, "generate: prompts")
  options = check.options(options, GENERATE_OPTIONS, "generate")
  return self:_sample(requests_for(self, prompts, options, "generate"), options)
end

--- As `generate`, but each sample is made by `play(episode, the prompt's position)`, which runs as a task of its own.
--- `max_new_tokens` counts all of an episode's turns.
---@param prompts (string|integer[]|rille.Conversation)[]
---@param play fun(episode: rille.Episode, position: integer): any
---@param options? rille.GenerateOptions
---@return rille.Sample[]
function Engine:episodes(prompts, play, options)
  check.self(self, Engine, "episodes")
  check.type(play, "function", "episodes: its second argument")
  local encoded, conversations = {}, {}
  for i, prompt in ipairs(check.list(prompts, "episodes: prompts")) do
    encoded[i] = prompt
    if type(prompt) == "table" and prompt.messages and self.format then
      local variables = tables.overlay({}, prompt)
      variables.messages = nil
      local list = messages.read(check.list(prompt.messages, "episodes: messages"), "messages")
      conversations[i] = Conversation.new(self.format, list, variables)
      encoded[i] = self.tokenizer:_encode_part(conversations[i]:prompt())
    end
  end
  return self:_episodes(encoded, conversations, play, options)
end

--- As `episodes`, for prompts that are encoded already.
---@param encoded (string|integer[])[]
---@param conversations table<integer, rille.ChatConversation> of those to which messages can be added
---@param play fun(episode: rille.Episode, position: integer): any
---@param options? rille.GenerateOptions
---@param timeout? number seconds that each may wait on its own code
---@return rille.Sample[]
function Engine:_episodes(encoded, conversations, play, options, timeout)
  options = check.options(options, GENERATE_OPTIONS, "episodes")
  local starts = {}
  for i, request in ipairs(requests_for(self, encoded, options, "episodes")) do
    for member = 1, #request.sequences do
      starts[#starts + 1] = { request = request, member = member, number = i, conversation = conversations[i] }
      starts[#starts].timeout = timeout or 0
    end
  end
  return async.map(starts, function(start)
    return Episode.run(self, start, options, play)
  end)
end

return rollout
