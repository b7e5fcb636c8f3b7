--- The calls that an agent has made in one episode. One whose history goes on from an earlier reply gets that reply's
--- own ids, so the two join into one sequence. Any other is encoded from its text, and starts a sequence.
local Choice = require("rille.engine.openai.choice")
local digest = require("rille.base.digest")
local errors = require("rille.base.errors")
local escapes = require("rille.formats.chat.escapes")
local json = require("rille.base.json")
local tables = require("rille.base.tables")
local tool_results = require("rille.formats.chat.tool_results")

---@class rille.Exchange
---@field prompt integer[]
---@field reply rille.Sample
---@field ids integer[] of both
---@field conversation? rille.ChatConversation of a chat call
---@field thoughts? string[] the reasoning among those ids
---@field text? string of those ids, if a completions call gave its prompt as text

---@class rille.Transcript
---@field tokens integer sampled in all its calls
---@field package exchanges rille.Exchange[]
---@field package by_history table<string, rille.Exchange> by the hash of its messages and its reply
---@field package continued table<rille.ApiCall, rille.Exchange>
local Transcript = {}
Transcript.__index = Transcript

---@return rille.Transcript
function Transcript.new()
  local continued = setmetatable({}, { __mode = "k" })
  return setmetatable({ tokens = 0, exchanges = {}, by_history = {}, continued = continued }, Transcript)
end

--- The hash of a history with one more message. Clients differ in the white space and the fields that they send back.
---@param hash string
---@param role string
---@param words string
---@param calls rille.ToolCall[]
---@return string
local function with_message(hash, role, words, calls)
  local parts = { hash, role, role == "assistant" and (words:match("^.*%S", words:find("%S")) or "") or words }
  for _, call in ipairs(calls) do
    tables.extend(parts, { call.name, call.arguments })
  end
  return digest.of("sha256", json.encode(parts))
end

--- The hash of a conversation as far as each of its messages.
---@param conversation rille.ChatConversation
---@return table<integer, string>
local function histories_of(conversation)
  local variables = tables.overlay({}, conversation.variables)
  variables.add_generation_prompt = nil
  local hashes = { [0] = json.encode(variables) }
  for i, message in ipairs(conversation.messages) do
    local calls = tables.pluck(message.tool_calls or {}, "function")
    hashes[i] = with_message(hashes[i - 1], message.role, message.content, calls)
  end
  return hashes
end

--- Whether a prompt still shows an exchange's reasoning. An agent or a template that drops it rewrites the history.
---@param call rille.ApiCall
---@param earlier rille.Exchange
---@return boolean
local function keeps_thoughts(call, earlier)
  local text = escapes.remove(call.text)
  return not tables.any(earlier.thoughts, function(thought)
    return not text:find(thought, 1, true)
  end)
end

---@param call rille.ApiCall
---@param earlier rille.Exchange
---@param answered rille.Message its reply, as the agent has it
---@param more rille.Message[]
---@return integer[]
local function joined(call, earlier, answered, more)
  local calls = {}
  for i, made in ipairs(answered.tool_calls or {}) do
    calls[i] = { name = made["function"].name, id = made.id }
  end
  more = tables.deep_copy(more)
  tool_results.label(more, calls)
  local between = earlier.conversation:between_turns(more, earlier.ids[#earlier.ids])
  return call:with_opening(tables.extend(tables.extend({}, earlier.ids), between))
end

---@param self rille.Transcript
---@param call rille.ApiCall
---@return integer[]
---@return rille.Message[]
local function chat_prompt(self, call)
  local list, hashes = call.conversation.messages, histories_of(call.conversation)
  for count = #list - 1, 1, -1 do
    local earlier = self.by_history[hashes[count]]
    if earlier then
      local more = table.move(list, count + 1, #list, 1, {})
      local may_join = keeps_thoughts(call, earlier) and not call.fields.continue_final_message
      local ids = may_join and errors.attempt(joined, call, earlier, list[count], more)
      self.continued[call] = ids and earlier or nil
      return ids or call.prompts[1], more
    end
  end
  return call.prompts[1], list
end

---@param self rille.Transcript
---@param call rille.ApiCall
---@return integer[]
---@return rille.Message[]
local function text_prompt(self, call)
  local text, tokenizer = call.fields.prompt[1], assert(call.engine.tokenizer)
  if type(text) ~= "string" then
    return text, { { role = "user", content = tokenizer:decode(text) } }
  end
  local ids, known = call.prompts[1], ""
  for _, earlier in ipairs(self.exchanges) do
    if earlier.text and #earlier.text > #known and text:sub(1, #earlier.text) == earlier.text then
      local rest = tokenizer:_encode_part(escapes.none(text:sub(#earlier.text + 1)), earlier.ids[#earlier.ids])
      ids, known = tables.extend(tables.extend({}, earlier.ids), rest), earlier.text
    end
  end
  return ids, { { role = "user", content = text:sub(#known + 1) } }
end

--- The ids to sample from, and the messages that are new in this call.
---@param call rille.ApiCall
---@return integer[]
---@return rille.Message[]
function Transcript:prompt_of(call)
  return (call.conversation and chat_prompt or text_prompt)(self, call)
end

--- Notes the histories by which an agent may go on from a reply. It may put back the stop text that ended that.
---@param self rille.Transcript
---@param call rille.ApiCall
---@param exchange rille.Exchange
local function add_histories(self, call, exchange)
  local conversation, reply = assert(call.conversation), exchange.reply
  local hash = histories_of(conversation)[#conversation.messages]
  exchange.conversation = conversation
  exchange.thoughts = tables.extend({}, self.continued[call] and self.continued[call].thoughts or {})
  for _, text in ipairs({ reply.text, call.stopping:uncut_text(reply.tokens) }) do
    local parser = Choice.parser_for(call)
    local thought, words = parser:feed(escapes.remove(call.opening or "") .. text, true)
    local history = with_message(hash, "assistant", words, parser.calls)
    self.by_history[history] = self.by_history[history] or exchange
    if text == reply.text then
      table.insert(exchange.thoughts, thought)
    end
  end
end

---@param call rille.ApiCall
---@param prompt integer[]
---@param reply rille.Sample
function Transcript:add(call, prompt, reply)
  local ids = tables.extend(tables.extend({}, prompt), reply.tokens)
  local exchange = { prompt = prompt, reply = reply, ids = ids }
  table.insert(self.exchanges, exchange)
  self.tokens = self.tokens + #reply.tokens
  if call.conversation and not call.fields.continue_final_message then
    add_histories(self, call, exchange)
  elseif not call.conversation and type(call.fields.prompt[1]) == "string" then
    exchange.text = call.fields.prompt[1] .. call.engine.tokenizer:_decode_part(reply.tokens)
  end
end

---@param a rille.Exchange
---@param b rille.Exchange
---@return boolean
local function is_before(a, b)
  local shared = tables.common_length(a.ids, b.ids)
  local own, other = a.ids[shared + 1] or -1, b.ids[shared + 1] or -1
  return own < other or own == other and #a.prompt < #b.prompt
end

--- The exchanges in the order of their ids, where each follows the one that it goes on from. Sums in training
--- then do not depend on which of two calls came first.
---@param keeps_order? boolean gives them as they came
---@return rille.Exchange[]
function Transcript:sorted(keeps_order)
  local list = tables.extend({}, self.exchanges)
  if not keeps_order then
    table.sort(list, is_before)
  end
  return list
end

return Transcript
