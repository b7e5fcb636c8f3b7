--- Conversations as text: what transformers does around a chat template.
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local tables = require("rille.base.tables")
local utf8 = require("rille.base.utf8")

local chat = {}

-- Arguments of apply_chat_template that are no template variables, and would otherwise be dropped in silence.
local UNSUPPORTED = { "chat_template", "continue_final_message", "max_length", "padding", "tokenize", "truncation" }

--- A copy without null fields, in which reasoning stands under each name that templates look for.
---@param message table
---@return table
local function normalize(message)
  local copy, keys = {}, json.keys(message)
  for _, key in ipairs(keys) do
    if message[key] ~= json.null then
      copy[key] = message[key]
    end
  end
  local reasoning = copy.reasoning_content or copy.thinking or copy.reasoning
  if reasoning then
    copy.reasoning_content, copy.thinking = reasoning, copy.thinking or reasoning
    table.insert(keys, 1, "thinking")
  end
  return json.object(copy, keys)
end

---@param names table<string, string>
---@param messages any
---@param options table
---@return table
local function variables_of(names, messages, options)
  for _, key in ipairs(UNSUPPORTED) do
    if options[key] then
      errors.raise('chat: unsupported option "%s"', key)
    end
  end
  local variables = { add_generation_prompt = false, tools = json.null, documents = json.null }
  tables.overlay(variables, names)
  tables.overlay(variables, options)
  check.type(variables.add_generation_prompt, "boolean", "chat: add_generation_prompt")
  for _, key in ipairs({ "tools", "documents" }) do
    local list = variables[key]
    if type(list) == "table" and next(list) == nil then
      variables[key] = json.array()
    elseif list ~= json.null and not json.is_array(list) then
      errors.raise("chat: %s must be a list, got %s", key, check.describe(list))
    end
  end
  variables.messages = json.array(tables.map(messages, normalize))
  return variables
end

---@param messages any
---@param options any
---@return table options
function chat.check_arguments(messages, options)
  if not json.is_array(messages) or #messages == 0 then
    errors.raise('chat: messages must be a list of one or more, such as { { role = "user", content = "Hello" } }')
  end
  for i, message in ipairs(messages) do
    check.type(message, "table", "chat: message " .. i)
  end
  return options == nil and {} or check.type(options, "table", "chat: options")
end

---@param config rille.tokenizer.Config
---@param name string what messages call the tokenizer
---@param messages any
---@param options any
---@return string
function chat.render(config, name, messages, options)
  local templates = config.templates
  if next(templates) == nil then
    errors.raise("chat: %s has no chat template; use plain text, or an instruction-tuned model", name)
  end
  local variables = variables_of(config.names, messages, chat.check_arguments(messages, options))
  local chosen = variables.tools ~= json.null and templates.tool_use or templates.default
  if not chosen then
    errors.raise(
      'chat: %s has no chat template named "default", only %s',
      name,
      table.concat(json.keys(templates), ", ")
    )
  end
  -- Compiled on first use, so that a template that Rille cannot read does not stand in the way of plain text.
  chosen.compiled = chosen.compiled or require("rille.formats.jinja").compile(chosen.source, chosen.origin)
  return chosen.compiled:render(variables)
end

--- A template that a user gives. One that does not compile is refused now.
---@param path string
---@return { source: string, origin: string, compiled: any }
function chat.read_template(path)
  local source = fs.read(path):gsub("^\u{FEFF}", "")
  if path:match("%.json$") then
    local settings = check.type(json.decode(source, path), "table", path)
    source = check.type(settings.chat_template, "string", path .. ": chat_template")
  end
  if utf8.valid_length(source) < #source then
    errors.raise("%s is not UTF-8 text; save it as UTF-8", path)
  end
  return { source = source, origin = path, compiled = require("rille.formats.jinja").compile(source, path) }
end

return chat
