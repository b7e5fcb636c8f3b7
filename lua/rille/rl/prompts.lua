--- Turns a row of the data into a prompt: by --template or from a column, and then through the chat template.
local columns = require("rille.rl.columns")
local errors = require("rille.errors")
local json = require("rille.json")
local rollout = require("rille.rollout")
local terminal = require("rille.terminal")

--- A row of the data, as the model gets it.
---@class rille.Prompt
---@field ids integer[]
---@field text string before any chat template; for a list of messages, after it
---@field messages? table[] the conversation, if it went through the chat template
---@field chat_options? table what the template was given with it
---@field row table
---@field row_number integer
---@field place string of the row, such as "train.csv:14"
---@field rows rille.Rows the data set that it is from

local prompts = {}

-- Llama 3.2's template writes today's date unless it is given one, and a run must not depend on the day. This is the
-- date that Llama 3.1's template always writes.
local TEMPLATE_DATE = "26 Jul 2024"

--- Fills "{column}" from a row. "{{" and "}}" are plain braces.
---@param rows rille.Rows
---@param template string
---@return fun(row: table): string
local function compile(rows, template)
  local parts, at, fields = {}, 1, 0
  while at <= #template do
    local name, after = template:match("^{([^{}]+)}()", at)
    if name then
      parts[#parts + 1] = { column = columns.find(rows, name, "--template; {{ is a plain brace") }
      at, fields = after, fields + 1
    else
      local doubled = template:match("^{{", at) or template:match("^}}", at)
      if not doubled and template:match("^{", at) then
        errors.usage("--template has a { at character %d that starts no {column}; write {{ for a plain brace", at)
      end
      local plain = doubled and doubled:sub(2) or template:match("^.[^{}]*", at)
      parts[#parts + 1], at = { text = plain }, at + #(doubled or plain)
    end
  end
  if fields == 0 then
    terminal.say("warning: --template names no {column}, so every prompt is the same")
  end
  return function(row)
    local texts = {}
    for i, part in ipairs(parts) do
      texts[i] = part.text or columns.text(row, part.column)
    end
    return table.concat(texts)
  end
end

--- A column's text, or the list of messages that it holds.
---@param row table
---@param column string
---@return string|table[]
function prompts.content_in(row, column)
  local value = row[column]
  if type(value) == "string" and value:match('^%s*%[%s*{.*"role"%s*:') then
    value = json.decode(value, column) -- a conversation in a CSV cell
  end
  return json.is_array(value) and value or columns.text(row, column)
end

--- A function from a row to its prompt, before any chat template.
---@param rows rille.Rows
---@param template? string
---@return fun(row: table): string|table[]
function prompts.reader(rows, template)
  if template then
    return compile(rows, template)
  end
  local column = rows:column("prompt") or rows:column("messages") or rows:column("question")
  if not column then
    columns.missing(rows, '"prompt", "messages" or "question"', "--template, as in --template 'Q: {text}'")
  end
  return function(row)
    return prompts.content_in(row, column --[[@as string]])
  end
end

---@param messages table[]
function prompts.check_messages(messages)
  for i, message in ipairs(messages) do
    local has_role = type(message) == "table" and type(message.role) == "string"
    if not (has_role and (type(message.content) == "string" or json.is_array(message.tool_calls))) then
      errors.raise('message %d must be like {"role": "user", "content": "text"}', i)
    end
  end
end

--- The variables that the chat template gets for a prompt that has no row.
prompts.CHAT_OPTIONS = { add_generation_prompt = true, date_string = TEMPLATE_DATE }

--- The variables that the chat template gets for a row's prompt. Tool schemas come from its `tools` column, if any.
---@param rows rille.Rows
---@param row table
---@param default_tools? table[]
---@return table
function prompts.chat_options(rows, row, default_tools)
  local column = rows:column("tools")
  local tools = column and row[column]
  if type(tools) == "string" and tools:match("^%s*%[%s*{") then
    tools = json.decode(tools, column)
  end
  -- Anything else in a column of that name is the data set's own business.
  local has_schemas = json.is_array(tools) and type(tools[1]) == "table"
  return { add_generation_prompt = true, date_string = TEMPLATE_DATE, tools = has_schemas and tools or default_tools }
end

--- A prompt as the model gets it.
---@param content string|table[]
---@param tokenizer rille.Tokenizer
---@param chat string the option --chat
---@param chat_options table
---@return rille.Prompt prompt without its row and place
function prompts.format(content, tokenizer, chat, chat_options)
  local prompt = { text = content }
  if #content == 0 then
    errors.raise("the prompt is empty")
  elseif type(content) == "table" then
    prompts.check_messages(content)
    if content[#content].role == "assistant" then
      errors.raise("the conversation ends with the assistant's answer; move that to a column of its own")
    elseif chat == "off" then
      errors.raise("a list of messages needs the chat template, but --chat is off")
    end
    prompt.messages, prompt.text = content, tokenizer:chat(content, chat_options)
  elseif chat == "on" or chat == "auto" and tokenizer:has_chat_template() then
    prompt.messages = { { role = "user", content = content } }
  end
  if prompt.messages then
    prompt.ids, prompt.chat_options = tokenizer:encode_chat(prompt.messages, chat_options), chat_options
  else
    prompt.ids = rollout.encode_prompt(tokenizer, content --[[@as string]])
  end
  return prompt
end

return prompts
