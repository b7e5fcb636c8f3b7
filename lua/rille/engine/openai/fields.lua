--- The fields of a request to OpenAI's two calls. One that would change the answer, and that Rille lacks, is refused.
local Refusal = require("rille.engine.openai.refusal")
local check = require("rille.base.check")
local digest = require("rille.base.digest")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local messages = require("rille.formats.chat.messages")
local number = require("rille.base.json.number")
local tables = require("rille.base.tables")

local fields = { MOST_CHOICES = 256 }

local MOST_MESSAGES, MOST_STOPS, LONGEST_STOP, MOST_TOP_LOGPROBS, MOST_BIASES = 4096, 16, 256, 20, 1024

--- Checks a field's value, and gives what is kept of it.
---@alias rille.FieldReader fun(value: any, name: string, body: table?): any

---@param expected type
---@return rille.FieldReader
local function of_type(expected)
  return function(value, name)
    return check.type(value, expected, name)
  end
end

---@param kind "integer"|"number"
---@param low? number
---@param high? number
---@return rille.FieldReader
local function within(kind, low, high)
  return function(value, name)
    return check[kind](value, name, low, high)
  end
end

--- For what Rille lacks, but clients send with the value that turns it off.
---@param neutral string as JSON
---@param advice? string
---@return rille.FieldReader
local function only(neutral, advice)
  return function(value, name)
    if json.encode(value) ~= neutral and value ~= tonumber(neutral) then
      errors.raise("%s is not supported; leave it out, or %s", name, advice or ("give " .. neutral))
    end
  end
end

---@type rille.FieldReader
local function ignored() end

---@type rille.FieldReader
local function object(value, name)
  if type(value) ~= "table" or json.is_array(value) then
    errors.raise("%s must be an object, got %s", name, json.is_array(value) and "a list" or check.describe(value))
  end
  return messages.without_nulls(value)
end

---@param value any
---@param name string
---@param most integer
---@return any[]
local function list(value, name, most)
  if not json.is_array(value) then
    errors.raise("%s must be a list, got %s", name, type(value) == "table" and "an object" or check.describe(value))
  elseif #value > most then
    errors.raise("%s has %d items; the limit is %d", name, #value, most)
  end
  return value
end

local COMMON = {
  model = of_type("string"),
  max_tokens = within("integer", 1),
  temperature = within("number", 0, 2),
  top_k = within("integer", -1, 2 ^ 31 - 1),
  min_p = within("number", 0, 1),
  n = within("integer", 1, fields.MOST_CHOICES),
  presence_penalty = within("number", -2, 2),
  frequency_penalty = within("number", -2, 2),
  stream = of_type("boolean"),
  stream_options = object,
  ignore_eos = of_type("boolean"),
  return_token_ids = of_type("boolean"),
  repetition_penalty = only("1"),
  user = ignored,
}

---@type rille.FieldReader
function COMMON.top_p(value, name)
  return math.max(check.number(value, name, 0, 1), 1e-30) -- 0 keeps the likeliest token alone
end

--- Clients make seeds of 64 bits, which only their digits hold.
---@type rille.FieldReader
function COMMON.seed(value, name, body)
  if math.abs(check.number(value, name)) >= 2 ^ 53 then
    return digest.integer(assert(number.text(assert(body), name)))
  end
  return check.integer(value, name)
end

---@type rille.FieldReader
function COMMON.stop(value, name)
  local stops = type(value) == "string" and json.array({ value }) or value
  for _, stop in ipairs(list(stops, name, MOST_STOPS)) do
    if #check.type(stop, "string", "a stop") > LONGEST_STOP or stop == "" then
      errors.raise("a stop must have from 1 to %d bytes, got %d", LONGEST_STOP, #stop)
    end
  end
  return stops
end

---@type rille.FieldReader
function COMMON.stop_token_ids(value, name)
  return list(value, name, MOST_STOPS)
end

---@type rille.FieldReader
function COMMON.logit_bias(value, name)
  local biases = {}
  for _, key in ipairs(list(json.array(json.keys(object(value, name))), name, MOST_BIASES)) do
    local id = check.integer(tonumber(key) or key, "a token id in logit_bias", 0)
    biases[id] = check.number(value[key], "a bias in logit_bias", -100, 100)
  end
  return biases
end

local CHAT = tables.overlay({
  max_completion_tokens = within("integer", 1),
  logprobs = of_type("boolean"),
  top_logprobs = within("integer", 0, MOST_TOP_LOGPROBS),
  parallel_tool_calls = of_type("boolean"),
  reasoning_effort = of_type("string"),
  continue_final_message = of_type("boolean"),
  add_generation_prompt = of_type("boolean"),
  response_format = only('{"type":"text"}', "ask for structured output as the call of a tool"),
  modalities = only('["text"]'),
}, COMMON)

local HINTS =
  "metadata store service_tier safety_identifier prompt_cache_key prompt_cache_retention prediction verbosity"
for name in HINTS:gmatch("%S+") do
  CHAT[name] = ignored
end

---@type rille.FieldReader
function CHAT.messages(value, name)
  if not list(value, name, MOST_MESSAGES)[1] then
    errors.raise("messages is empty")
  end
  local read = messages.read(value, name)
  for position, message in ipairs(read) do
    if not messages.is_role(message.role) then
      errors.raise("message %d has the unknown role %s", position, check.describe(message.role))
    end
    message.weight = message.role == "assistant" and 0 or nil -- history may hold an empty reply
  end
  return read
end

---@type rille.FieldReader
function CHAT.tools(value, name)
  for position, tool in ipairs(list(value, name, math.huge)) do
    local called = type(tool) == "table" and tool["function"]
    if type(called) ~= "table" or type(called.name) ~= "string" then
      errors.raise('tool %d must be like {"type": "function", "function": {"name": "add", "parameters": {}}}', position)
    end
  end
  return value[1] and value or nil
end

--- Gives "none", "auto", "required", or the function.
---@type rille.FieldReader
function CHAT.tool_choice(value, name)
  if type(value) ~= "table" then
    return check.one_of(value, { "none", "auto", "required" }, name)
  end
  local called = object(value["function"], "the function of tool_choice")
  return { name = check.type(called.name, "string", "the name in tool_choice") }
end

---@type rille.FieldReader
function CHAT.chat_template_kwargs(value, name)
  local variables = object(value, name)
  for _, key in ipairs({ "messages", "tools", "add_generation_prompt" }) do
    if variables[key] ~= nil then
      errors.raise('%s cannot set "%s"', name, key)
    end
  end
  return variables
end

local COMPLETIONS = tables.overlay({
  logprobs = within("integer", 0, MOST_TOP_LOGPROBS),
  echo = of_type("boolean"),
  best_of = only("1"),
  suffix = only('""'),
}, COMMON)

--- Gives a list of prompts, each text or ids.
---@type rille.FieldReader
function COMPLETIONS.prompt(value, name)
  if type(value) == "string" or type(list(value, name, math.huge)[1]) == "number" or not value[1] then
    return { value }
  end
  return list(value, name, fields.MOST_CHOICES)
end

--- The checked fields of a request's body. A null is left out.
---@param text string
---@param is_chat boolean
---@return table<string, any>
function fields.read(text, is_chat)
  local readers, needed = COMPLETIONS, "prompt"
  if is_chat then
    readers, needed = CHAT, "messages"
  end
  local body, read = json.decode(text, "the body"), {}
  if type(body) ~= "table" or json.is_array(body) then
    errors.raise("the body must be a JSON object")
  elseif body[needed] == nil or body[needed] == json.null then
    Refusal.raise(400, ("the request has no %s"):format(needed), "missing_required_parameter", needed)
  end
  for _, name in ipairs(json.keys(body)) do
    if body[name] ~= json.null and not readers[name] then
      Refusal.raise(400, ("%s is not supported"):format(check.describe(name)), "unknown_parameter", name:sub(1, 64))
    elseif body[name] ~= json.null then
      read[name] = Refusal.on_bad_input(name, readers[name], body[name], name, body)
    end
  end
  return read
end

return fields
