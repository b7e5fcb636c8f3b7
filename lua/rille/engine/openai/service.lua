--- A model for any client, as `rille serve` offers it: each call says how to sample, and the queue has a limit.
local Refusal = require("rille.engine.openai.refusal")
local Sequence = require("rille.engine.sequence")
local digest = require("rille.base.digest")
local json = require("rille.base.json")
local openai = require("rille.engine.openai")
local response = require("rille.engine.openai.response")
local sampling = require("rille.nn.ops.sampling")
local tables = require("rille.base.tables")
local uv = require("luv")

---@class rille.ServiceOptions
---@field name string
---@field key? string
---@field defaults rille.ChatDefaults
---@field max_queue integer choices that may wait to start

---@class rille.Service: rille.ApiBackend, rille.ServiceOptions
---@field context integer the most tokens of a prompt with its answer
local Service = {}
Service.__index = Service

--- As OpenAI has it.
local COMPLETION_TOKENS = 16

---@param engine rille.Engine
---@param options rille.ServiceOptions
---@return rille.Service
function Service.new(engine, options)
  local context = math.min(engine.model.max_length, engine._driver.scheduler.limits.cache_tokens)
  return setmetatable(tables.overlay({ engine = engine, context = context }, options), Service)
end

--- What `logit_bias` and the two penalties add to the logits; nil if they add nothing.
---@param given table<string, any>
---@return (fun(tokens: integer[]): table<integer, number>)?
local function biases_of(given)
  local presence, frequency = given.presence_penalty or 0, given.frequency_penalty or 0
  if presence == 0 and frequency == 0 and not next(given.logit_bias or {}) then
    return nil
  end
  return function(tokens)
    local biases, is_seen = tables.overlay({}, given.logit_bias), {}
    for _, id in ipairs(tokens) do
      biases[id] = (biases[id] or 0) - frequency - (is_seen[id] and 0 or presence)
      is_seen[id] = true
    end
    return biases
  end
end

---@param self rille.Service
---@param call rille.ApiCall
---@param prompt integer[]
---@return integer
local function answer_tokens(self, call, prompt)
  local room = self.context - #prompt
  if room < (call.max_tokens or 1) then
    local text = "the maximum context length is %d tokens%s, but the prompt has %d and the answer may have %d"
    local cause = self.context < self.engine.model.max_length and " (--cache-tokens)" or ""
    local param = call.conversation and "messages" or "prompt"
    text = text:format(self.context, cause, #prompt, call.max_tokens or 1)
    Refusal.raise(400, text, "context_length_exceeded", room < 1 and param or "max_tokens")
  end
  return call.max_tokens or math.min(room, call.conversation and call:most_tokens() or COMPLETION_TOKENS)
end

--- With a seed, a call draws what `engine:generate` does.
---@param call rille.ApiCall
---@return rille.Sequence[]
function Service:start(call)
  call:encode()
  local given, sequences = call.fields, {}
  local wanted = { temperature = given.temperature, top_p = given.top_p, min_p = given.min_p }
  wanted.top_k = math.max(0, given.top_k or 0)
  local settings, seed = sampling.settings(wanted, "the request"), given.seed or digest.integer(assert(uv.random(16)))
  settings.scoring_temperature = 1 -- log-probs are the model's own, as in vLLM
  for key, prompt in ipairs(call.prompts) do
    local request = { prompt = prompt, sampling = settings, seed = seed, step = 0, key = key, drawn = 0 }
    request.max_new_tokens = answer_tokens(self, call, prompt)
    request.stopping, request.top_logprobs = call.stopping, call.top_logprobs
    request.biases = biases_of(given)
    for member = 1, call.n do
      table.insert(sequences, Sequence.new(request, member))
    end
  end
  local waiting = self.engine._driver.scheduler:count_waiting()
  if waiting > 0 and waiting + #sequences > self.max_queue then
    local text = "the queue is full, with %d of %d choices (--max-queue); try again soon"
    Refusal.raise(429, text:format(waiting, self.max_queue), "queue_full")
  end
  for _, sequence in ipairs(sequences) do
    self.engine._driver:submit(sequence)
  end
  return sequences
end

--- Starts to listen. /health needs no key.
---@param host string numeric
---@param port integer
---@return rille.HttpServer
function Service:listen(host, port)
  return openai.listen(host, port, function(request)
    if request.path == "/health" and request:read() then
      request:respond(200, response.JSON, json.encode({ status = "ok" }))
    else
      openai.answer(request, self, request.path)
    end
  end)
end

return Service
