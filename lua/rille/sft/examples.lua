--- Turns a row into the tokens that supervised fine-tuning trains on, each in the context that a rollout would give it.
local columns = require("rille.rl.columns")
local errors = require("rille.errors")
local json = require("rille.json")
local prompts = require("rille.rl.prompts")
local tables = require("rille.tables")

local extend = tables.extend

---@class rille.Example: rille.Prompt
---@field ids integer[] its longest sequence
---@field groups rille.Group[] one for each sequence, with one sample

---@class rille.Examples
---@field package tokenizer rille.Tokenizer
---@field package end_ids integer[] that stop a rollout; the first is added where one is needed
local Examples = {}
Examples.__index = Examples

---@param text string
---@param start string
---@return string? rest nil if the text starts otherwise
local function after(text, start)
  return text:sub(1, #start) == start and text:sub(#start + 1) or nil
end

--- The ids of a text that follows another. They are those of the two together, unless a token spans the seam.
---@param before string
---@param text string
---@return integer[]
function Examples:continuation(before, text)
  local plain = { add_special_tokens = false }
  local head, whole = self.tokenizer:encode(before, plain), self.tokenizer:encode(before .. text, plain)
  for i, id in ipairs(head) do
    if whole[i] ~= id then
      return self.tokenizer:encode(text, plain)
    end
  end
  return table.move(whole, #head + 1, #whole, 1, {})
end

--- The text as far as its last end token; nil if it has none.
---@param text string
---@return string?
function Examples:through_end(text)
  local length = 0
  for _, id in ipairs(self.end_ids) do
    local mark = self.tokenizer:decode({ id })
    length = math.max(length, #mark > 0 and #(text:match("^.*" .. mark:gsub("%p", "%%%0")) or "") or 0)
  end
  return length > 0 and text:sub(1, length) or nil
end

--- The ids of a reply, which end with an end token.
---@param asked string
---@param reply string
---@return integer[] ids
---@return string? written all the text so far; nil if the end token had to be added
function Examples:reply(asked, reply)
  local ended = self:through_end(reply)
  if ended then
    return self:continuation(asked, ended), asked .. ended
  end
  return extend(self:continuation(asked, reply), { self.end_ids[1] })
end

--- What the chat template writes before an assistant's message, and for it.
---@param messages table[]
---@param number integer
---@param chat_options table
---@return string asked
---@return string reply
function Examples:render(messages, number, chat_options)
  if number == 1 then
    errors.raise("the conversation starts with the assistant, so that turn has no prompt")
  end
  local closed = {}
  for key, value in pairs(chat_options) do
    closed[key] = key ~= "add_generation_prompt" and value
  end
  local asked = self.tokenizer:chat(table.move(messages, 1, number - 1, 1, {}), chat_options)
  local reply = after(self.tokenizer:chat(table.move(messages, 1, number, 1, {}), closed), asked)
  if not reply then
    errors.raise("the chat template does not write message %d as a continuation of the prompt for it", number)
  end
  ---@cast reply string
  local calls = messages[number].tool_calls
  for _, call in ipairs(json.is_array(calls) and calls or {}) do
    local name = type(call) == "table" and (type(call["function"]) == "table" and call["function"] or call).name
    if type(name) ~= "string" then
      errors.raise('message %d: a tool call must be like {"function": {"name": "add", "arguments": {}}}', number)
    elseif not reply:find(name, 1, true) then
      errors.raise("message %d calls %s, but this model's chat template leaves tool calls out", number, name)
    end
  end
  return asked, reply
end

--- Trains the assistant's turns from message number `first` on. They share one sequence for as long as the template
--- only appends; where it rewrites an earlier turn, as in dropping its reasoning, a new sequence starts.
---@param messages table[]
---@param first integer
---@param chat_options table
---@return rille.Example
function Examples:conversation(messages, first, chat_options)
  prompts.check_messages(messages)
  local example = { groups = {}, ids = {} }
  local sample, sequence, written -- of the newest sequence: what it trains, all its ids, and its text
  for number = first, #messages do
    if messages[number].role == "assistant" then
      local asked, reply = self:render(messages, number, chat_options)
      local between = written and after(asked, written)
      if written and between then
        sample.inserts[#sample.tokens + 1] = self:continuation(written, between)
        extend(sequence, sample.inserts[#sample.tokens + 1])
      else
        local prompt = self.tokenizer:encode_chat(table.move(messages, 1, number - 1, 1, {}), chat_options)
        sample, sequence = { tokens = {}, inserts = {} }, extend({}, prompt)
        table.insert(example.groups, { prompt = prompt, samples = { sample } })
      end
      local ids
      ids, written = self:reply(asked, reply)
      extend(sample.tokens, ids)
      example.ids = #extend(sequence, ids) > #example.ids and sequence or example.ids
    end
  end
  if not sample then
    errors.raise("there is no assistant's turn to learn from; add one, or name the answer's column with --answer")
  end
  return example
end

--- Trains the answer alone.
---@param prompt rille.Prompt
---@param answer string|table[] text, or the messages that follow the prompt
---@return rille.Example
function Examples:answered(prompt, answer)
  if #answer == 0 then
    errors.raise("the answer is empty")
  elseif prompt.messages then
    local turns = type(answer) == "table" and answer or { { role = "assistant", content = answer } }
    return self:conversation(extend(extend({}, prompt.messages), turns), #prompt.messages + 1, prompt.chat_options)
  elseif type(answer) == "table" then
    errors.raise("an answer that is a list of messages needs the chat template")
  end
  ---@cast answer string
  local tokens = self:continuation(prompt.text, answer)
  extend(tokens, tokens[#tokens] ~= self.end_ids[1] and { self.end_ids[1] } or {})
  return {
    ids = extend(extend({}, prompt.ids), tokens),
    groups = { { prompt = prompt.ids, samples = { { tokens = tokens } } } },
  }
end

--- A list is messages only if it looks like them; any other is an answer in JSON.
---@param row table
---@param column string
---@return string|table[]
local function answer_in(row, column)
  local answer = prompts.content_in(row, column)
  return type(answer[1]) == "table" and answer[1].role and answer or columns.text(row, column)
end

--- A function from a row to its example.
---@param rows rille.Rows
---@param model rille.Model
---@param tokenizer rille.Tokenizer
---@param options table<string, any> model, template, answer and chat
---@return fun(row: table): rille.Example
function Examples.encoder(rows, model, tokenizer, options)
  local self = setmetatable({ tokenizer = tokenizer, end_ids = extend({ tokenizer.eos_id }, model.eos_ids) }, Examples)
  if not self.end_ids[1] then
    errors.raise("%s names no end token, so it could not learn where an answer stops", options.model)
  end
  local answer_column = options.answer and columns.find(rows, options.answer, "--answer")
    or rows:column("completion")
    or rows:column("answer")
  local messages_column = not (options.template or options.answer) and rows:column("messages")
  if not (answer_column or messages_column) then
    columns.missing(rows, '"completion" or "answer"', '--answer, or a "messages" column and no --template')
  end
  local prompt_of = prompts.reader(rows, options.template)

  return function(row)
    local chat_options = prompts.chat_options(rows, row)
    local has_messages = messages_column and (row[messages_column] or json.null) ~= json.null
    local messages = has_messages and prompts.content_in(row, messages_column --[[@as string]])
    local last = type(messages) == "table" and messages[#messages]
    if answer_column and not (type(last) == "table" and last.role == "assistant") then
      local prompt = prompts.format(prompt_of(row), tokenizer, options.chat, chat_options)
      return self:answered(prompt, answer_in(row, answer_column))
    elseif type(messages) ~= "table" then
      errors.raise('"messages" must be a list such as [{"role": "user", "content": "text"}, ...]')
    elseif options.chat == "off" then
      errors.raise("a list of messages needs the chat template, but --chat is off")
    end
    return self:conversation(messages --[[@as table[] ]], 1, chat_options)
  end
end

return Examples
