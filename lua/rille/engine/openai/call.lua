--- A call to OpenAI's chat or completions, with its prompts as token ids.
local Conversation = require("rille.formats.chat.conversation")
local Refusal = require("rille.engine.openai.refusal")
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
---@field prompts integer[][]
---@field n integer choices for each
---@field max_tokens? integer
---@field top_logprobs? integer nil if it wants no log-probs
---@field stopping rille.Stopping
---@field conversation? rille.ChatConversation of a chat call, as are the rest
---@field text? rille.Escaped of its prompt
---@field tools? table[] whose calls are looked for
---@field opening? rille.Escaped the start of a tool call, which follows `text` and counts as part of the reply
---@field opens_reasoning? boolean
local Call = {}
Call.__index = Call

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

--- How the template starts a call, so that the model cannot but go on with one.
---@param conversation rille.ChatConversation
---@param name? string of the function; without one, the model picks
---@return rille.Escaped
local function opening_of_call(conversation, name)
  local called = json.object({ name = Conversation.PLACE, arguments = { a = 1 } }, { "name" })
  local call = { id = "call00001", type = "function", ["function"] = called }
  local list = tables.extend({}, conversation.messages)
  table.insert(list, { role = "assistant", content = "", tool_calls = { call } })
  local _, text = reply.write(Conversation.new(conversation.format, list, conversation.variables), #list)
  local before, after = text:match("^(.-)" .. Conversation.PLACE .. "([^{(\n]*)")
  return name and before .. conversation.format.escape(name) .. after:match("^(.-)%s*$") or before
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
  local list, continues = given.messages, given.continue_final_message or false
  if not format.tokenizer:has_chat_template() then
    errors.raise("the model has no chat template; call /v1/completions, or give Rille one with --chat-template")
  elseif given.tools and not format.tokenizer:_template_mentions("tools") then
    local text = "the model's chat template has no place for tools; give Rille one that has with --chat-template"
    Refusal.raise(400, text, "unsupported_value", "tools")
  elseif given.add_generation_prompt == continues then
    errors.raise("add_generation_prompt must be false with continue_final_message, and else true")
  elseif given.top_logprobs and not given.logprobs then
    Refusal.raise(400, "top_logprobs needs logprobs to be true", "invalid_value", "top_logprobs")
  end
  if defaults.system and list[1].role ~= "system" then
    table.insert(list, 1, { role = "system", content = defaults.system })
  end
  local conversation = Conversation.new(format, list, template_variables(given, defaults))
  self.conversation = conversation
  self.text = continues and conversation:prompt() or conversation:prompt_after(#list)
  self.tools = given.tool_choice ~= "none" and conversation:tools() or nil
  if given.tool_choice == "required" or type(given.tool_choice) == "table" then
    require_tool(self, given.tool_choice)
  end
  self.prompts = { format.tokenizer:_encode_part(self.text) }
  self.opens_reasoning = format:opens_reasoning(self.prompts[1])
  self.prompts[1] = self:with_opening(self.prompts[1])
  self.max_tokens = given.max_completion_tokens or given.max_tokens
  self.top_logprobs = given.logprobs and (given.top_logprobs or 0) or nil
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
  self.max_tokens = given.max_tokens
  self.top_logprobs = given.logprobs
end

--- Adds the opening of a required tool call to a prompt.
---@param ids integer[]
---@return integer[] ids
function Call:with_opening(ids)
  return self.opening and tables.extend(ids, self.engine.tokenizer:_encode_part(self.opening, ids[#ids])) or ids
end

--- Reads a request's body, and raises what is wrong with it.
---@param engine rille.Engine
---@param body string
---@param is_chat boolean
---@param defaults rille.ChatDefaults
---@return rille.ApiCall
function Call.read(engine, body, is_chat, defaults)
  local given = fields.read(body, is_chat)
  local self = setmetatable({ engine = engine, fields = given, n = given.n or 1 }, Call)
  if is_chat then
    read_chat(self, defaults)
  else
    read_completions(self)
  end
  for _, ids in ipairs(self.prompts) do
    engine.model:_check_ids(ids, "the prompt")
    if not ids[1] then
      errors.raise("the prompt is empty")
    end
  end
  for id in pairs(given.logit_bias or {}) do
    check.integer(id, "a token id in logit_bias", 0, engine.model.vocab_size - 1)
  end
  engine.model:_check_ids(given.stop_token_ids or {}, "stop_token_ids")
  self:stop_at({})
  return self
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
