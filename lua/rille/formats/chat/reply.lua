--- What a model must write after its prompt to give one of a conversation's turns. Many templates write a finished turn
--- otherwise than as the continuation of its prompt, most often by dropping its reasoning.
local Conversation = require("rille.formats.chat.conversation")
local Coverage = require("rille.formats.chat.coverage")
local errors = require("rille.base.errors")
local reasoning = require("rille.formats.chat.reasoning")
local tables = require("rille.base.tables")

local reply = {}

--- One way to write a turn that follows the first `count` messages. It gives nil if it does not apply.
---@alias rille.TurnWriter fun(chat: rille.ChatConversation, count: integer, asked: string, turn: table): string?

---@param text string
---@param start string
---@return string? rest nil if the text starts otherwise
function reply.after(text, start)
  return text:sub(1, #start) == start and text:sub(#start + 1) or nil
end

--- A turn's reasoning with its tags, and a copy of the turn without it.
---@param format rille.ChatFormat
---@param turn rille.Message
---@return string
---@return rille.Message
local function split_reasoning(format, turn)
  local rest = tables.overlay({}, turn)
  rest.reasoning_content = nil
  if turn.reasoning_content then
    return reasoning.with_tags(turn.reasoning_content, format.reasoning_tags or reasoning.TAGS[1]), rest
  end
  local thought, answer = reasoning.split(turn.content)
  if thought ~= "" then
    thought = thought .. answer:match("^%s*")
  end
  rest.content = turn.content:sub(#thought + 1)
  return thought, rest
end

--- As the template writes it, unless that puts reasoning of its own before the turn's.
---@type rille.TurnWriter
local function as_given(chat, count, asked, turn)
  local text = reply.after(chat:render(count, { turn }, false), asked)
  if text and reasoning.opens_twice(asked:sub(-32) .. text) and not reasoning.opens_twice(turn.content) then
    return nil
  end
  return text
end

--- With the reasoning in a field of its own, where newer templates look for it.
---@type rille.TurnWriter
local function with_reasoning_apart(chat, count, asked, turn)
  local thought, rest = split_reasoning(chat.format, turn)
  if thought == "" or turn.reasoning_content then
    return nil
  end
  rest.reasoning_content = reasoning.without_tags(thought)
  return as_given(chat, count, asked, rest)
end

--- The reasoning as it stands, and then the rest as the template writes it.
---@type rille.TurnWriter
local function spliced(chat, count, asked, turn)
  local thought, rest = split_reasoning(chat.format, turn)
  local head = Conversation.split(chat:render(count, { { role = "assistant", content = Conversation.PLACE } }, false))
  local body = head and reply.after(chat:render(count, { rest }, false), head)
  local is_unknown = turn.reasoning_content and not chat.format.reasoning_tags
  if not body or is_unknown or thought ~= "" and reasoning.is_closed_by(asked) then
    return nil
  elseif thought == "" then
    return reasoning.skipping(asked) .. body
  end
  return chat.format.escape_reply(reasoning.continuing(asked, thought)) .. body
end

--- Cuts a turn where a sample would end. One with no end token loses the template's closing text instead, which a
--- sample would otherwise have as a part of its answer.
---@param format rille.ChatFormat
---@param text rille.Escaped
---@return rille.Escaped
local function trimmed(format, text)
  local ended, closing = format:through_end(text), format.frames.after_reply
  if not ended and closing ~= "" and text:sub(-#closing) == closing then
    return text:sub(1, -#closing - 1)
  end
  return ended or text
end

--- The token that ends a turn which the template does not close. GLM's turns end with the next one's first token.
---@param format rille.ChatFormat
---@param turn rille.Message
---@return integer
local function end_of_open_turn(format, turn)
  local id = format.tokenizer:_encode_part(format.frames[turn.tool_calls and "around_tool" or "between"])[1]
  return format.is_stop[id] and id or assert(format.turn_end)
end

--- The first way to write the turn that loses nothing; or nil, and what the last way loses.
---@param chat rille.ChatConversation
---@param number integer
---@param asked rille.Escaped
---@return rille.Escaped?
---@return string?
local function write_whole(chat, number, asked)
  local turn, coverage, lost = chat.messages[number], Coverage.new(), nil
  local marked = coverage:mark(turn, "message " .. number, false)
  for _, write in ipairs({ as_given, with_reasoning_apart, spliced }) do
    local trial = write(chat, number - 1, asked, marked)
    local missing = trial and coverage:first_lost(trimmed(chat.format, trial))
    local text = trial and not missing and write(chat, number - 1, asked, turn)
    if text then
      return trimmed(chat.format, text)
    end
    lost = missing or lost
  end
  return nil, lost
end

--- The prompt for an assistant's message, and the message as the model would write it there.
---@param chat rille.ChatConversation
---@param number integer of the message
---@return rille.Escaped asked
---@return rille.Escaped text
---@return integer? end_id the token that must follow, if the text does not end with one
function reply.write(chat, number)
  local turn = chat.messages[number]
  if number == 1 then
    errors.raise("the conversation starts with the assistant, so that turn has no prompt")
  elseif Conversation.is_empty(turn) then
    errors.raise("message %d, the assistant's, is empty", number)
  end
  local asked = chat:prompt_after(number - 1)
  local text, lost = write_whole(chat, number, asked)
  if not text and split_reasoning(chat.format, turn) ~= "" and reasoning.is_closed_by(asked) then
    local advice = [[turn it on, as with --chat-kwargs '{"enable_thinking": true}']]
    errors.raise("message %d has reasoning, but the chat template's prompt rules that out; %s", number, advice)
  elseif lost then
    Conversation.refuse_loss(lost)
  elseif not text then
    errors.raise("the chat template does not write message %d as a continuation of the prompt for it", number)
  end
  ---@cast text -nil
  if chat.format:through_end(text) then
    return asked, text
  end
  return asked, text, end_of_open_turn(chat.format, turn)
end

return reply
