--- An episode's own OpenAI endpoint, through which an agent in any program calls the policy. It notes the ids that were
--- sampled, so that the agent's text is never encoded again for training.
local Refusal = require("rille.engine.openai.refusal")
local Sequence = require("rille.engine.sequence")
local Transcript = require("rille.engine.transcript")
local async = require("rille.base.async")
local digest = require("rille.base.digest")
local errors = require("rille.base.errors")
local openai = require("rille.engine.openai")
local tables = require("rille.base.tables")
local uv = require("luv")

---@class rille.Endpoint: rille.ApiBackend
---@field url string
---@field transcript rille.Transcript
---@field failure? any what a pass raised
---@field package episode rille.Episode
---@field package number string in its path
---@field package page_table rille.PageTable
---@field package cached integer[] the ids that it was last used for
---@field package asked table<string, integer> how many choices each prompt has had, by its hash
---@field package sequences? rille.Sequence[] of the call that is being answered
---@field package waiters function[] the calls after that
---@field package is_closed? boolean
local Endpoint = {}
Endpoint.__index = Endpoint

--- An engine's endpoints share a server, which is open for as long as there is any.
---@class rille.EndpointHost
---@field server rille.HttpServer
---@field endpoints table<string, rille.Endpoint> by the number in their path

---@type table<rille.Engine, rille.EndpointHost>
local hosts = {}
local opened = 0

local OVER = "this endpoint's episode is over"

---@return rille.EndpointHost
local function open_host()
  local endpoints = {}
  local server = openai.listen("127.0.0.1", 0, function(request)
    local number, path = request.path:match("^/episodes/(%d+)(/.*)")
    if not endpoints[number] then
      Refusal.raise(404, number and OVER or "call the base_url that the episode was given", "unknown_url")
    end
    openai.answer(request, endpoints[number], path)
  end)
  return { server = server, endpoints = endpoints }
end

---@param episode rille.Episode
---@return rille.Endpoint
function Endpoint.open(episode)
  local host = hosts[episode._engine] or open_host()
  hosts[episode._engine] = host
  opened = opened + 1
  local self = setmetatable({ episode = episode, engine = episode._engine, name = "policy" }, Endpoint)
  self.number = tostring(opened)
  self.url = ("%s/episodes/%s/v1"):format(host.server.url, self.number)
  self.key = digest.of("sha256", assert(uv.random(32))):sub(1, 32)
  self.defaults = self.engine._chat_defaults or {}
  self.transcript = Transcript.new()
  self.page_table = { slots = {}, pages = {}, has_next_turn = true }
  self.cached, self.asked, self.waiters = {}, {}, {}
  host.endpoints[self.number] = self
  return self
end

--- Stops the call that is being answered, and refuses any other.
function Endpoint:close()
  self.is_closed = true
  for _, sequence in ipairs(self.sequences or {}) do
    sequence:cancel()
  end
  self.engine._driver.scheduler:release(self.page_table)
  local host = hosts[self.engine]
  host.endpoints[self.number] = nil
  if not next(host.endpoints) then
    host.server:close()
    hosts[self.engine] = nil
  end
end

--- Whether the agent waits for the model.
---@return boolean
function Endpoint:is_busy()
  return self.sequences ~= nil
end

--- The most tokens for each of a call's choices. Raises if the episode has none left.
---@param self rille.Endpoint
---@param call rille.ApiCall
---@param prompt integer[]
---@return integer
local function room_for(self, call, prompt)
  local episode, context = self.episode, self.engine.model.max_length
  local left = math.floor(episode:_tokens_left() / call.n)
  episode._has_run_out = left < 1 or #prompt >= context
  if left < 1 then
    local text = "the episode has used up its %d tokens (--max-new-tokens)"
    Refusal.raise(400, text:format(episode._request.max_new_tokens), "episode_tokens_exceeded")
  elseif #prompt >= context then
    local text = "the maximum context length is %d tokens, but the prompt has %d"
    Refusal.raise(400, text:format(context, #prompt), "context_length_exceeded")
  end
  return math.min(left, context - #prompt, call.max_tokens or call:most_tokens())
end

--- A call's sequences. How to sample is the run's choice, since training must score them alike. A turn's random stream
--- is known by its prompt and by how often that was asked, which no order of arrival changes.
---@param self rille.Endpoint
---@param call rille.ApiCall
---@param prompt integer[]
---@param hash string of the prompt
---@return rille.Sequence[]
local function sequences_for(self, call, prompt, hash)
  local episode, sequences, room = self.episode, {}, room_for(self, call, prompt)
  if tables.common_length(prompt, self.cached) < #self.cached then
    self.engine._driver.scheduler:release(self.page_table)
  end
  call:stop_at(episode._options)
  for choice = 1, call.n do
    local request = tables.overlay({}, episode._request)
    local stream = ("%.17g %s %d"):format(request.seed, hash, (self.asked[hash] or 0) + choice)
    request.seed = digest.integer(stream)
    request.prompt, request.max_new_tokens = prompt, room
    request.stopping, request.top_logprobs = call.stopping, call.top_logprobs
    request.opens_reasoning = call.opens_reasoning or nil
    sequences[choice] = Sequence.new(request, episode.member, choice == 1 and self.page_table or nil)
  end
  return sequences
end

--- Answers a call whole, also one that streams: what is recorded must not depend on when the agent stops reading.
---@param call rille.ApiCall
---@return rille.Sequence[]
function Endpoint:start(call)
  if not call.conversation and call.prompts[2] then
    Refusal.raise(400, "an episode's call takes one prompt", "invalid_value", "prompt")
  end
  while self.sequences do
    async._wait_in(self.waiters)
  end
  if self.is_closed then
    Refusal.raise(404, OVER)
  end
  local news = self.transcript:encode(call)
  local hash = digest.of("sha256", table.concat(call.prompts[1], " "))
  local sequences = sequences_for(self, call, call.prompts[1], hash)
  for _, sequence in ipairs(sequences) do
    self.engine._driver:submit(sequence)
  end
  self.sequences = sequences
  local ok, replies = xpcall(Sequence.await_all, errors.trace, sequences)
  self.sequences = nil
  async._wake_all(self.waiters)
  if not ok or self.is_closed then
    self.engine._driver.scheduler:release(self.page_table)
    if not (ok or async.is_cancelled()) then
      self.failure = replies
    end
    Refusal.raise(ok and 404 or 500, ok and OVER or "sampling failed, and the run will say why")
  end
  self.cached = sequences[1].ids
  self.asked[hash] = (self.asked[hash] or 0) + call.n
  for i, reply in ipairs(replies) do
    self.transcript:add(call, reply)
    reply.text = call.opening and call:text_before(0) .. reply.text or reply.text
    self.episode:_note_call(i == 1 and news or {}, reply)
  end
  return sequences
end

return Endpoint
