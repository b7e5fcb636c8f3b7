--- The calls that an agent has made in one episode. One whose history goes on from an earlier reply gets that reply's
--- own ids, so the two join into one sequence. Any other is encoded from its text, and starts a sequence.
local digest = require("rille.base.digest")
local errors = require("rille.base.errors")
local escapes = require("rille.formats.chat.escapes")
local json = require("rille.base.json")
local tables = require("rille.base.tables")
local tool_results = require("rille.formats.chat.tool_results")
local utf8 = require("rille.base.utf8")

---@class rille.Exchange
---@field prompt integer[]
---@field reply rille.Sample
---@field ids integer[] of both
---@field conversation? rille.ChatConversation of a chat call
---@field text? string of those ids, if a completions call gave its prompt as text

---@class rille.Transcript
---@field tokens integer sampled in all its calls
---@field package exchanges rille.Exchange[]
---@field package by_history table<string, rille.Exchange> by the hash of its messages and its reply
local Transcript = {}
Transcript.__index = Transcript

---@return rille.Transcript
function Transcript.new()
  return setmetatable({ tokens = 0, exchanges = {}, by_history = {} }, Transcript)
end

--- The hash of a history with one more message. Clients differ in the white space and the fields that they send back.
---@param hash string
---@param message { role: string, content: string, reasoning_content: string? }
---@param calls rille.ToolCall[]
---@return string
local function with_message(hash, message, calls)
  local words = message.role == "assistant" and utf8.trimmed(message.content) or message.content
  local parts = { hash, message.role, utf8.trimmed(message.reasoning_content or ""), words }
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
    hashes[i] = with_message(hashes[i - 1], message, calls)
  end
  return hashes
end

--- The ids of an exchange and of the messages after it; nil if the template would now drop reasoning that they hold,
--- which rewrites the history.
---@param conversation rille.ChatConversation
---@param earlier rille.Exchange
---@param count integer of the messages, with its reply
---@return integer[]?
local function joined(conversation, earlier, count)
  local list, calls = conversation.messages, {}
  local held = earlier.conversation:thoughts_shown(count - 1) + (list[count].reasoning_content and 1 or 0)
  if held > 0 and conversation:thoughts_shown(count) < held then
    return nil
  end
  for i, made in ipairs(list[count].tool_calls or {}) do
    calls[i] = { name = made["function"].name, id = made.id }
  end
  local more = tables.deep_copy(table.move(list, count + 1, #list, 1, {}))
  tool_results.label(more, calls)
  return tables.extend(
    tables.extend({}, earlier.ids),
    earlier.conversation:between_turns(more, earlier.ids[#earlier.ids])
  )
end

---@param self rille.Transcript
---@param call rille.ApiCall
---@return rille.Message[]
local function encode_chat(self, call)
  local conversation = assert(call.conversation)
  local list, hashes = conversation.messages, histories_of(conversation)
  local count = #list - 1
  while count > 0 and not self.by_history[hashes[count]] do
    count = count - 1
  end
  local earlier = not call.fields.continue_final_message and self.by_history[hashes[count]]
  call:encode(earlier and errors.attempt(joined, conversation, earlier, count) or nil)
  return table.move(list, count + 1, #list, 1, {})
end

---@param self rille.Transcript
---@param call rille.ApiCall
---@return rille.Message[]
local function encode_text(self, call)
  local text, tokenizer = call.fields.prompt[1], assert(call.engine.tokenizer)
  if type(text) ~= "string" then
    return { { role = "user", content = tokenizer:decode(text) } }
  end
  local known = ""
  for _, earlier in ipairs(self.exchanges) do
    if earlier.text and #earlier.text > #known and text:sub(1, #earlier.text) == earlier.text then
      local rest = tokenizer:_encode_part(escapes.none(text:sub(#earlier.text + 1)), earlier.ids[#earlier.ids])
      call.prompts[1], known = tables.extend(tables.extend({}, earlier.ids), rest), earlier.text
    end
  end
  return { { role = "user", content = text:sub(#known + 1) } }
end

--- Gives a call the ids to sample from, and returns the messages that are new in it.
---@param call rille.ApiCall
---@return rille.Message[]
function Transcript:encode(call)
  return (call.conversation and encode_chat or encode_text)(self, call)
end

--- Notes the histories by which an agent may go on from a reply. It may put back the stop text that ended that.
---@param self rille.Transcript
---@param call rille.ApiCall
---@param exchange rille.Exchange
local function add_histories(self, call, exchange)
  local conversation, reply = assert(call.conversation), exchange.reply
  local hash = histories_of(conversation)[#conversation.messages]
  exchange.conversation = conversation
  for _, text in ipairs({ reply.text, call.stopping:uncut_text(reply.tokens) }) do
    local parser, message = call:reply_parser(), { role = "assistant" }
    message.reasoning_content, message.content = parser:feed(call:text_before(0) .. text, true)
    local history = with_message(hash, message, { unpack(parser.calls, 1, math.min(#parser.calls, call.most_calls)) })
    self.by_history[history] = self.by_history[history] or exchange
  end
end

---@param call rille.ApiCall
---@param reply rille.Sample
function Transcript:add(call, reply)
  local prompt = call.prompts[1]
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
