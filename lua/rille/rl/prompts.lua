--- Turns a data set's rows into prompts, and deals them out in batches.
local columns = require("rille.rl.columns")
local errors = require("rille.errors")
local json = require("rille.json")
local rollout = require("rille.rollout")
local shuffle = require("rille.shuffle")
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

--- A data set's prompts, all checked.
---@class rille.Prompts
---@field rows rille.Rows
---@field package encode fun(row: table): rille.Prompt without its row and place
---@field package usable integer[] row numbers
---@field package orders table<integer, { seed: integer, position_of: function }> by the redraw
local Prompts = {}
Prompts.__index = Prompts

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
function Prompts.content_in(row, column)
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
function Prompts.reader(rows, template)
  if template then
    return compile(rows, template)
  end
  local column = rows:column("prompt") or rows:column("messages") or rows:column("question")
  if not column then
    columns.missing(rows, '"prompt", "messages" or "question"', "--template, as in --template 'Q: {text}'")
  end
  return function(row)
    return Prompts.content_in(row, column --[[@as string]])
  end
end

---@param messages table[]
function Prompts.check_messages(messages)
  for i, message in ipairs(messages) do
    local has_role = type(message) == "table" and type(message.role) == "string"
    if not (has_role and (type(message.content) == "string" or json.is_array(message.tool_calls))) then
      errors.raise('message %d must be like {"role": "user", "content": "text"}', i)
    end
  end
end

--- The variables that the chat template gets for a prompt that has no row.
Prompts.CHAT_OPTIONS = { add_generation_prompt = true, date_string = TEMPLATE_DATE }

--- The variables that the chat template gets for a row's prompt. Tool schemas come from its `tools` column, if any.
---@param rows rille.Rows
---@param row table
---@param default_tools? table[]
---@return table
function Prompts.chat_options(rows, row, default_tools)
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
function Prompts.format(content, tokenizer, chat, chat_options)
  local prompt = { text = content }
  if #content == 0 then
    errors.raise("the prompt is empty")
  elseif type(content) == "table" then
    Prompts.check_messages(content)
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

--- How long a row's `ids` may be, and what the messages about that say.
---@alias rille.LengthRule { limit: integer, skip: boolean, noun: string, advice: string }

--- The rows that --where asks for. Checks every one now, so that a bad one cannot end a run hours later.
---@param rows rille.Rows
---@param where string[]
---@param encode fun(row: table): rille.Prompt
---@param rule rille.LengthRule
---@return rille.Prompts
function Prompts.select(rows, where, encode, rule)
  local self, limit = setmetatable({ rows = rows, encode = encode, usable = {}, orders = {} }, Prompts), rule.limit
  local is_wanted, wanted = columns.filter(rows, where), 0
  local function is_usable(row)
    if not is_wanted(row) then
      return false
    end
    wanted = wanted + 1
    local length = #encode(row).ids
    if length > limit and not rule.skip then
      errors.raise("the %s has %d tokens, which is over the limit of %d; %s", rule.noun, length, limit, rule.advice)
    end
    return length <= limit
  end
  for number = 1, rows:count() do
    if errors.at(rows:place(number), is_usable, rows:get(number)) then
      table.insert(self.usable, number)
    end
  end
  if wanted == 0 then
    errors.raise("%s: neither this row nor any other has what --where asks for", rows:place(1))
  elseif #self.usable == 0 then
    errors.raise("%s: this and every other %s is over the limit of %d tokens", rows:place(1), rule.noun, limit)
  elseif #self.usable < wanted then
    local skipped = wanted - #self.usable
    terminal.say("note: skipped %d of %d rows, whose %ss are over %d tokens", skipped, wanted, rule.noun, limit)
  end
  return self
end

---@param rows rille.Rows
---@param tokenizer rille.Tokenizer
---@param options table<string, any> where, template, chat and skip_long_prompts
---@param limit integer the most tokens in a prompt
---@param check_row fun(row: table) raises if the rewards cannot score this row
---@param tools? table[] schemas for the chat template, for rows that have none of their own
---@return rille.Prompts
function Prompts.new(rows, tokenizer, options, limit, check_row, tools)
  local content = Prompts.reader(rows, options.template)
  local advice = "lower --max-new-tokens, raise --max-prompt-tokens if set, or add --skip-long-prompts"
  return Prompts.select(rows, options.where, function(row)
    check_row(row)
    return Prompts.format(content(row), tokenizer, options.chat, Prompts.chat_options(rows, row, tools))
  end, { limit = limit, skip = options.skip_long_prompts, noun = "prompt", advice = advice })
end

--- How many prompts there are, without the rows that were left out.
---@return integer
function Prompts:count()
  return #self.usable
end

---@param position integer from 1 to count
---@return rille.Prompt
function Prompts:get(position)
  local number = self.usable[position]
  local row = self.rows:get(number)
  local prompt = self.encode(row)
  prompt.row, prompt.row_number, prompt.rows, prompt.place = row, number, self.rows, self.rows:place(number)
  return prompt
end

--- The prompts from one position to another, in the file's order.
---@param first integer
---@param last integer
---@return rille.Prompt[]
function Prompts:range(first, last)
  local prompts = {}
  for position = first, math.min(last, self:count()) do
    prompts[#prompts + 1] = self:get(position)
  end
  return prompts
end

--- One of the prompts that a run goes through. Each pass over the data has its own order, which depends on the seed
--- alone, so a checkpoint needs to hold no position. Each redraw has its own orders.
---@param number integer from 1, through all steps
---@param seed integer
---@param redraw integer 0 for the run's first choice
---@return rille.Prompt
function Prompts:shuffled(number, seed, redraw)
  local order = self.orders[redraw]
  if not (order and order.seed == seed) then
    order = { seed = seed, position_of = shuffle.passes(self:count(), seed, redraw * 2 ^ 40) }
    self.orders[redraw] = order
  end
  return self:get(order.position_of(number))
end

--- A step's prompts.
---@param step integer from 1
---@param size integer
---@param seed integer
---@return rille.Prompt[]
function Prompts:shuffled_batch(step, size, seed)
  local prompts = {}
  for i = 1, size do
    prompts[i] = self:shuffled((step - 1) * size + i, seed, 0)
  end
  return prompts
end

return Prompts
