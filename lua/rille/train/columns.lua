--- Reading a data set's columns by name, with messages that name the row and the way out.
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local messages = require("rille.formats.chat.messages")
local number = require("rille.base.json.number")
local tables = require("rille.base.tables")

local columns = {}

--- A column, or a field inside one.
---@class rille.Field
---@field name string such as "reward_model.ground_truth"
---@field column string
---@field locate fun(row: table): table, any the table that holds its value, and the key there

--- Raises that a column is missing, and lists those that exist.
---@param rows rille.Rows
---@param wanted string as the message shows it
---@param flag string the option that names the column
function columns.missing(rows, wanted, flag)
  local names = tables.map(rows:columns(), json.encode)
  local advice = ""
  if rows.header_line then
    advice = ("; line %d was taken for the header, so if the file has none, name the columns with --columns"):format(
      rows.header_line
    )
  end
  local listed = table.concat(names, ", ")
  errors.raise("%s: no column %s; columns are %s (use %s)%s", rows:place(1), wanted, listed, flag, advice)
end

--- Goes down from a column by keys, and by positions in lists, which count from 0 or back from -1. A cell may hold
--- JSON as text.
---@param column string
---@param path string[]
---@return fun(row: table): table, any
local function locator(column, path)
  return function(row)
    local holder, key = row, column ---@type any, any
    for _, step in ipairs(path) do
      local value = holder[key]
      if type(value) == "string" and value:find("^%s*[{%[]") then
        value = messages.decode(value, json.encode(key))
      end
      local position = json.is_array(value) and tonumber(step:match("^%-?%d+$"))
      holder = type(value) == "table" and value or {}
      key = position and position + 1 + (position < 0 and #value or 0) or step
    end
    return holder, key
  end
end

--- The field of that name, if its column exists. A column may have dots in its own name.
---@param rows rille.Rows
---@param name string
---@return rille.Field?
function columns.get(rows, name)
  local start, path = name, {}
  local column = rows:column(name)
  while not column and start:find(".", 1, true) do
    local step
    start, step = start:match("^(.*)%.(.*)$")
    table.insert(path, 1, step)
    column = rows:column(start)
  end
  return column and { name = path[1] and name or column, column = column, locate = locator(column, path) }
end

--- The fields of those names that the data has.
---@param rows rille.Rows
---@param names string[]
---@return rille.Field[]
function columns.present(rows, names)
  local fields = {}
  for _, name in ipairs(names) do
    fields[#fields + 1] = columns.get(rows, name)
  end
  return fields
end

--- As `get`, for a field that must be there.
---@param rows rille.Rows
---@param name string
---@param flag string
---@return rille.Field
function columns.find(rows, name, flag)
  return columns.get(rows, name) or assert(columns.missing(rows, json.encode(name), flag))
end

--- A field's value; nil for null.
---@param row table
---@param field? rille.Field
---@return any
function columns.value(row, field)
  if field then
    local holder, key = field.locate(row)
    if holder[key] ~= json.null then
      return holder[key]
    end
  end
  return nil
end

--- As `value`, and nil for an empty cell too.
---@param row table
---@param field? rille.Field
---@return any
function columns.filled(row, field)
  local value = columns.value(row, field)
  if type(value) ~= "string" or value:find("%S") then
    return value
  end
  return nil
end

--- A field's value as text; numbers stay as the file wrote them, and lists and objects become JSON.
---@param row table
---@param field rille.Field
---@return string
function columns.text(row, field)
  local holder, key = field.locate(row)
  local value = holder[key]
  if value == nil or value == json.null then
    errors.raise("this row has no value for %s", json.encode(field.name))
  end
  return type(value) == "string" and value or type(value) == "number" and number.text(holder, key) or json.encode(value)
end

--- As `text`, for a message's content, which may be a list of text parts.
---@param row table
---@param field rille.Field
---@return string
function columns.words(row, field)
  local value = columns.value(row, field)
  if messages.is_parts(value) then
    return messages.read_one({ role = "user", content = value }, json.encode(field.name)).content
  end
  return columns.text(row, field)
end

return columns
