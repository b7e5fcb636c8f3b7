--- The one place that turns a row into a conversation, for every recipe. It knows the columns of OpenAI's, ShareGPT's,
--- Alpaca's, verl's and TRL's files.
local ChatSettings = require("rille.tasks.text.data.chat_settings")
local Conversation = require("rille.formats.chat.conversation")
local PromptTemplate = require("rille.tasks.text.data.template")
local columns = require("rille.train.columns")
local errors = require("rille.base.errors")
local escapes = require("rille.formats.chat.escapes")
local json = require("rille.base.json")
local messages = require("rille.formats.chat.messages")
local reasoning = require("rille.formats.chat.reasoning")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")

--- What a row gives the model: a conversation, or else a text that goes through no chat template.
---@class rille.Opening
---@field conversation? rille.ChatConversation
---@field raw? rille.Escaped
---@field is_formatted? boolean the raw text has the chat template's markers
---@field text? string the user's words, if the row has text and not messages

---@class rille.RowReader
---@field format rille.ChatFormat
---@field dialogue? rille.Field the column of whole conversations, unless --template is given
---@field has_turns boolean whether any row so far was in the chat format
---@field has_final_answers? boolean whether any row's last turn so far was taken for its answer
---@field shares_rows? boolean a reward or an episode may read the columns that the prompt leaves out
---@field package rows rille.Rows
---@field package sources rille.Field[] where a prompt may be; the first with a value counts
---@field template? rille.PromptTemplate
---@field package task_parts rille.Field[]
---@field package media rille.Field[] columns of images, sound or video
---@field package settings rille.ChatSettings
---@field package uses_chat boolean
local RowReader = {}
RowReader.__index = RowReader

--- The formats that have had their warning, since training and held-out rows each have a reader.
local warned = setmetatable({}, { __mode = "k" })

local DIALOGUES = { "messages", "conversations", "conversation" }
local PROMPTS =
  { "prompt", "messages", "question", "conversations", "conversation", "instruction", "problem", "query", "input" }

--- Columns that hold a part of the task.
local TASK_PARTS = { "instruction", "question", "query", "input", "context" }

--- The column of whole conversations, as opposed to prompts.
---@param rows rille.Rows
---@return rille.Field?
function RowReader.dialogue_of(rows)
  return columns.present(rows, DIALOGUES)[1]
end

--- Whether the data has a column that is read as the prompt.
---@param rows rille.Rows
---@return boolean
function RowReader.has_prompts(rows)
  return columns.present(rows, PROMPTS)[1] ~= nil
end

--- The columns that are named for media, less those that the options read as text.
---@param rows rille.Rows
---@param used rille.Field[]
---@return rille.Field[]
local function media_of(rows, used)
  local is_used, fields = tables.set(tables.pluck(used, "column")), {}
  for _, field in ipairs(columns.present(rows, messages.MEDIA_KEYS)) do
    if not is_used[field.column] then
      table.insert(fields, field)
    end
  end
  return fields
end

---@param self rille.RowReader
---@param row table
local function refuse_media(self, row)
  for _, field in ipairs(self.media) do
    messages.refuse_media(columns.value(row, field), field.name)
  end
end

---@param rows rille.Rows
---@param format rille.ChatFormat
---@param options table<string, any> template, answer, chat, system and chat_kwargs
---@param tools? table[] schemas for rows that have none of their own
---@return rille.RowReader
function RowReader.new(rows, format, options, tools)
  local self = setmetatable({ rows = rows, format = format, has_turns = false }, RowReader)
  self.uses_chat = options.chat ~= "off" and format.tokenizer:has_chat_template()
  self.dialogue = not options.template and RowReader.dialogue_of(rows) or nil
  self.template = options.template and PromptTemplate.compile(rows, options.template)
  self.sources = self.template and { self.template:only_field() } or columns.present(rows, PROMPTS)
  self.task_parts = self.template and {} or columns.present(rows, TASK_PARTS)
  local used = { unpack(self.template and self.template.fields or {}) }
  used[#used + 1] = options.answer and columns.get(rows, options.answer)
  self.media = media_of(rows, used)
  self.settings = ChatSettings.new(rows, options, used, tools)
  local has_tools = tools or columns.present(rows, { "tools", "functions" })[1]
  if has_tools and self.uses_chat and not format.tokenizer:_template_mentions("tools") and not warned[format] then
    warned[format] = true
    local text = "warning: the chat template has no place for tool schemas; to show them to the model, "
      .. "describe the tools in --system, or give a --chat-template that writes them"
    terminal.say(text)
  end
  return self
end

--- Raises unless there is somewhere to read prompts from. A file's only column will do, if it is "text".
function RowReader:require_prompts()
  if not (self.template or self.sources[1]) then
    self.sources[1] = #self.rows:columns() == 1 and columns.get(self.rows, "text")
      or columns.missing(self.rows, '"prompt", "messages" or "question"', "--template, as in --template 'Q: {text}'")
  end
end

--- Where a row's prompt is; nil if a template puts it together.
---@param row table
---@return rille.Field?
function RowReader:source(row)
  for _, field in ipairs(self.sources) do
    if columns.filled(row, field) ~= nil then
      return field
    end
  end
  return self.sources[1]
end

--- Alpaca's `history`: pairs of a user's message and its answer.
---@param self rille.RowReader
---@param row table
---@return rille.Message[]
local function history_of(self, row)
  local history, list = columns.filled(row, columns.get(self.rows, "history")) or json.array(), {}
  if type(history) == "string" then
    history = messages.decode(history, '"history"')
  end
  for _, pair in ipairs(json.is_array(history) and history or { history }) do
    if not (json.is_array(pair) and #pair == 2 and type(pair[1]) == "string" and type(pair[2]) == "string") then
      errors.raise('"history" must be a list of pairs, such as [["Hello", "Hello!"]]')
    end
    table.insert(list, { role = "user", content = pair[1] })
    table.insert(list, { role = "assistant", content = pair[2] })
  end
  return list
end

--- A row's prompt as text, and the turns before it.
---@param self rille.RowReader
---@param row table
---@param source? rille.Field
---@return rille.Escaped
---@return rille.Message[]
local function text_of(self, row, source)
  if self.template then
    return self.template:fill(row, self.format), {}
  end
  ---@cast source -nil
  local text, name = columns.words(row, source), source.name:lower()
  if name ~= "instruction" and name ~= "query" then
    return escapes.none(text), {}
  end
  for _, field in ipairs(columns.present(self.rows, { "input", "context" })) do
    if columns.filled(row, field) ~= nil then
      text = text .. "\n" .. columns.text(row, field)
    end
  end
  return escapes.none(text), history_of(self, row)
end

--- The conversation of these messages, with what else the row gives.
---@param row table
---@param list rille.Message[]
---@param source? rille.Field
---@return rille.ChatConversation
function RowReader:conversation(row, list, source)
  if not self.uses_chat then
    local cause = self.format.tokenizer:has_chat_template() and "--chat is off"
      or "the model has none; give one with --chat-template"
    errors.raise("a list of messages needs the chat template, but %s", cause)
  elseif not list[1] then
    errors.raise("the prompt is empty")
  end
  refuse_media(self, row)
  self.has_turns = true
  self.settings:add_system(row, list)
  local is_sharegpt = source and source.name:lower() == "conversations"
  return Conversation.new(self.format, list, self.settings:variables(row, is_sharegpt))
end

--- A text that goes through no chat template, where a system message has no place.
---@param self rille.RowReader
---@param row table
---@param raw rille.Escaped
---@return rille.Opening
local function as_it_is(self, row, raw)
  refuse_media(self, row)
  local text, system = escapes.remove(raw), self.settings:system_of(row)
  if system and not text:find(system, 1, true) then
    local cause = self.uses_chat and "the text is used as it is" or "there is no chat template in use"
    errors.raise("the system message has no place, since %s; write it into the text, as with --template", cause)
  end
  local is_formatted = self.format:is_formatted(raw)
  self.has_turns = self.has_turns or is_formatted
  return { text = text, raw = raw, is_formatted = is_formatted }
end

--- Raises if a column has a part of the task that the prompt lacks.
---@param self rille.RowReader
---@param row table
---@param text string
---@param answer? rille.Field
local function check_whole(self, row, text, answer)
  for _, field in ipairs(self.task_parts) do
    local part = columns.filled(row, field)
    local is_answer = answer and answer.column == field.column
    if type(part) == "string" and not is_answer and not text:find(part:match("^.*%S", part:find("%S")), 1, true) then
      local source = assert(self:source(row)).name
      local advice = "say what the prompt is, with --template '{%s}\\n\\n{%s}' or --template '{%s}'"
      errors.raise('"%s" is no part of the prompt in "%s"; ' .. advice, field.name, source, field.name, source, source)
    end
  end
end

--- Whether an assistant's turn breaks off, as the start of a reply does, and keeps the answer to itself.
---@param turn rille.Message
---@param answer string
---@return boolean
local function is_start_of_reply(turn, answer)
  local breaks_off = turn.content:find("[%a:,=({ ]$") or reasoning.gap_after_opening(turn.content)
  return breaks_off ~= nil and not turn.content:lower():find(answer:lower(), 1, true)
end

--- In a column of whole conversations, the assistant's last turn is the answer, unless a column has that. The turn may
--- then be the start of a reply or a worked solution, which the model must not be shown.
---@param self rille.RowReader
---@param row table
---@param list rille.Message[]
---@param answer? rille.Field
local function take_answer_out(self, row, list, answer)
  if not answer or answer.column == self.dialogue.column then
    table.remove(list)
    self.has_final_answers = true
  elseif columns.filled(row, answer) == nil or not is_start_of_reply(list[#list], columns.text(row, answer)) then
    local text = [[the conversation ends with the assistant's turn, which may give away the answer in "%s"; ]]
      .. 'remove it or pick the prompt with --template, or to have it continued, call the column "prompt"'
    errors.raise(text, answer.name)
  end
end

--- A row's prompt.
---@param row table
---@param answer? rille.Field where the row's answer is, if in a column
---@return rille.Opening
function RowReader:read(row, answer)
  local source = self:source(row)
  local value = columns.value(row, source)
  local is_list = json.is_array(value) and not (self.template or messages.is_parts(value))
  if source and (is_list or messages.are_in(value)) then
    local list = messages.read(value, json.encode(source.name))
    if self.dialogue and source.column == self.dialogue.column and list[1] and list[#list].role == "assistant" then
      take_answer_out(self, row, list, answer)
    end
    return { conversation = self:conversation(row, list, source) }
  end
  local raw, list = text_of(self, row, source)
  local text = escapes.remove(raw)
  if not text:find("%S") and (text == "" or self.uses_chat) then
    errors.raise("the prompt is empty")
  elseif not self.shares_rows then
    check_whole(self, row, text, answer)
  end
  if not list[1] and (not self.uses_chat or self.format:is_formatted(raw)) then
    return as_it_is(self, row, raw)
  end
  table.insert(list, { role = "user", content = text })
  return { text = text, conversation = self:conversation(row, list) }
end

--- The token with which the samples of the rows so far end.
---@return integer?
function RowReader:end_id()
  return self.has_turns and self.format.turn_end or self.format.text_end
end

--- A row's text that is trained whole.
---@param row table
---@param field rille.Field
---@return rille.Opening
function RowReader:read_text(row, field)
  return as_it_is(self, row, escapes.none(columns.text(row, field)))
end

return RowReader
