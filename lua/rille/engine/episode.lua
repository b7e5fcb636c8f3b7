--- One sample made over several turns. What the model drew is kept as ids and never encoded again; what tools and
--- users add stands between them as inserts, which are not trained on.
local Sequence = require("rille.engine.sequence")
local Stopping = require("rille.engine.stopping")
local async = require("rille.base.async")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local escapes = require("rille.formats.chat.escapes")
local messages = require("rille.formats.chat.messages")
local tables = require("rille.base.tables")
local time_limit = require("rille.base.async.time_limit")
local tool_calls = require("rille.formats.chat.tool_calls")
local tool_results = require("rille.formats.chat.tool_results")
local utf8 = require("rille.base.utf8")

local extend = tables.extend

--- A prompt that goes through the chat template. Any other key is a variable of the template.
---@class rille.Conversation: table<string, any>
---@field messages table[]
---@field tools? table[]

---@alias rille.Turn { role: string, text: string? }

---@class rille.Sample
---@field inserts? rille.Inserts of an episode: what stands between its turns
---@field turns? rille.Turn[] of an episode, after the prompt
---@field tools? table[] the schemas that the model was shown, in an episode's turn and in a recipe
---@field result? any what the episode's function returned
---@field timed_out? string set, as a message, if a recipe's episode ran out of time or could not begin
---@field sequences? integer of an agent's episode: 1 if all its calls joined
---@field has_run_out? boolean of an episode that has used up its tokens or the context

--- One sample that is made over several turns. Seed your own draws from `step`, `key` and `member`.
---@class rille.Episode
---@field step integer
---@field key integer of its prompt
---@field member integer its number among the prompt's episodes
---@field prompt? string in a recipe, as a reward sees it
---@field row? table in a recipe, the row of the data
---@field [string] any for your own use
---@field _engine rille.Engine
---@field _request rille.Request its prompt and its settings
---@field _options rille.GenerateOptions
---@field package _conversation? rille.ChatConversation
---@field package _ids integer[] all so far
---@field package _unread integer[] those of them that came after the last turn
---@field package _messages table[] that are not yet among them
---@field package _deferred function[]
---@field _has_run_out? boolean
---@field package _endpoint? rille.Endpoint
---@field package _page_table rille.PageTable shared by its turns, for prefix caching
---@field package _sample rille.Sample
---@field package _state "open"|"generating"|"over"
local Episode = { __name = "episode" }
Episode.__index = Episode

--- What an episode's function raises to have a fresh episode played in its place.
Episode.AGAIN = {}

--- For each deferred function, while the run is stopping.
local SECONDS_WHEN_CANCELLED = 10

local TIMED_OUT = "the episode waited %g s on its own code (--episode-timeout)"

local OUT_OF_ROOM = setmetatable({}, {
  __tostring = function()
    return "the episode has no room for another token"
  end,
})

---@param engine rille.Engine
---@param request rille.Request
---@param member integer
---@param options rille.GenerateOptions
---@param conversation? rille.ChatConversation
---@return rille.Episode
function Episode._new(engine, request, member, options, conversation)
  return setmetatable({
    step = request.step,
    key = request.key,
    member = member,
    _engine = engine,
    _request = request,
    _options = options,
    _conversation = conversation,
    _ids = extend({}, request.prompt),
    _unread = {},
    _messages = {},
    _deferred = {},
    _page_table = { slots = {}, pages = {}, has_next_turn = true },
    _sample = { tokens = {}, logprobs = {}, versions = {}, inserts = {}, turns = {}, entropy = 0 },
    _state = "open",
  }, Episode)
end

---@param self rille.Episode
---@param method string
local function check_open(self, method)
  check.self(self, Episode, method)
  if self._state ~= "open" then
    errors.raise("%s: the episode is %s", method, self._state == "over" and "over" or "generating in another task")
  end
end

--- Messages wait until now because templates join some, such as the results of several tools.
---@param self rille.Episode
local function write_messages(self)
  if self._messages[1] then
    tool_results.label(self._messages, tool_calls.find(self._sample.text, self._sample.starts_in_reasoning))
    local ids = assert(self._conversation):between_turns(self._messages, self._ids[#self._ids])
    self._messages = {}
    extend(self._ids, ids)
    extend(self._unread, ids)
  end
end

--- Adds a message, such as `{ role = "tool", content = "12" }`, as the chat template writes it. A control token's name
--- in it stays text, and bytes that are not UTF-8 become U+FFFD. Tools' results answer the last turn's calls in their
--- order, unless they have a `name` or a `tool_call_id`.
---@param message table
function Episode:add_message(message)
  check_open(self, "add_message")
  if type(message) ~= "table" or type(message.role) ~= "string" or type(message.content) ~= "string" then
    errors.raise('add_message: a message is like { role = "tool", content = "text" }, with text for both')
  elseif not self._conversation then
    errors.raise("add_message: the prompt did not go through a chat template; use append")
  elseif not self._sample.tokens[1] then
    errors.raise("add_message: the model has not answered yet; the first messages belong in the prompt")
  end
  local copy = messages.read_one(message, "add_message")
  for key, value in pairs(copy) do
    if type(value) == "string" then
      copy[key] = utf8.repair(value)
    end
  end
  table.insert(self._messages, copy)
  table.insert(self._sample.turns, { role = copy.role, text = copy.content })
end

--- Adds text or ids as they are, with no template.
---@param content string|integer[]
---@param options? { split_special_tokens: boolean? } that keeps control tokens' names as text, for a tool's reply
function Episode:append(content, options)
  check_open(self, "append")
  local splits = check.options(options, { "split_special_tokens" }, "append").split_special_tokens
  write_messages(self)
  local tokenizer, ids = self._engine.tokenizer, content
  if type(content) == "string" and tokenizer then
    local escape = splits and self._engine.format.escape or escapes.none
    ids = tokenizer:_encode_part(escape(utf8.repair(content)), self._ids[#self._ids])
  end
  self._engine.model:_check_ids(ids, "append: what is added")
  ---@cast ids integer[]
  extend(self._ids, ids)
  extend(self._unread, ids)
  table.insert(self._sample.turns, { role = "tool", text = tokenizer and tokenizer:_decode_part(ids) })
end

--- Adds a reply's tokens to the sample.
---@param self rille.Episode
---@param reply rille.Sample
---@param insert rille.Insert what stands before it
local function add_tokens(self, reply, insert)
  local sample = self._sample
  if next(insert) then
    sample.inserts[#sample.tokens + 1] = insert
  end
  for _, field in ipairs({ "tokens", "logprobs", "versions" }) do
    extend(sample[field], reply[field])
  end
  extend(self._ids, reply.tokens)
  sample.entropy = sample.entropy + (reply.entropy - sample.entropy) * (#reply.tokens / #sample.tokens)
end

--- Makes a reply the sample's latest turn.
---@param self rille.Episode
---@param reply rille.Sample
local function add_turn(self, reply)
  local sample = self._sample
  sample.text, sample.finish = reply.text, reply.finish
  sample.starts_in_reasoning = reply.starts_in_reasoning
  table.insert(sample.turns, { role = "assistant", text = reply.text })
end

--- How many more it may sample.
---@return integer
function Episode:_tokens_left()
  return self._request.max_new_tokens
    - #self._sample.tokens
    - (self._endpoint and self._endpoint.transcript.tokens or 0)
end

-- Not the temperature: training scores a whole sample at one.
local TURN_OPTIONS = { "max_new_tokens", "stop", "stop_ids", "ignore_eos" }

--- Samples the model's next turn. If the episode has used up its tokens or the model's context, it ends here instead,
--- by an error that `pcall` can catch. The options hold for this turn only.
---@param options? { max_new_tokens: integer?, stop: (string|string[])?, stop_ids: integer[]?, ignore_eos: boolean? }
---@return rille.Sample
function Episode:generate(options)
  check_open(self, "generate")
  options = setmetatable({}, { __index = check.options(options, TURN_OPTIONS, "generate") })
  write_messages(self)
  local engine, drawn = self._engine, #self._sample.tokens
  local room = math.min(self:_tokens_left(), engine.model.max_length - #self._ids)
  if room < 1 then
    self._has_run_out = true
    error(OUT_OF_ROOM, 0)
  end
  for _, key in ipairs({ "stop", "stop_ids", "ignore_eos" }) do
    if options[key] == nil then
      options[key] = self._options[key]
    end
  end
  local request = tables.overlay({}, self._request)
  request.prompt = self._ids
  request.drawn = drawn
  request.max_new_tokens = math.min(room, check.integer(options.max_new_tokens or room, "generate: max_new_tokens", 1))
  request.stopping = Stopping.new(engine.model, engine.format, options)
  request.opens_reasoning = engine.format and engine.format:opens_reasoning(self._ids) or nil
  local sequence = Sequence.new(request, self.member, self._page_table)
  engine._driver:submit(sequence)
  self._state = "generating"
  local ok, replies = xpcall(Sequence.await_all, errors.trace, { sequence })
  if not ok or self._state == "over" then
    engine._driver.scheduler:release(self._page_table) -- it may hold a turn that is not recorded, or that is the last
  end
  if self._state == "generating" then
    self._state = "open"
  end
  if not ok then
    error(replies, 0)
  end
  add_tokens(self, replies[1], self._unread)
  add_turn(self, replies[1])
  self._unread = {}
  replies[1].tools = self._conversation and self._conversation:tools()
  return replies[1]
end

--- The address and the key of an OpenAI endpoint that is this episode's alone, for an agent in another program. What
--- the model answers there becomes the episode's tokens. It ends with the episode.
---@return string base_url
---@return string api_key
function Episode:endpoint()
  check_open(self, "endpoint")
  if not self._engine.tokenizer then
    errors.raise("endpoint: the engine has no tokenizer; pass one to rollout.new")
  end
  self._endpoint = self._endpoint or require("rille.engine.endpoint").open(self)
  return self._endpoint.url, self._endpoint.key
end

--- Notes an agent's call among the turns.
---@param news rille.Message[] that it has added
---@param reply rille.Sample
function Episode:_note_call(news, reply)
  for _, message in ipairs(news) do
    local role = message.role == "assistant" and "history" or message.role -- the model has not said it here
    table.insert(self._sample.turns, { role = role, text = message.content })
  end
  add_turn(self, reply)
end

--- Closes the endpoint, and adds its calls' tokens to the sample. A call whose prompt does not go on from the ids so
--- far starts a sequence of its own.
---@param self rille.Episode
local function end_calls(self)
  local endpoint = self._endpoint
  if not endpoint then
    return
  end
  self._endpoint = nil
  endpoint:close()
  local read = #self._ids - #self._unread
  self._ids, self._unread = table.move(self._ids, 1, read, 1, {}), {}
  for _, exchange in ipairs(endpoint.transcript:sorted(self._engine._keeps_call_order)) do
    local prompt, shared = exchange.prompt, tables.common_length(self._ids, exchange.prompt)
    local insert = shared == #self._ids and table.move(prompt, shared + 1, #prompt, 1, {}) or { prompt = prompt }
    local starts_sequence = insert.prompt and self._sample.tokens[1]
    self._sample.sequences = (self._sample.sequences or 1) + (starts_sequence and 1 or 0)
    self._ids = extend({}, prompt)
    add_tokens(self, exchange.reply, insert)
  end
  if endpoint.failure then
    error(endpoint.failure, 0)
  end
end

--- Has `fn` called when the episode ends, however it does: to close a sandbox, say. The newest is called first.
--- Each may wait as long as --episode-timeout, or for 10 seconds if the run is stopping.
---@param fn fun()
function Episode:defer(fn)
  check_open(self, "defer")
  table.insert(self._deferred, 1, check.type(fn, "function", "defer: its argument"))
end

--- Calls all that was deferred, each within the time limit. The first failure counts, unless the episode has failed.
---@param self rille.Episode
---@param seconds number
---@param ok boolean
---@param result any
---@return boolean ok
---@return any result
local function clean_up(self, seconds, ok, result)
  for _, fn in ipairs(self._deferred) do
    local outcome = async._shielded(time_limit, async.is_cancelled() and SECONDS_WHEN_CANCELLED or seconds, fn)
    if not outcome then
      self._sample.timed_out = TIMED_OUT:format(seconds)
    elseif ok and not outcome[1] then
      ok, result = false, outcome[2]
    end
  end
  return ok, result
end

--- Marks the sample as a failed reward. It gets a token if it has none, since a sample is never empty.
---@param self rille.Episode
---@param cause string
local function leave_unscored(self, cause)
  if not self._sample.tokens[1] then
    if self._has_run_out then
      self._ids, self._unread, self._has_run_out = extend({}, self._request.prompt), {}, false
    end
    self:generate({ max_new_tokens = 1 })
  end
  self._sample.finish, self._sample.timed_out = "timeout", cause
end

--- Gives the result of `play`, or nothing if its time ran out.
---@param self rille.Episode
---@param play fun(episode: rille.Episode, position: integer): any
---@param position integer
---@param timeout number
---@return any
local function play_in_time(self, play, position, timeout)
  local function is_generating()
    return self._state == "generating" or self._endpoint ~= nil and self._endpoint:is_busy()
  end
  local function play_episode()
    return play(self, position)
  end
  local is_agent
  local outcome = errors.finally(function()
    is_agent = self._endpoint ~= nil
    end_calls(self)
  end, time_limit, timeout, play_episode, nil, is_generating)
  if not outcome then
    return leave_unscored(self, TIMED_OUT:format(timeout))
  end
  local ok, result = outcome[1], outcome[2]
  local is_signal = result == Episode.AGAIN or errors.status(result) == 130
  -- An agent may well fail at the endpoint's refusal, or at a reply that was cut off.
  local is_excused = is_agent and (self._has_run_out or self:_tokens_left() < 1) and not is_signal
  if not (ok or is_excused or result == OUT_OF_ROOM) then
    error(result, 0)
  elseif not self._sample.tokens[1] and self._has_run_out then
    leave_unscored(self, "the episode's first prompt fills the model's context")
  elseif not self._sample.tokens[1] and is_agent then
    leave_unscored(self, "no call of the agent was answered")
  elseif ok then
    return result
  end
end

--- Calls `play` with this episode, and gives the sample that comes of it.
---@param play fun(episode: rille.Episode, position: integer): any
---@param position integer of its prompt
---@param timeout number seconds that it may wait on its own code; 0 for no limit
---@return rille.Sample
function Episode:_run(play, position, timeout)
  local sample = self._sample
  local ok, result = xpcall(play_in_time, errors.trace, self, play, position, timeout)
  if self._state ~= "generating" then -- else a task that outlives the episode frees it after its turn
    self._engine._driver.scheduler:release(self._page_table)
  end
  self._state = "over"
  ok, result = clean_up(self, timeout, ok, result)
  if not ok then
    error(result, 0)
  elseif self._has_run_out then
    sample.finish = "length"
  end
  if not sample.tokens[1] then
    errors.raise("an episode ended with no token sampled: it never called the model")
  end
  local is_spent = self._has_run_out or self:_tokens_left() < 1 or #self._ids >= self._engine.model.max_length
  sample.has_run_out = sample.finish == "length" and is_spent or nil
  sample.result = result
  return sample
end

--- Whether an error is the one with which `generate` ends an episode.
---@param err any
---@return boolean
function Episode.is_ending(err)
  return err == OUT_OF_ROOM
end

return Episode
