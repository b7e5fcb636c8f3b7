--- Reading a data set's columns by name, with messages that name the row and the way out.
local errors = require("rille.errors")
local json = require("rille.json")
local number = require("rille.json.number")

local columns = {}

--- Raises that a column is missing, and lists those that exist.
---@param rows rille.Rows
---@param wanted string as the message shows it
---@param flag string the option that names the column
function columns.missing(rows, wanted, flag)
  local names = {}
  for i, name in ipairs(rows:columns()) do
    names[i] = json.encode(name)
  end
  errors.raise("%s: no column %s; columns are %s (use %s)", rows:place(1), wanted, table.concat(names, ", "), flag)
end

--- The actual name of a column.
---@param rows rille.Rows
---@param name string
---@param flag string
---@return string
function columns.find(rows, name, flag)
  return rows:column(name) or columns.missing(rows, json.encode(name), flag) or name
end

--- A row's value as text; numbers stay as the file wrote them, and lists and objects become JSON.
---@param row table
---@param column string
---@return string
function columns.text(row, column)
  local value = row[column]
  if value == nil or value == json.null then
    errors.raise("this row has no value for %s", json.encode(column))
  end
  return type(value) == "string" and value or type(value) == "number" and number.text(row, column) or json.encode(value)
end

--- Whether a row meets every condition of the form "column=value,value".
---@param rows rille.Rows
---@param conditions string[]
---@return fun(row: table): boolean
function columns.filter(rows, conditions)
  local tests = {}
  for i, condition in ipairs(conditions) do
    local name, values = condition:match("^([^=]+)=(.+)$")
    if not name then
      errors.usage('--where must be like column=value,value; got "%s"', condition)
    end
    tests[i] = { column = columns.find(rows, name, "--where"), values = {} }
    for value in values:gmatch("[^,]+") do
      tests[i].values[value] = true
    end
  end
  return function(row)
    for _, test in ipairs(tests) do
      if not test.values[columns.text(row, test.column)] then
        return false
      end
    end
    return true
  end
end

return columns
