--- Turns a row into the prompt that a model samples from.
local RowReader = require("rille.tasks.text.data.row_reader")
local answers = require("rille.tasks.text.rewards.answers")
local data = require("rille.formats.data")
local errors = require("rille.base.errors")
local escapes = require("rille.formats.chat.escapes")

--- A row of the data, as the model gets it.
---@class rille.Prompt
---@field ids integer[]
---@field text string before any chat template; for a list of messages, after it
---@field rendered rille.Escaped all that the model reads
---@field conversation? rille.ChatConversation if it went through the chat template
---@field is_formatted? boolean it had the chat template's markers already
---@field row table
---@field row_number integer
---@field place string of the row, such as "train.csv:14"
---@field rows rille.Rows the data set that it is from

local prompts = {}

---@param list rille.Message[]
---@return boolean
local function asks_something(list)
  for _, message in ipairs(list) do
    if message.content:find("%S") then
      return true
    end
  end
  return false
end

--- A function from a row to its prompt, without its row and place.
---@param reader rille.RowReader
---@param rows rille.Rows
---@param options table<string, any>
---@return fun(row: table): rille.Prompt
function prompts.encoder(reader, rows, options)
  local tokenizer, answer = reader.format.tokenizer, answers.column(rows, options.answer)
  reader:require_prompts()
  return function(row)
    local opening = reader:read(row, answer)
    local conversation = opening.conversation
    if not conversation then
      local ids = tokenizer:_encode_prompt(assert(opening.raw))
      return { text = opening.text, rendered = opening.raw, ids = ids, is_formatted = opening.is_formatted }
    end
    if not asks_something(conversation.messages) then
      errors.raise("the prompt is empty")
    end
    local rendered = conversation:prompt()
    local text = opening.text or escapes.remove(rendered)
    return { text = text, rendered = rendered, ids = tokenizer:_encode_part(rendered), conversation = conversation }
  end
end

--- The ids of a text or of messages that are in no data set, with a run's chat options.
---@param prompt string|table[]
---@param format rille.ChatFormat
---@param options table<string, any>
---@return integer[]
function prompts.encode_one(prompt, format, options)
  local rows = data.from_list({ { prompt = prompt } })
  local chat = { chat = options.chat, system = options.system, chat_kwargs = options.chat_kwargs }
  return prompts.encoder(RowReader.new(rows, format, chat), rows, chat)(rows:get(1)).ids
end

return prompts
