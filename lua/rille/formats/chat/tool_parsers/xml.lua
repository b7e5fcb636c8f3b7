--- A call as Qwen3.5 writes it: `<function=add><parameter=x>1</parameter></function></tool_call>`. A string has no
--- quotes there, so only the tool's schema tells 1 from "1".
local check = require("rille.base.check")
local json = require("rille.base.json")
local literals = require("rille.formats.chat.tool_parsers.literals")
local lpeg = require("lpeg")
local utf8 = require("rille.base.utf8")

local P, C, SPACE = lpeg.P, lpeg.C, literals.SPACE

local NAME = C((1 - lpeg.S("<>\n")) ^ 1) * ">"
-- Templates put a value on lines of its own. Any other white space belongs to it, as the indentation of code does.
local VALUE_END = P("\n") ^ -1 * "</parameter>"
-- Giving up at the next parameter keeps the time linear when none is ever closed.
local VALUE = P("\n") ^ -1 * C((1 - (VALUE_END + "<parameter=")) ^ 0) * VALUE_END
local PARAMETERS = lpeg.Ct((SPACE * "<parameter=" * NAME * VALUE) ^ 0)
local CALL_END = SPACE * "</function>" * SPACE * (P("</tool_call>") + #P("<tool_call>") + -1)
local CALL = SPACE * "<function=" * NAME * PARAMETERS * CALL_END * lpeg.Cp()

local BOOLEANS = { ["true"] = true, ["1"] = true, ["false"] = false, ["0"] = false }

---@param text string
---@return number?
local function to_number(text)
  local number = not text:find("[^%d.eE+-]") and tonumber(text)
  return number and check.is_finite(number) and number or nil
end

--- For each type of JSON Schema but "string", the value that a text without white space at its ends has, or nil.
--- Qwen3-Coder writes arrays and objects as Python prints them.
---@type table<string, fun(text: string): any>
local CASTS = {
  number = to_number,
  integer = function(text)
    local number = to_number(text)
    return number and number % 1 == 0 and number or nil
  end,
  boolean = function(text)
    return BOOLEANS[text:lower()]
  end,
  null = function(text)
    return (text == "null" or text == "None") and json.null or nil
  end,
  array = function(text)
    return text:find("^%[") and literals.decode_python(text)
  end,
  object = function(text)
    return text:find("^{") and literals.decode_python(text)
  end,
}

--- `value[key]` if that is a table, and else an empty one: schemas come from data.
---@param value any
---@param key any
---@return table
local function table_in(value, key)
  return type(value) == "table" and type(value[key]) == "table" and value[key] or {}
end

--- Appends the types that a schema allows.
---@param types any[]
---@param schema table
---@return any[] types
local function add_types(types, schema)
  for _, name in ipairs(type(schema.type) == "table" and schema.type or { schema.type }) do
    table.insert(types, name)
  end
  for _, union in ipairs({ table_in(schema, "anyOf"), table_in(schema, "oneOf") }) do
    for i = 1, #union do
      add_types(types, table_in(union, i))
    end
  end
  if schema.nullable == true then
    table.insert(types, "null")
  end
  return types
end

--- The text as the first of the schema's types that it fits, or else as it is.
---@param text string
---@param schema table
---@return any
local function cast(text, schema)
  local trimmed = utf8.trimmed(text)
  for _, name in ipairs(add_types({}, schema)) do
    local value = CASTS[name] and CASTS[name](trimmed)
    if value ~= nil then
      return value
    end
  end
  return text
end

--- The schemas of a tool's parameters, by their names.
---@param tools table[]
---@param name string
---@return table
local function properties_of(tools, name)
  for i = 1, #tools do
    local tool = table_in(tools, i)
    local declared = tool["function"] and table_in(tool, "function") or tool
    if declared.name == name then
      return table_in(declared.parameters, "properties")
    end
  end
  return {}
end

---@type rille.ToolParser
return function(text, at, tools)
  local name, parameters, after = CALL:match(text, at)
  if not name then
    return nil
  end
  local properties, arguments, keys = properties_of(tools, name), {}, {}
  for i = 1, #parameters, 2 do
    local key = parameters[i]
    arguments[key] = cast(parameters[i + 1], table_in(properties, key))
    table.insert(keys, key)
  end
  return { { name = name, arguments = json.object(arguments, keys) } }, after
end
