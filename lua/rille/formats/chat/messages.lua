--- Brings messages from the forms that people store them in (OpenAI's, ShareGPT's, transformers') to the one form that
--- chat templates read.
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local number = require("rille.base.json.number")
local tables = require("rille.base.tables")
local utf8 = require("rille.base.utf8")

local messages = {}

--- Any other key goes to the template as it is.
---@class rille.Message: table<string, any>
---@field role string
---@field content string
---@field reasoning_content? string
---@field tool_calls? { id: string?, type: string, ["function"]: { name: string, arguments: table } }[]
---@field name? string of the tool that replies
---@field tool_call_id? string
---@field weight? 0 an assistant's turn that is not to be trained

local ROLES = {}
for role, others in pairs({
  system = "developer",
  user = "human prompter",
  assistant = "gpt chatgpt bing bard model bot ai function_call tool_call",
  tool = "function observation ipython function_response tool_response",
}) do
  ROLES[role] = role
  for other in others:gmatch("%S+") do
    ROLES[other] = role
  end
end

local TEXT_PARTS = { text = "text", input_text = "text", output_text = "text", refusal = "refusal" }
local MEDIA_PARTS = tables.set("image image_url input_image audio audio_url input_audio video video_url")
--- OpenAI's, Axolotl's and ms-swift's ways to say whether a turn is trained.
local WEIGHT_KEYS = { "weight", "train", "loss" }

---@param value any
---@return boolean
local function is_object(value)
  return type(value) == "table" and not json.is_array(value)
end

--- A copy without the keys whose value is null, at any depth. Arrow pads every object with the keys of all the others.
---@param value any
---@return any
function messages.without_nulls(value)
  return tables.deep_copy(value, json.null)
end

--- Whether a value could be a file's name or its data. A lone number is more likely a count.
---@param value any
---@return boolean
local function is_media_data(value)
  if type(value) == "table" then
    for _, item in pairs(value) do
      if type(item) == "number" or is_media_data(item) then
        return true
      end
    end
  end
  return type(value) == "string" and value:find("[^%s%[%]]") ~= nil
end

--- The columns, and the keys of a message, in which data sets keep what is not text.
messages.MEDIA_KEYS = { "images", "image", "audios", "audio", "videos", "video" }

--- Raises if one of those is not empty.
---@param value any
---@param key string
function messages.refuse_media(value, key)
  if is_media_data(value) then
    errors.raise('"%s" holds media, and Rille trains on text only; drop such rows, or rename it if it is text', key)
  end
end

--- The value of a cell or a field that holds JSON as text.
---@param text string
---@param what string
---@return any
function messages.decode(text, what)
  local is_json, value = pcall(json.decode, text)
  if is_json then
    return value
  elseif text:find("^[%s%[{]*'") or text:find("^%s*array%(") then
    errors.raise("%s is written as Python prints it, not as JSON; save the data with to_json or json.dumps", what)
  end
  return json.decode(text, what)
end

--- Whether this is a role that is known, in any spelling.
---@param role any
---@return boolean
function messages.is_role(role)
  return type(role) == "string" and ROLES[role:lower()] ~= nil
end

--- Whether a cell holds messages as JSON, or as Python prints them. One object in JSON may be an answer to be learned.
---@param text string
---@return boolean
local function are_in_text(text)
  local start = text:match("^%s*array%((.*)") or text
  if not (start:find("^%s*%[%s*{%s*[\"']") or start:find("^%s*{%s*'")) then
    return false
  end
  local has_role = text:find("[\"']role[\"']%s*:") and text:find("[\"']content[\"']%s*:")
  return has_role ~= nil or messages.is_role(text:match("[\"']from[\"']%s*:%s*[\"']([%a_]+)"))
end

--- Whether a value is a message or a list of them, or such a list as text. Other data may have a "role" or a "from".
---@param value any
---@return boolean
function messages.are_in(value)
  if type(value) == "string" then
    return are_in_text(value)
  end
  local first = json.is_array(value) and value[1] or value
  if not is_object(first) or not (first.content or first.value or first.tool_calls or first.function_call) then
    return false
  end
  return messages.is_role(first.role or first.from) or first ~= value and type(first.role) == "string"
end

---@param value any an object, or one as JSON text, perhaps encoded twice
---@param name string
---@return table
local function read_arguments(value, name)
  local what = "the arguments of " .. name
  while type(value) == "string" do
    value = value:find("%S") and messages.decode(value, what) or nil
  end
  if value ~= nil and value ~= json.null and not is_object(value) then
    errors.raise("%s must be an object, got %s", what, check.describe(value))
  end
  return is_object(value) and value or json.object()
end

---@param call any
---@return table
local function read_call(call)
  local inner = is_object(call) and (call["function"] or call)
  if not is_object(inner) or type(inner.name) ~= "string" or inner.name == "" then
    errors.raise('a tool call must be like {"function": {"name": "add", "arguments": {}}}')
  end
  local given = inner.arguments or inner.parameters or inner.args or inner.input
  for key in pairs(inner) do
    if given == nil and key ~= "name" and key ~= "id" and key ~= "type" then
      errors.raise('the call of %s has "%s", but no "arguments"', inner.name, key)
    end
  end
  local arguments = read_arguments(given, inner.name)
  local called = json.object({ name = inner.name, arguments = arguments }, { "name", "arguments" })
  return json.object({ id = call.id, type = "function", ["function"] = called }, { "id", "type", "function" })
end

---@param value any a call or a list of them, perhaps as JSON text
---@return table[]?
local function read_calls(value)
  if type(value) == "string" then
    value = value:find("%S") and messages.decode(value, "the tool call") or nil
  end
  if value == nil or value == json.null or type(value) == "table" and next(value) == nil then
    return nil
  end
  return json.array(tables.map(json.is_array(value) and value or { value }, read_call))
end

--- Joins text parts with nothing between them, as the templates that take parts do.
---@param message table whose reasoning may be among them
---@param parts any[]
---@return string
local function join_parts(message, parts)
  local texts = {}
  for i, part in ipairs(parts) do
    local kind = is_object(part) and (part.type or "text")
    if kind == "thinking" and type(part.thinking) == "string" then
      message.reasoning_content = (message.reasoning_content or "") .. part.thinking
    elseif kind and type(part[TEXT_PARTS[kind]]) == "string" then
      table.insert(texts, part[TEXT_PARTS[kind]])
    else
      errors.raise(
        'part %d of its content is %s; only {"type": "text", "text": ...} can be read',
        i,
        json.encode(kind or part)
      )
    end
  end
  return table.concat(texts)
end

--- Whether a value is a part with an image, a sound or a video, and not a record that only has such a type.
---@param value any
---@return boolean
local function is_media(value)
  if not (is_object(value) and MEDIA_PARTS[value.type]) then
    return false
  end
  return value[value.type] ~= nil or #json.keys(messages.without_nulls(value)) <= 2
end

--- Whether a value is a text part, or a list that starts with one or has media in it.
---@param value any
---@return boolean
function messages.is_parts(value)
  local first = json.is_array(value) and value[1] or value
  local is_text = is_object(first) and type(first[TEXT_PARTS[first.type]]) == "string"
  return is_text or json.is_array(value) and tables.any(value, is_media)
end

--- A tool's result may be any JSON.
---@param message table
---@param key string
---@return string
local function read_content(message, key)
  local content = message[key]
  if type(content) == "number" then
    return assert(number.text(message, key))
  elseif messages.is_parts(content) or is_media(content) or json.is_array(content) and message.role ~= "tool" then
    return join_parts(message, json.is_array(content) and content or { content })
  end
  return type(content) == "string" and content or json.encode(content)
end

---@param message table
---@return 0?
local function read_weight(message)
  for _, key in ipairs(WEIGHT_KEYS) do
    local value = message[key]
    if value == 0 or value == false then
      return 0
    elseif value ~= nil and value ~= 1 and value ~= true and key == "weight" then
      errors.raise('its "weight" must be 0 or 1, got %s', check.describe(value))
    end
  end
end

---@param message table
---@param keys string[]
---@return string?
local function first_key(message, keys)
  for _, key in ipairs(keys) do
    if message[key] ~= nil then
      return key
    end
  end
end

---@param message table a copy without nulls, which is changed
---@return rille.Message
local function normalize(message)
  local written_role = utf8.trimmed(message.role or message.from):lower()
  local key = first_key(message, { "content", "value", "refusal" })
  message.role = ROLES[written_role] or message.role or message.from
  local reasoning = message.reasoning_content or message.thinking or message.reasoning
  message.reasoning_content = type(reasoning) == "string" and reasoning:find("%S") and reasoning or nil
  if written_role:find("_call$") and ROLES[written_role] then
    message.tool_calls = read_calls(key and message[key])
    message.content = ""
  else
    message.tool_calls = read_calls(message.tool_calls) or read_calls(message.function_call)
    message.content = key and read_content(message, key) or ""
  end
  if not key and message.role ~= "assistant" then
    errors.raise("its content is null")
  end
  for _, media_key in ipairs(messages.MEDIA_KEYS) do
    messages.refuse_media(message[media_key], media_key)
  end
  message.weight = message.role == "assistant" and read_weight(message) or nil
  for _, read in ipairs({ "from", "value", "function_call", "thinking", "reasoning" }) do
    message[read] = nil
  end
  return message
end

--- One message, as a table of its own.
---@param given any
---@param what string
---@return rille.Message
function messages.read_one(given, what)
  local message = messages.without_nulls(given)
  local has_role = is_object(message) and type(message.role or message.from) == "string"
  local has_text = has_role and (given.content ~= nil or given.value ~= nil or message.refusal ~= nil)
  if not (has_text or has_role and (message.tool_calls or message.function_call)) then
    errors.raise('%s must be like {"role": "user", "content": "text"}', what)
  end
  message.content = message.content and given.content -- in a tool's result, a null is data
  return errors.at(what, normalize, message)
end

---@param value string|table a message or a list of them, perhaps as JSON text
---@param what string the column
---@return rille.Message[]
function messages.read(value, what)
  local list, decoded = {}, type(value) == "string" and messages.decode(value, what) or value
  for i, given in ipairs(json.is_array(decoded) and decoded or { decoded }) do
    list[i] = messages.read_one(given, "message " .. i)
  end
  return list
end

return messages
