--- Rows from JSON Lines or a JSON array.
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local native = require("rille.base.native")

local C = native.declare("data")

--- A .json file that is a single object may be one row, but is more often a table in a layout that we do not read.
---@param path string
---@param object table
local function refuse_wrapper(path, object)
  local keys, tables = json.keys(object), 0
  for _, key in ipairs(keys) do
    local value = object[key]
    if json.is_array(value) and type(value[1]) == "table" and value[1].role == nil then
      errors.raise(
        [[%s holds one object, and the rows seem to be its "%s"; save that list by itself: jq -c '.["%s"][]' FILE]],
        path,
        key,
        key
      )
    end
    local is_chat = type(value) == "table" and type(value[1]) == "table"
    tables = tables + (type(value) == "table" and not is_chat and 1 or 0)
  end
  if tables > 0 and tables == #keys then
    errors.raise('%s holds one object, not a list of rows; from pandas, save it with orient="records"', path)
  end
end

---@param file rille.data.File
---@param columns rille.data.Names to add to
---@return fun(i: integer): table decode
return function(file, columns)
  file.check(C.rille_data_index_json(native.host, file.handle))
  local function decode(i)
    return file:json_row(i)
  end
  if file:count() == 1 and file.extension ~= "jsonl" and not file:text(0, file:row(1).start):find("[", 1, true) then
    refuse_wrapper(file.path, decode(1))
  end
  for i = 1, file:count() do
    if file:row(i).has_new_column then
      for _, key in ipairs(json.keys(decode(i))) do
        columns:add(key)
      end
    end
  end
  return decode
end
