--- Prompts and completions as TRL gives them to a reward function: messages if the row's prompt is, and else text.
local Instance = require("rille.tasks.text.rollout.python_instance")
local RowReader = require("rille.tasks.text.data.row_reader")
local columns = require("rille.train.columns")
local json = require("rille.base.json")
local messages = require("rille.formats.chat.messages")
local reasoning = require("rille.formats.chat.reasoning")
local tables = require("rille.base.tables")
local tool_calls = require("rille.formats.chat.tool_calls")
local utf8 = require("rille.base.utf8")

local trl = {}

local KEYS = { "role", "name", "reasoning_content", "content", "tool_calls" }

--- What a reply says before its first call.
---@param text string
---@return string
local function before_calls(text)
  local first
  for tag in pairs(tool_calls.FORMATS) do
    local at = text:find(tag, 1, true)
    first = at and math.min(at, first or at) or first
  end
  return (text:sub(1, (first or 1) - 1):gsub("\n$", ""))
end

--- A reply with its reasoning and its calls apart, as transformers' `parse_response` has it.
---@param text string
---@param starts_in_reasoning? boolean
---@param tools? table[]
---@return table
function trl.assistant_message(text, starts_in_reasoning, tools)
  local message = json.object({ role = "assistant", content = text }, KEYS)
  local thought, rest = reasoning.split(text)
  local unfinished = reasoning.unfinished(text) or thought == "" and starts_in_reasoning and text
  if unfinished then
    message.reasoning_content = utf8.trimmed(unfinished)
    message.content = ""
  elseif thought ~= "" then
    message.reasoning_content = utf8.trimmed(reasoning.without_tags(thought))
    message.content = rest:gsub("^%s+", "")
  end
  for _, call in ipairs(tool_calls.find(text, starts_in_reasoning, tools)) do
    local called = json.object({ name = call.name, arguments = call.arguments }, { "name", "arguments" })
    message.tool_calls = message.tool_calls or {}
    table.insert(message.tool_calls, json.object({ type = "function", ["function"] = called }, { "type", "function" }))
  end
  if message.tool_calls then
    message.content = before_calls(message.content)
  end
  return message
end

---@param name? string
---@param content string
---@return table
function trl.tool_message(name, content)
  return json.object({ role = "tool", name = name, content = content }, KEYS)
end

--- The turns of an episode that Lua or an agent has played.
---@param sample rille.ScoredSample
---@return table[]
local function messages_of_turns(sample)
  local list, unanswered = {}, {}
  for _, turn in ipairs(sample.turns) do
    local text = utf8.repair(turn.text or "")
    local message = json.object({ role = turn.role, content = text }, KEYS)
    if turn.role == "assistant" then
      message = trl.assistant_message(text, sample.starts_in_reasoning, sample.tools)
      unanswered = tables.extend({}, message.tool_calls or {})
    elseif turn.role == "tool" and unanswered[1] then
      message.name = table.remove(unanswered, 1)["function"].name
    end
    if list[1] or turn.role == "assistant" then -- an agent's turns start with its prompt
      table.insert(list, message)
    end
  end
  return list
end

--- All that follows the prompt, tools' results too.
---@param sample rille.ScoredSample
---@return integer[]
local function completion_ids(sample)
  local ids = json.array()
  for i, id in ipairs(sample.tokens) do
    tables.extend(ids, i > 1 and sample.inserts and sample.inserts[i] or {})
    table.insert(ids, id)
  end
  return ids
end

--- The row's prompt as messages: as they stand in TRL's column, or else as Rille has read them. Nil if it is text.
---@param rows rille.Rows
---@param row table
---@return table[]?
local function prompt_messages(rows, row)
  local own, dialogue = columns.filled(row, columns.get(rows, "prompt")), RowReader.dialogue_of(rows)
  local value = own or columns.value(row, dialogue)
  if not messages.are_in(value) then
    return nil
  elseif json.is_array(own) and own[1].role then
    return own
  end
  local list = messages.read(value, "the prompt")
  if not own and list[#list].role == "assistant" then
    table.remove(list)
  end
  return list
end

--- The prompt of an environment's episode, which ends with what `reset` gave.
---@param list table[]
---@param observation? string
---@return table[]
local function with_observation(list, observation)
  list = tables.deep_copy(list)
  local last = list[#list]
  if type(last.content) == "string" then
    last.content = last.content .. (observation or "")
  elseif observation then
    table.insert(last.content, json.object({ type = "text", text = observation }, { "type", "text" }))
  end
  return list
end

--- A sample of one turn. TRL decodes it without special tokens, or parses it if the tokenizer's files say how.
---@param sample rille.ScoredSample
---@param is_conversation boolean
---@param tokenizer? rille.Tokenizer none if the sample's own text counts
---@return string|table[]
local function single_turn(sample, is_conversation, tokenizer)
  local text = tokenizer and tokenizer:decode(sample.tokens, { skip_special_tokens = true }) or sample.text
  if not is_conversation then
    return text
  end
  local settings = tokenizer and tokenizer:_settings() or {}
  if type(settings.response_template) == "table" or type(settings.response_schema) == "table" then
    return { trl.assistant_message(sample.text, sample.starts_in_reasoning, sample.tools) }
  end
  return { json.object({ role = "assistant", content = text }, KEYS) }
end

---@param instance rille.PythonInstance
---@return boolean
local function is_restored(instance)
  return instance:restore(function(request)
    return instance.pool.worker:call(request)
  end) ~= nil
end

---@param rows rille.Rows that the samples are from
---@param options table<string, any>
---@param tokenizer rille.Tokenizer
---@return rille.PythonShaper
function trl.shaper(rows, options, tokenizer)
  return function(sample)
    local list = not options.template and prompt_messages(rows, sample.row) or nil
    local shaped = { row = sample.row, prompt = list or sample.prompt, ids = completion_ids(sample) }
    local instance = Instance.of_sample[sample]
    if instance and not is_restored(instance) then
      return nil, "Python was restarted, and the episode's environment could not be brought back"
    elseif instance then
      list = list or { json.object({ role = "user", content = sample.prompt }, KEYS) }
      shaped.prompt = with_observation(list, instance.observation)
      shaped.completion = instance.messages
      shaped.environment = instance.number
    elseif sample.turns then
      shaped.completion = list and messages_of_turns(sample) or sample.text
    else
      shaped.completion = single_turn(sample, list ~= nil, not options.stop[1] and tokenizer or nil)
    end
    return shaped
  end
end

return trl
