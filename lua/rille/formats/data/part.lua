--- The rows of one of a data set's files, in whichever format it has.
local File = require("rille.formats.data.file")
local Names = require("rille.formats.data.names")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local read_csv = require("rille.formats.data.csv")
local read_json = require("rille.formats.data.json")

---@class rille.data.Part
---@field file rille.data.File
---@field names rille.data.Names
---@field decode fun(i: integer): table
---@field header_line? integer

--- The text decides where it can, since files are often misnamed.
---@param file rille.data.File
---@return boolean
local function is_json(file)
  local head = file:text(0, 4096)
  if head:match('^%s*{%s*"') or head:match("^%s*%[%s*{") then
    return true
  end
  local named_csv = file.extension == "csv" or file.extension == "tsv"
  return file.extension:find("json") ~= nil or not named_csv and head:match("^%s*[{[]") ~= nil
end

---@param path string
---@param options rille.DataOptions
---@param shared table<string, any> values for all rows, in the columns that the file lacks
---@return rille.data.Part? nil if it has no rows
return function(path, options, shared)
  local file = File.read(path, options.encoding)
  if file.size == 0 and not file.is_parquet then
    return nil
  end
  local names = Names.new()
  local decode, header_line
  if not (file.is_parquet or is_json(file)) then
    decode, header_line = read_csv(file, names, options.columns)
  elseif options.columns then
    local text = "%s is %s, whose rows name their own columns; --columns is for CSV or TSV with no header"
    errors.raise(text, path, file.is_parquet and "Parquet" or "JSON")
  else
    decode = (file.is_parquet and require("rille.formats.data.parquet") or read_json)(file, names)
  end
  if file:count() == 0 then
    return nil
  end
  for _, key in ipairs(json.keys(shared)) do
    names:add(key)
  end
  local function loose_value(row, key)
    local near = type(key) == "string" and names:matching(key)
    if near and #near == 1 then
      return rawget(row, near[1])
    end
  end
  return {
    file = file,
    names = names,
    header_line = header_line,
    decode = function(i)
      local row = decode(i)
      for key, value in pairs(shared) do
        if rawget(row, key) == nil then
          row[key] = value
        end
      end
      getmetatable(row).__index = loose_value
      return row
    end,
  }
end
