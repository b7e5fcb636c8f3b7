--- Data sets: rows from JSON Lines, JSON, CSV or TSV, or from a Lua list.
local File = require("rille.formats.data.file")
local Names = require("rille.formats.data.names")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local read_csv = require("rille.formats.data.csv")
local read_json = require("rille.formats.data.json")

local data = {}

--- The rows of a data set.
---@class rille.Rows
---@field notes string[] what was assumed in reading the file (a title, an unnamed column), for a recipe to show
---@field header_line? integer where the columns' names were read; nil for JSON, for a list and with `columns`
---@field package name string
---@field package size integer
---@field package names rille.data.Names
---@field package decode fun(i: integer): table
---@field package locate fun(i: integer): string
local Rows = { __name = "data set" }
Rows.__index = Rows

--- The number of rows.
---@return integer
function Rows:count()
  return self.size
end

--- Row `i`, from column to value. A negative `i` counts from the end. In a file's row, `row.city` also finds "City".
---@param i integer
---@return table<string, any>
function Rows:get(i)
  return self.decode(self:position(i, "get"))
end

--- Where row `i` starts, for messages: "train.csv:14".
---@param i integer
---@return string
function Rows:place(i)
  return self.locate(self:position(i, "place"))
end

--- The columns in the order of their first appearance. A row of JSON need not have them all.
---@return string[]
function Rows:columns()
  return table.move(self.names.list, 1, #self.names.list, 1, {})
end

--- The column that `name` means: the one spelled so, or else the one that differs only in case and outer spaces.
---@param name string
---@return string?
function Rows:column(name)
  local near = self.names:matching(check.type(name, "string", "column: the name"))
  if near[2] then
    errors.raise('%s: "%s" could mean the column "%s" or "%s"; spell it exactly', self.name, name, near[1], near[2])
  elseif self.names.refusals[near[1]] then
    errors.raise("%s", self.names.refusals[near[1]])
  end
  return near[1]
end

---@package
---@param i any
---@param what string
---@return integer
function Rows:position(i, what)
  if check.integer(i, what .. ": the row") == 0 or math.abs(i) > self.size then
    errors.raise("%s: %s has rows 1 to %d, and no row %.0f", what, self.name, self.size, i)
  end
  return i < 0 and self.size + 1 + i or i
end

function Rows:__tostring()
  return ("%s: %d rows of %s"):format(self.name, self.size, table.concat(self.names.list, ", "))
end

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

--- iconv takes an empty name for the locale's encoding, and a suffix such as //IGNORE for leave to change the text.
---@param encoding any
local function check_encoding(encoding)
  if not check.type(encoding, "string", "data.load: encoding"):match("^%w[^/%z]*$") then
    errors.raise("--encoding must be a name such as windows-1250, with no //suffix; got %s", check.describe(encoding))
  end
end

---@param columns any
local function check_columns(columns)
  if #check.list(columns, "data.load: columns") == 0 then
    errors.raise("--columns must name at least one column")
  end
  local seen = {}
  for j, name in ipairs(columns) do
    if not check.type(name, "string", "data.load: a column's name"):find("%S") then
      errors.raise("--columns gives column %d no name", j)
    elseif seen[name] then
      errors.raise("--columns has %s twice", check.describe(name))
    end
    seen[name] = true
  end
end

---@class rille.DataOptions
---@field encoding? string the file's encoding, as iconv names it; UTF-8 by default
---@field columns? string[] names for the columns of a CSV or TSV file that has no header

--- Reads a file and checks every row. The text stays outside Lua's heap, and `get` decodes a row each time.
---@param path string
---@param options? rille.DataOptions
---@return rille.Rows
function data.load(path, options)
  check.type(path, "string", "data.load: the path")
  options = check.options(options, { "encoding", "columns" }, "data.load")
  if options.encoding ~= nil then
    check_encoding(options.encoding)
  end
  if options.columns ~= nil then
    check_columns(options.columns)
  end
  local file = File.read(path, options.encoding)
  local names = Names.new()
  local decode, header_line
  if not is_json(file) then
    decode, header_line = read_csv(file, names, options.columns)
  elseif options.columns then
    errors.raise("%s is JSON, whose rows name their own columns; --columns is for CSV or TSV with no header", path)
  else
    decode = read_json(file, names)
  end
  local function loose_value(row, key)
    local near = type(key) == "string" and names:matching(key)
    if near and #near == 1 then
      return rawget(row, near[1])
    end
  end
  return setmetatable({
    name = path,
    notes = file.notes,
    header_line = header_line,
    size = file:count(),
    names = names,
    decode = function(i)
      local row = decode(i)
      getmetatable(row).__index = loose_value
      return row
    end,
    locate = function(i)
      return ("%s:%d"):format(path, tonumber(file:row(i).line))
    end,
  }, Rows)
end

--- Rows that are already in Lua. `get` returns the list's own tables.
---@param list table<string, any>[]
---@param name? string what messages call it
---@return rille.Rows
function data.from_list(list, name)
  name = check.type(name or "list", "string", "data.from_list: the name")
  if not json.is_array(check.type(list, "table", "data.from_list: the list")) or #list == 0 then
    errors.raise("%s must be a list of one or more rows", name)
  end
  local function locate(i)
    return ("%s:%d"):format(name, i)
  end
  local rows, names = {}, Names.new()
  for i, row in ipairs(list) do
    rows[i] = check.type(row, "table", locate(i) .. ": a row")
    for _, key in ipairs(json.keys(row)) do
      names:add(check.type(key, "string", locate(i) .. ": a column's name"))
    end
  end
  return setmetatable({
    name = name,
    notes = {},
    size = #rows,
    names = names,
    decode = function(i)
      return rows[i]
    end,
    locate = locate,
  }, Rows)
end

return data
