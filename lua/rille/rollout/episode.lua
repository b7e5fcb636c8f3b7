--- One sample made over several turns. What the model drew is kept as ids and never encoded again; what tools and
--- users add stands between them as inserts, which are not trained on.
local check = require("rille.check")
local errors = require("rille.errors")
local tables = require("rille.tables")

local extend = tables.extend

--- A prompt that goes through the chat template. Any other key is a variable of the template.
---@class rille.Conversation: table<string, any>
---@field messages table[]
---@field tools? table[]

---@alias rille.Turn { role: string, text: string? }

---@class rille.Sample
---@field inserts? rille.Inserts of an episode: what stands between its turns
---@field turns? rille.Turn[] of an episode, after the prompt
---@field result? any what the episode's function returned

--- One sample that is made over several turns. Seed your own draws from `step`, `key` and `member`.
---@class rille.Episode
---@field step integer
---@field key integer of its prompt
---@field member integer its number among the prompt's episodes
---@field prompt? string in a recipe, as a reward sees it
---@field row? table in a recipe, the row of the data
---@field [string] any for your own use
---@field package _engine rille.Engine
---@field package _request rille.Request its prompt and its settings
---@field package _options rille.GenerateOptions
---@field package _conversation? rille.Conversation
---@field package _ids integer[] all so far
---@field package _unread integer[] those of them that came after the last turn
---@field package _messages table[] that are not yet among them
---@field package _cached rille.Cached
---@field package _sample rille.Sample
---@field package _state "open"|"generating"|"over"
local Episode = { __name = "episode" }
Episode.__index = Episode

local OUT_OF_ROOM = setmetatable({}, {
  __tostring = function()
    return "the episode has no room for another token"
  end,
})

--- What the chat template is given for a conversation's prompt.
---@param conversation rille.Conversation
---@return table
function Episode.chat_options(conversation)
  local options = tables.overlay({ add_generation_prompt = true }, conversation)
  options.messages = nil
  return options
end

--- What the template writes from the end of an assistant's words, through these messages, to the start of its next
--- ones. That is what two renderings end with when only those words differ.
---@param tokenizer rille.Tokenizer
---@param conversation rille.Conversation
---@param messages table[]
---@return string
local function text_between_turns(tokenizer, conversation, messages)
  local function rendering(words)
    local all = extend(extend({}, conversation.messages), { { role = "assistant", content = words } })
    return tokenizer:chat(extend(all, messages), Episode.chat_options(conversation))
  end
  local first, second, length = rendering("a"), rendering("b"), 1
  if first == second then
    errors.raise("add_message: the chat template leaves out what the assistant says")
  end
  while first:byte(-length) == second:byte(-length) do
    length = length + 1
  end
  return first:sub(#first - length + 2)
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
    local tokenizer = assert(self._engine.tokenizer)
    local text = text_between_turns(tokenizer, assert(self._conversation), self._messages)
    local ids = tokenizer:encode(text, { add_special_tokens = false })
    if ids[1] == self._ids[#self._ids] then
      table.remove(ids, 1) -- the model has ended its turn itself
    end
    self._messages = {}
    extend(self._ids, ids)
    extend(self._unread, ids)
  end
end

--- Adds a message, such as `{ role = "tool", content = "12" }`, as the chat template writes it.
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
  table.insert(self._messages, message)
  table.insert(self._sample.turns, { role = message.role, text = message.content })
end

--- Adds text or ids as they are.
---@param content string|integer[]
function Episode:append(content)
  check_open(self, "append")
  local tokenizer, ids = self._engine.tokenizer, content
  if type(content) == "string" and tokenizer then
    ids = tokenizer:encode(content, { add_special_tokens = false })
  end
  self._engine.model:_check_ids(ids, "append: what is added")
  ---@cast ids integer[]
  write_messages(self)
  extend(self._ids, ids)
  extend(self._unread, ids)
  table.insert(self._sample.turns, { role = "tool", text = tokenizer and tokenizer:decode(ids) })
end

---@param self rille.Episode
---@param reply rille.Sample
local function record(self, reply)
  local sample = self._sample
  sample.inserts[#sample.tokens + 1], self._unread = self._unread[1] and self._unread, {}
  for _, field in ipairs({ "tokens", "logprobs", "versions" }) do
    extend(sample[field], reply[field])
  end
  extend(self._ids, reply.tokens)
  sample.entropy = sample.entropy + (reply.entropy - sample.entropy) * (#reply.tokens / #sample.tokens)
  sample.text, sample.finish = reply.text, reply.finish
  table.insert(sample.turns, { role = "assistant", text = reply.text })
end

-- Not the temperature: training scores a whole sample at one.
local TURN_OPTIONS = { "max_new_tokens", "stop", "stop_ids", "ignore_eos" }

--- Samples the model's next turn. If the episode has used up its tokens or the model's context, it ends here instead.
---@param options? { max_new_tokens: integer?, stop: (string|string[])?, stop_ids: integer[]?, ignore_eos: boolean? }
---@return rille.Sample
function Episode:generate(options)
  check_open(self, "generate")
  options = setmetatable({}, { __index = check.options(options, TURN_OPTIONS, "generate") })
  write_messages(self)
  local drawn = #self._sample.tokens
  local room = math.min(self._request.max_new_tokens - drawn, self._engine.model.max_length - #self._ids)
  if room < 1 then
    error(OUT_OF_ROOM, 0)
  end
  for _, key in ipairs({ "stop", "stop_ids", "ignore_eos" }) do
    if options[key] == nil then
      options[key] = self._options[key]
    end
  end
  ---@type any
  local request = setmetatable({ prompt = self._ids, drawn = drawn }, { __index = self._request })
  request.max_new_tokens = math.min(room, check.integer(options.max_new_tokens or room, "generate: max_new_tokens", 1))
  request.sequences = { { member = self.member, cached = self._cached } }
  self._state = "generating"
  local ok, replies = xpcall(self._engine._sample, errors.trace, self._engine, { request }, options)
  self._state = self._state == "generating" and "open" or self._state
  if not ok then
    self._engine:_drop(self._cached) -- it may hold a turn that is not recorded
    error(replies, 0)
  end
  record(self, replies[1])
  return replies[1]
end

--- Calls `play` with a new episode, and gives the sample that comes of it.
---@param engine rille.Engine
---@param start { request: rille.Request, member: integer, number: integer, conversation: rille.Conversation? }
---@param options rille.GenerateOptions
---@param play fun(episode: rille.Episode, number: integer): any
---@return rille.Sample
function Episode.run(engine, start, options, play)
  local request = start.request
  local sample = { tokens = {}, logprobs = {}, versions = {}, inserts = {}, turns = {}, entropy = 0 }
  local episode = setmetatable({ step = request.step, key = request.key, member = start.member }, Episode)
  episode._engine, episode._request, episode._options, episode._conversation =
    engine, request, options, start.conversation
  episode._ids, episode._unread, episode._messages = extend({}, request.prompt), {}, {}
  episode._cached, episode._sample, episode._state = { slots = {}, pages = {}, parks = true }, sample, "open"
  local ok, result = xpcall(play, errors.trace, episode, start.number)
  local was_generating = episode._state == "generating"
  episode._state, episode._cached.parks = "over", false
  if not was_generating then -- else a task that outlives the episode still uses it, and its turn's end frees it
    engine:_drop(episode._cached)
  end
  if result == OUT_OF_ROOM then
    sample.finish, result = "length", nil
  elseif not ok then
    error(result, 0)
  end
  if not sample.tokens[1] then
    errors.raise("an episode ended with no token sampled: it never called generate, or had filled the context by then")
  end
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
