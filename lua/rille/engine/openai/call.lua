--- A call to OpenAI's chat or completions, and its prompts as token ids.
local Conversation = require("rille.formats.chat.conversation")
local Refusal = require("rille.engine.openai.refusal")
local ReplyParser = require("rille.formats.chat.reply_parser")
local Stopping = require("rille.engine.stopping")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local escapes = require("rille.formats.chat.escapes")
local fields = require("rille.engine.openai.fields")
local json = require("rille.base.json")
local reply = require("rille.formats.chat.reply")
local tables = require("rille.base.tables")

--- What a chat call gets where it says nothing else.
---@alias rille.ChatDefaults { system: string?, chat_kwargs: table<string, any>? }

---@class rille.ApiCall
---@field engine rille.Engine
---@field fields table<string, any> of its body
---@field prompts integer[][] of a chat call, only after `encode`
---@field n integer choices for each
---@field max_tokens? integer
---@field top_logprobs? integer nil if it wants no log-probs
---@field stopping rille.Stopping
---@field conversation? rille.ChatConversation of a chat call, as are the rest
---@field tools? table[] whose calls are looked for
---@field opening? rille.Escaped the start of a tool call, which ends the prompt and counts as part of the reply
---@field opens_reasoning? boolean
---@field most_calls number of tools, in one reply
local Call = {}
Call.__index = Call

--- A response is built in memory, where each log-prob takes about a kilobyte.
local MOST_LOGPROBS = 2 ^ 18

---@param given table<string, any>
---@param defaults rille.ChatDefaults
---@return table<string, any>
local function template_variables(given, defaults)
  local variables = tables.overlay({}, defaults.chat_kwargs)
  if given.reasoning_effort then
    variables.reasoning_effort = given.reasoning_effort
    variables.enable_thinking = given.reasoning_effort ~= "none"
  end
  variables.tools = given.tools or variables.tools
  return tables.overlay(variables, given.chat_template_kwargs)
end

--- A conversation that goes on with the assistant's calls of a placeholder.
---@param conversation rille.ChatConversation
---@param list rille.Message[] before that
---@param count integer
---@return rille.ChatConversation
local function with_calls(conversation, list, count)
  local turn = { role = "assistant", content = "", tool_calls = {} }
  for i = 1, count do
    local called = json.object({ name = Conversation.PLACE, arguments = { a = 1 } }, { "name" })
    turn.tool_calls[i] = { id = "call0000" .. i, type = "function", ["function"] = called }
  end
  return Conversation.new(conversation.format, tables.extend(tables.extend({}, list), { turn }), conversation.variables)
end

--- Llama 3's template would refuse to take a reply with two calls back.
---@param conversation rille.ChatConversation
---@return boolean
local function writes_several_calls(conversation)
  local trial = with_calls(conversation, { { role = "user", content = "." } }, 2)
  return errors.attempt(trial.render, trial, 2, {}, false) ~= nil
end

--- How the template starts a call, so that the model cannot but go on with one.
---@param conversation rille.ChatConversation
---@param name? string of the function; without one, the model picks
---@return rille.Escaped
local function opening_of_call(conversation, name)
  local _, text = reply.write(with_calls(conversation, conversation.messages, 1), #conversation.messages + 1)
  local before, after = text:match("^(.-)" .. Conversation.PLACE .. "(.*)")
  local closing = after:match("^[{(]") or after:match("^[^{(\n]*[^{(%s]") or "" -- or the model could add to the name
  return name and before .. conversation.format.escape(name) .. closing or before
end

---@param self rille.ApiCall
---@param choice "required"|{ name: string }
local function require_tool(self, choice)
  local name = type(choice) == "table" and choice.name or nil
  local function is_meant(tool)
    return not name or tool["function"].name == name
  end
  if not tables.any(self.tools or {}, is_meant) then
    Refusal.raise(400, "tool_choice asks for a function that is not among the tools", "invalid_value", "tool_choice")
  end
  self.opening = opening_of_call(assert(self.conversation), name)
end

---@param self rille.ApiCall
---@param defaults rille.ChatDefaults
local function read_chat(self, defaults)
  local given, format = self.fields, assert(self.engine.format)
  local list = given.messages
  if not format.tokenizer:has_chat_template() then
    errors.raise("the model has no chat template; call /v1/completions, or give Rille one with --chat-template")
  elseif given.tools and not format.tokenizer:_template_mentions("tools") then
    local text = "the model's chat template has no place for tools; give Rille one that has with --chat-template"
    Refusal.raise(400, text, "unsupported_value", "tools")
  elseif given.add_generation_prompt == false and not given.continue_final_message then
    errors.raise("add_generation_prompt can be false only with continue_final_message")
  elseif given.top_logprobs and not given.logprobs then
    Refusal.raise(400, "top_logprobs needs logprobs to be true", "invalid_value", "top_logprobs")
  end
  if defaults.system and list[1].role ~= "system" then
    table.insert(list, 1, { role = "system", content = defaults.system })
  end
  local conversation = Conversation.new(format, list, template_variables(given, defaults))
  conversation.is_live = true
  self.conversation = conversation
  self.tools = given.tool_choice ~= "none" and conversation:tools() or nil
  if self.tools and (given.parallel_tool_calls == false or not writes_several_calls(conversation)) then
    self.most_calls = 1
  end
  if given.tool_choice == "required" or type(given.tool_choice) == "table" then
    require_tool(self, given.tool_choice)
  end
  self.max_tokens = given.max_completion_tokens or given.max_tokens
  self.top_logprobs = given.logprobs and (given.top_logprobs or 0) or nil
end

---@param self rille.ApiCall
---@param ids any
local function check_prompt(self, ids)
  self.engine.model:_check_ids(ids, "the prompt")
  if not ids[1] then
    errors.raise("the prompt is empty")
  end
end

---@param self rille.ApiCall
local function read_completions(self)
  local given, tokenizer = self.fields, assert(self.engine.tokenizer)
  if #given.prompt * self.n > fields.MOST_CHOICES then
    errors.raise("that makes %d choices; the limit is %d", #given.prompt * self.n, fields.MOST_CHOICES)
  elseif given.echo and given.logprobs then
    Refusal.raise(400, "the log-probs of a prompt are not supported; leave out echo", "unsupported_value", "echo")
  end
  self.prompts = tables.map(given.prompt, function(prompt)
    return type(prompt) == "string" and tokenizer:_encode_prompt(escapes.none(prompt)) or prompt
  end)
  for _, ids in ipairs(self.prompts) do
    check_prompt(self, ids)
  end
  self.max_tokens = given.max_tokens
  self.top_logprobs = given.logprobs
end

--- Gives a chat call its prompt: these ids, or else those of its messages.
---@param ids? integer[] which are changed
function Call:encode(ids)
  local conversation, tokenizer = self.conversation, assert(self.engine.tokenizer)
  if not conversation then
    return
  end
  local function encode_messages()
    local count = #conversation.messages
    local text = self.fields.continue_final_message and conversation:prompt() or conversation:prompt_after(count)
    local encoded = tokenizer:_encode_part(text)
    check_prompt(self, encoded)
    return encoded
  end
  local prompt = ids or Refusal.on_bad_input("messages", encode_messages)
  self.opens_reasoning = conversation.format:opens_reasoning(prompt)
  if self.opening then
    tables.extend(prompt, tokenizer:_encode_part(self.opening, prompt[#prompt]))
  end
  self.prompts = { prompt }
end

--- The most tokens of each choice whose log-probs fit into a response.
---@return number
function Call:most_tokens()
  local choices = self.n * (self.conversation and 1 or #self.prompts)
  return self.top_logprobs and math.floor(MOST_LOGPROBS / choices / (1 + self.top_logprobs)) or math.huge
end

--- Reads a request's body, and raises what is wrong with it.
---@param engine rille.Engine
---@param body string
---@param is_chat boolean
---@param defaults rille.ChatDefaults
---@return rille.ApiCall
function Call.read(engine, body, is_chat, defaults)
  local given = fields.read(body, is_chat)
  local self = setmetatable({ engine = engine, fields = given, n = given.n or 1, most_calls = math.huge }, Call)
  if is_chat then
    read_chat(self, defaults)
  else
    read_completions(self)
  end
  if (self.max_tokens or 1) > self:most_tokens() then
    errors.raise("that could give over %d log-probs; lower max_tokens, n or top_logprobs", MOST_LOGPROBS)
  end
  for id in pairs(given.logit_bias or {}) do
    check.integer(id, "a token id in logit_bias", 0, engine.model.vocab_size - 1)
  end
  engine.model:_check_ids(given.stop_token_ids or {}, "stop_token_ids")
  self:stop_at({})
  return self
end

--- What a choice's text starts with, though the model did not draw it.
---@param index integer from 0
---@return string
function Call:text_before(index)
  if not self.fields.echo then
    return escapes.remove(self.opening or "")
  end
  local prompt = self.fields.prompt[math.floor(index / self.n) + 1]
  return type(prompt) == "string" and prompt or self.engine.tokenizer:decode(prompt)
end

--- A parser for one of its replies. A completion is all words.
---@return rille.ReplyParser
function Call:reply_parser()
  return ReplyParser.new(
    self.conversation and self.conversation.format.reasoning_tags,
    self.opens_reasoning,
    self.tools
  )
end

--- Sets when its choices end: as the call says, and also as these options do.
---@param options rille.GenerateOptions
function Call:stop_at(options)
  local given = self.fields
  ---@type any
  local stop = type(options.stop) == "string" and { options.stop } or options.stop or {}
  self.stopping = Stopping.new(self.engine.model, self.engine.format, {
    stop = tables.extend(tables.extend({}, stop), given.stop or {}),
    stop_ids = tables.extend(tables.extend({}, options.stop_ids or {}), given.stop_token_ids or {}),
    ignore_eos = options.ignore_eos or given.ignore_eos,
  })
  self.stopping.continues_text = not self.conversation or self.opening ~= nil or given.continue_final_message
end

return Call
