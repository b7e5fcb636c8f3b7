--- `rille.rollout`: the engine that samples from a model's live weights. Calls from several tasks share its passes.
--- A prompt becomes sequences; in each step of the driver, the scheduler plans a pass and the runner computes it.
local Activations = require("rille.models.activations")
local Cache = require("rille.models.kv_cache")
local ChatFormat = require("rille.formats.chat.format")
local Conversation = require("rille.formats.chat.conversation")
local Driver = require("rille.engine.driver")
local Episode = require("rille.engine.episode")
local Pages = require("rille.engine.pages")
local Runner = require("rille.engine.runner")
local Scheduler = require("rille.engine.scheduler")
local Sequence = require("rille.engine.sequence")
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

--- The well-formed tool calls in a model's reply, as Qwen, Llama 3, Gemma 4, LFM, Mistral, SmolLM3 or Phi-4-mini write
--- them. Those in its reasoning do not count, and nothing in them is run. Qwen3.5's arguments get their types from the
--- sample's `tools`, and are strings without those.
---@param reply string|rille.Sample a sample also knows its tools, and whether its prompt opened the reasoning
---@return rille.ToolCall[]
function rollout.tool_calls(reply)
  local sample = type(reply) == "table" and reply or { text = reply } ---@type any
  local text = check.type(sample.text, "string", "tool_calls: the text")
  local tools = check.type(sample.tools or {}, "table", "tool_calls: the sample's tools")
  return tool_calls.find(text, sample.starts_in_reasoning, tools)
end

local LARGEST_WORD = 2 ^ 32 - 1

---@class rille.EngineOptions
---@field use_graph_capture? boolean record decode steps once, and replay them
---@field max_sequences? integer that run at once; 256 by default
---@field cache_tokens? integer room in the KV cache; by default 2 GiB of them, or an eighth of a GPU
---@field prefill_tokens? integer prompt tokens per pass, so a longer prompt goes in chunks; 2048 by default
---@field keep_prefixes? boolean the cache grows to `cache_tokens` before it evicts the prefixes of ended samples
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
---@field logprobs number[] of each token, before top-k, top-p and min-p
---@field text? string up to the stop token or text; nil if the engine has no tokenizer
---@field finish "stop"|"length"|"timeout" why it ended
---@field versions integer[] the `model.version` that drew each token
---@field entropy number the mean over its tokens
---@field starts_in_reasoning? boolean its prompt opened the reasoning, as with `<think>`

--- Samples from a model. Calls from several tasks share its passes.
---@class rille.Engine
---@field activations? rille.Activations with `keep_activations`, for the scoring option `activations`
---@field model rille.Model
---@field tokenizer? rille.Tokenizer
---@field format? rille.ChatFormat
---@field package runner rille.Runner
---@field _driver rille.Driver
---@field _chat_defaults? rille.ChatDefaults for agents' calls
---@field _keeps_call_order? boolean an agent's sequences stay in the order of their calls, as a critic needs them
local Engine = { __name = "engine" }
Engine.__index = Engine

local ENGINE_OPTIONS =
  { "use_graph_capture", "max_sequences", "cache_tokens", "prefill_tokens", "keep_prefixes", "keep_activations" }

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
  local function count(name, default)
    return check.integer(options[name] or default, "rollout.new: " .. name, 1)
  end
  local captures = check.type(options.use_graph_capture or false, "boolean", "rollout.new: use_graph_capture")
  local kept_tokens = check.integer(options.keep_activations or 0, "rollout.new: keep_activations", 0, 2 ^ 24)
  local activations = kept_tokens > 0 and Activations.new(model, kept_tokens) or nil
  local runner = Runner.new(model, captures, activations)
  local limits = {
    max_sequences = count("max_sequences", Scheduler.MAX_SEQUENCES),
    cache_tokens = count("cache_tokens", Cache.default_tokens(model._network, model.dtype, model.device)),
    prefill_tokens = count("prefill_tokens", Scheduler.PREFILL_TOKENS),
    keep_prefixes = check.type(options.keep_prefixes or false, "boolean", "rollout.new: keep_prefixes"),
    window = model._network.window,
    slot_tokens = Cache.slot_tokens(model._network, model.dtype),
  }
  local fields = { model = model, tokenizer = tokenizer, runner = runner, activations = activations }
  fields.format = tokenizer and ChatFormat.new(tokenizer, model)
  fields._driver = Driver.new(model, runner, limits, activations)
  return setmetatable(fields, Engine)
end

--- Does nothing: the engine reads the weights that are trained.
---@type fun(self: rille.Engine, step?: integer)
Engine.sync_weights = function() end

--- Totals since the engine was made: `tokens`, `prefill_tokens`, `reused_tokens`, `passes`, `preemptions` and
--- `graph_replays`. And in tokens, `cache_used`, `cache_peak` and `cache_capacity`.
---@return table<string, integer>
function Engine:stats()
  check.self(self, Engine, "stats")
  local counts, pages = self._driver.counts, self._driver.scheduler.cache.pages
  return {
    tokens = counts.tokens,
    prefill_tokens = counts.prefill_tokens,
    passes = counts.passes,
    preemptions = self._driver.scheduler.preemptions,
    cache_used = pages.pinned * Pages.SIZE,
    cache_peak = pages.made * Pages.SIZE,
    cache_capacity = self.runner.cache.capacity.full,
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
  "n", "max_new_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "step", "keys", "ignore_eos", "stop",
  "stop_ids",
}

---@param engine rille.Engine
---@param prompts (string|integer[])[]
---@param options rille.GenerateOptions
---@param what string
---@return rille.Request[] requests one for each prompt
---@return integer members samples of each
local function requests_for(engine, prompts, options, what)
  local settings = sampling.settings(options, what)
  local members = check.integer(options.n or 1, what .. ": n", 1, 2 ^ 20)
  local max_new_tokens = check.integer(options.max_new_tokens or 64, what .. ": max_new_tokens", 1)
  if options.keys ~= nil and #check.list(options.keys, what .. ": keys") ~= #prompts then
    errors.raise("%s: there are %d keys for %d prompts", what, #options.keys, #prompts)
  end
  local stopping, requests = Stopping.new(engine.model, engine.format, options), {}
  for i, prompt in ipairs(prompts) do
    local ids = prompt_ids(engine, prompt, max_new_tokens, what .. ": prompt " .. i)
    requests[i] = {
      prompt = ids,
      max_new_tokens = max_new_tokens,
      sampling = settings,
      stopping = stopping,
      seed = check.integer(options.seed or 0, what .. ": seed"),
      step = check.integer(options.step or 0, what .. ": step", 0, LARGEST_WORD),
      key = check.integer(options.keys and options.keys[i] or i, what .. ": a key", 0, LARGEST_WORD),
      drawn = 0,
      opens_reasoning = engine.format and engine.format:opens_reasoning(ids) or nil,
    }
  end
  return requests, members
end

--- Lets this engine sample even if its model is sharded, until the result is called. Every rank must call both.
---@return fun() release_weights
function Engine:_gather_weights()
  local release = self.model._pass:gather_weights()
  return function()
    if release then
      self.runner:forget_graphs()
      self._driver:outdate_cache()
      release()
    end
  end
end

--- Starts the sequences that `generate` would, and returns at once. The caller streams, awaits or cancels each.
---@param prompts (string|integer[])[]
---@param options? rille.GenerateOptions
---@return rille.Sequence[]
function Engine:_submit(prompts, options)
  check.list(prompts, "generate: prompts")
  options = check.options(options, GENERATE_OPTIONS, "generate")
  local requests, members = requests_for(self, prompts, options, "generate")
  local sequences = {}
  for _, request in ipairs(requests) do
    for member = 1, members do
      local sequence = Sequence.new(request, member)
      self._driver:submit(sequence)
      table.insert(sequences, sequence)
    end
  end
  return sequences
end

--- Samples `n` completions of each prompt; a prompt's samples are adjacent. What a prompt draws depends on its seed,
--- step and key, and never on the rest of the batch.
---@param prompts (string|integer[])[]
---@param options? rille.GenerateOptions
---@return rille.Sample[]
function Engine:generate(prompts, options)
  check.self(self, Engine, "generate")
  return Sequence.await_all(self:_submit(prompts, options))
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
  local requests, members = requests_for(self, encoded, options, "episodes")
  local places = {}
  for position = 1, #requests do
    for member = 1, members do
      table.insert(places, { position = position, member = member })
    end
  end
  return self._driver:as_one_rollout(async.map, places, function(place)
    local position, ok, result = place.position, false, Episode.AGAIN
    while result == Episode.AGAIN do
      local episode = Episode._new(self, requests[position], place.member, options, conversations[position])
      ok, result = xpcall(episode._run, errors.trace, episode, play, position, timeout or 0)
    end
    return ok and result or error(result, 0)
  end)
end

return rollout
