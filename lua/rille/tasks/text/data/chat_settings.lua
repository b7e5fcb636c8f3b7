--- What goes with a row's messages: the system message, tool schemas, and other variables of the chat template.
local check = require("rille.base.check")
local columns = require("rille.train.columns")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local messages = require("rille.formats.chat.messages")
local tables = require("rille.base.tables")

---@class rille.ChatSettings
---@field package fields table<string, rille.Field?> those of the columns that the data has
---@field package system? string of --system
---@field package kwargs table<string, any> of --chat-kwargs
---@field package tools? table[] of the episode
local ChatSettings = {}
ChatSettings.__index = ChatSettings

---@param value any an object, or one as JSON text
---@param what string
---@return table<string, any>
local function read_kwargs(value, what)
  local kwargs = type(value) == "string" and messages.decode(value, what) or value
  if type(kwargs) ~= "table" or json.is_array(kwargs) then
    errors.raise('%s must be an object such as {"enable_thinking": false}, got %s', what, check.describe(kwargs))
  end
  for _, key in ipairs({ "messages", "add_generation_prompt" }) do
    if kwargs[key] ~= nil then
      errors.raise('%s cannot set "%s"', what, key)
    end
  end
  for key, item in pairs(kwargs) do
    if type(item) == "string" and item:lower() == "false" then
      errors.raise('%s has the text "%s" for "%s", which counts as true; write false without quotes', what, item, key)
    end
  end
  return messages.without_nulls(kwargs)
end

---@param rows rille.Rows
---@param options table<string, any>
---@param used rille.Field[] those that the prompt or the answer is made of, which have no second meaning
---@param tools? table[] for rows that have none of their own
---@return rille.ChatSettings
function ChatSettings.new(rows, options, used, tools)
  local fields = { system = columns.get(rows, "system") or columns.get(rows, "system_prompt") }
  for _, name in ipairs({ "tools", "functions", "chat_template_kwargs", "enable_thinking" }) do
    fields[name] = columns.get(rows, name)
  end
  for _, field in ipairs(used) do
    if fields.system and field.column == fields.system.column then
      fields.system = nil
    end
  end
  local kwargs = errors.as_usage(read_kwargs, options.chat_kwargs or {}, "--chat-kwargs")
  return setmetatable({ fields = fields, system = options.system, kwargs = kwargs, tools = tools }, ChatSettings)
end

--- The system message for a row whose messages have none.
---@param row table
---@return string?
function ChatSettings:system_of(row)
  local field = self.fields.system
  if not field or columns.filled(row, field) == nil then
    return self.system
  end
  return columns.words(row, field)
end

--- Puts the system message first, unless there is one.
---@param row table
---@param list rille.Message[]
function ChatSettings:add_system(row, list)
  local system = self:system_of(row)
  if system and list[1].role ~= "system" then
    table.insert(list, 1, { role = "system", content = system })
  elseif system and not list[1].content:find("%S") then
    list[1].content = system
  elseif system and system ~= self.system and not list[1].content:find(system, 1, true) then
    errors.raise('the row has one system message in "%s" and another among its messages', self.fields.system.name)
  end
end

--- Anything but schemas in a column of that name is the data set's own business.
---@param value any
---@param what string
---@return table[]?
local function schemas_in(value, what)
  if type(value) == "string" then
    return value:find("^%s*%[%s*{") and messages.decode(value, what) or nil
  elseif json.is_array(value) and type(value[1]) == "string" and value[1]:find("^%s*{") then
    local schemas = {}
    for i, text in ipairs(value) do
      schemas[i] = messages.decode(check.type(text, "string", what .. ": item " .. i), what)
    end
    return schemas
  end
  if type(value) == "table" and (value["function"] or value.name and value.parameters) then
    value = { value }
  end
  return json.is_array(value) and type(value[1]) == "table" and messages.without_nulls(value) or nil
end

--- OpenAI's older files and ShareGPT's list bare functions.
---@param schemas? table[]
---@return table[]?
local function as_tools(schemas)
  for i, schema in ipairs(schemas or {}) do
    if type(schema) == "table" and not schema["function"] then
      schemas[i] = json.object({ type = "function", ["function"] = schema }, { "type", "function" })
    end
  end
  return schemas
end

--- The variables that the chat template gets for a row.
---@param row table
---@param is_sharegpt? boolean
---@return table<string, any>
function ChatSettings:variables(row, is_sharegpt)
  local fields, variables = self.fields, tables.overlay({ tools = self.tools }, self.kwargs)
  local tools = schemas_in(columns.value(row, fields.tools), '"tools"')
  local functions = schemas_in(columns.value(row, fields.functions), '"functions"')
  if is_sharegpt or functions and not tools and type(functions[1].name) == "string" then
    tools = as_tools(tools or functions)
  end
  variables.tools = tools or variables.tools
  local thinks = columns.filled(row, fields.enable_thinking) -- as verl has it
  if thinks ~= nil then
    variables.enable_thinking = check.one_of(tostring(thinks):lower(), { "true", "false" }, '"enable_thinking"')
      == "true"
  end
  local kwargs = columns.filled(row, fields.chat_template_kwargs)
  return tables.overlay(variables, kwargs and read_kwargs(kwargs, '"chat_template_kwargs"'))
end

return ChatSettings
