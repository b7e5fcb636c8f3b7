--- Reads the answers that a row of preference data judges, in TRL's layouts: each after the row's prompt, or with the
--- prompt implied by how both begin.
local Conversation = require("rille.formats.chat.conversation")
local columns = require("rille.train.columns")
local errors = require("rille.base.errors")
local escapes = require("rille.formats.chat.escapes")
local json = require("rille.base.json")
local messages = require("rille.formats.chat.messages")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")
local utf8 = require("rille.base.utf8")

local sides = {}

--- A prompt with one answer: a conversation, or else a text that goes through no chat template.
---@class rille.Side
---@field conversation? rille.ChatConversation
---@field first? integer the answer's first message in that; nil where `text` goes on in its last
---@field opening? rille.Opening the prompt of a text
---@field text? string
---@field is_implied? boolean the opening is only what two texts have in common, and may end within a token

--- Whether a column holds nothing, as text or as messages.
---@param row table
---@param field rille.Field
---@return boolean
function sides.is_missing(row, field)
  local value = columns.filled(row, field)
  if value == nil or json.is_array(value) and not value[1] then
    return true
  elseif not messages.are_in(value) then
    return false
  end
  local last = table.remove(messages.read(value, json.encode(field.name)))
  return last.role == "assistant" and Conversation.is_empty(last)
end

---@param row table
---@param field rille.Field
---@return rille.Message[]?
local function messages_in(row, field)
  local value = columns.value(row, field)
  return messages.are_in(value) and messages.read(value, json.encode(field.name)) or nil
end

--- Whether these messages are a conversation from its start, and not just what follows a prompt.
---@param list? rille.Message[]
---@return boolean
local function is_whole(list)
  return list ~= nil and list[1].role ~= "assistant" and list[1].role ~= "tool"
end

--- The texts of the prompt that a row has beside its whole conversations.
---@param reader rille.RowReader
---@param row table
---@param field rille.Field
---@return string[]
local function prompt_texts(reader, row, field)
  local source = reader:source(row)
  local asked = source and messages_in(row, source)
  if asked and asked[#asked].role == "assistant" then -- a copy of one of the answers
    table.remove(asked)
  elseif not asked and (reader.template or columns.filled(row, source) ~= nil) then
    local opening = reader:read(row, field)
    asked = opening.conversation and opening.conversation.messages or { { content = opening.text } }
    if asked[1].role == "system" then -- which the conversations get too, unless they have their own
      table.remove(asked, 1)
    end
  end
  return tables.pluck(asked or {}, "content")
end

--- Raises if whole conversations lack some of the row's prompt, which would be lost.
---@param reader rille.RowReader
---@param row table
---@param list rille.Message[]
---@param field rille.Field
local function check_prompt_is_in(reader, row, list, field)
  local whole = table.concat(tables.pluck(list, "content"), "\n")
  for _, text in ipairs(prompt_texts(reader, row, field)) do
    if not whole:find(utf8.trimmed(text), 1, true) then
      local message = '"%s" is a whole conversation, but lacks %s of the row\'s prompt; make them agree'
      errors.raise(message, field.name, terminal.quoted(text, 60))
    end
  end
end

--- An answer that follows the row's prompt.
---@param reader rille.RowReader
---@param row table
---@param field rille.Field
---@return rille.Side
local function after_prompt(reader, row, field)
  local opening = reader:read(row, field)
  local turns = messages_in(row, field) or { { role = "assistant", content = columns.words(row, field) } }
  local conversation = opening.conversation
  local asked = conversation and conversation.messages
  if conversation and asked and asked[#asked].role ~= "assistant" then
    local first = #asked + 1
    return {
      conversation = Conversation.new(reader.format, tables.extend(asked, turns), conversation.variables),
      first = first,
    }
  elseif turns[2] or turns[1].tool_calls or turns[1].reasoning_content then
    local continued = conversation and "the assistant's turn" or "a prompt that goes through no chat template"
    errors.raise('"%s" must be text, since it continues %s', field.name, continued)
  end
  return { conversation = conversation, opening = opening, text = turns[1].content }
end

--- One answer, as unpaired data has it. Of a whole conversation, that is all after the user's last message.
---@param reader rille.RowReader
---@param row table
---@param field rille.Field
---@return rille.Side
function sides.read_one(reader, row, field)
  local list = messages_in(row, field)
  if not (list and is_whole(list)) then
    return after_prompt(reader, row, field)
  end
  check_prompt_is_in(reader, row, list, field)
  local conversation = reader:conversation(row, list, field)
  local first = #conversation.messages + 1
  while first > 1 and conversation.messages[first - 1].role ~= "user" do
    first = first - 1
  end
  return { conversation = conversation, first = first }
end

--- How many messages two conversations start with alike.
---@param a rille.Message[]
---@param b rille.Message[]
---@return integer
local function common_messages(a, b)
  return tables.common_length(tables.map(a, json.encode), tables.map(b, json.encode))
end

--- How many bytes two texts start with alike, in whole characters. As in TRL, a last space goes with the answers.
---@param a string
---@param b string
---@return integer
local function common_bytes(a, b)
  local length = 0
  while length < #a and a:byte(length + 1) == b:byte(length + 1) do
    length = length + 1
  end
  while a:find("^[\128-\191]", length + 1) do
    length = length - 1
  end
  return a:sub(length, length) == " " and length - 1 or length
end

--- Two whole texts.
---@param reader rille.RowReader
---@param row table
---@param fields rille.Field[]
---@return rille.Side[]
local function implied_texts(reader, row, fields)
  local openings = { reader:read_text(row, fields[1]), reader:read_text(row, fields[2]) }
  local length = common_bytes(openings[1].text, openings[2].text)
  return tables.map(openings, function(whole)
    local start = whole.text:sub(1, length)
    local opening = { text = start, raw = escapes.none(start), is_formatted = whole.is_formatted }
    return { opening = opening, text = whole.text:sub(length + 1), is_implied = true }
  end)
end

--- The chosen side and the rejected one.
---@param reader rille.RowReader
---@param row table
---@param fields rille.Field[] their columns
---@param has_prompt boolean the data has a column of prompts, or there is a --template
---@return rille.Side[]
function sides.read_pair(reader, row, fields, has_prompt)
  local lists = { messages_in(row, fields[1]), messages_in(row, fields[2]) }
  if is_whole(lists[1]) ~= is_whole(lists[2]) then
    errors.raise('only one of "%s" and "%s" is a whole conversation; both must be', fields[1].name, fields[2].name)
  elseif is_whole(lists[1]) then
    local pair = {}
    for i, field in ipairs(fields) do
      check_prompt_is_in(reader, row, lists[i], field)
      pair[i] = { conversation = reader:conversation(row, lists[i], field) }
    end
    pair[1].first = common_messages(pair[1].conversation.messages, pair[2].conversation.messages) + 1
    pair[2].first = pair[1].first
    return pair
  elseif has_prompt or lists[1] or lists[2] then
    reader:require_prompts()
    return { after_prompt(reader, row, fields[1]), after_prompt(reader, row, fields[2]) }
  end
  return implied_texts(reader, row, fields)
end

return sides
