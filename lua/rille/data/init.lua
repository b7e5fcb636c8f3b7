--- Data sets: rows from JSON Lines, JSON, CSV or TSV, or from a Lua list.
local File = require("rille.data.file")
local check = require("rille.check")
local errors = require("rille.errors")
local json = require("rille.json")
local read_csv = require("rille.data.csv")
local read_json = require("rille.data.json")

local data = {}

---@class rille.Rows
---@field notes string[] what was assumed in reading the file (its encoding, a title), for a recipe to show
---@field package name string
---@field package size integer
---@field package names string[]
---@field package decode fun(i: integer): table
---@field package locate fun(i: integer): string
local Rows = { __name = "data set" }
Rows.__index = Rows

---@return integer
function Rows:count()
  return self.size
end

--- Row `i`, from column to value. A negative `i` counts from the end.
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
  local copy = {}
  for j, name in ipairs(self.names) do
    copy[j] = name
  end
  return copy
end

---@param name string
---@return string
local function loosely(name)
  local first = name:find("%S")
  return first and name:match(".*%S", first):lower() or ""
end

--- The column that `name` means: the one spelled so, or else the one that differs only in case and outer spaces.
---@param name string
---@return string?
function Rows:column(name)
  local wanted, near = loosely(check.type(name, "string", "column: the name")), {}
  for _, column in ipairs(self.names) do
    if column == name then
      return column
    end
    near[#near + 1] = loosely(column) == wanted and column or nil
  end
  if near[2] then
    errors.raise('%s: "%s" could mean the column "%s" or "%s"; spell it exactly', self.name, name, near[1], near[2])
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
  return ("%s: %d rows of %s"):format(self.name, self.size, table.concat(self.names, ", "))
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

--- Reads a file and checks every row. The text stays outside Lua's heap, and `get` decodes a row each time.
---@param path string
---@return rille.Rows
function data.load(path)
  local file = File.read(check.type(path, "string", "data.load: the path"))
  local names, decode = (is_json(file) and read_json or read_csv)(file)
  if file:count() == 0 then
    errors.raise("%s has no rows%s", path, names[1] and ", only a header" or "")
  end
  return setmetatable({
    name = path,
    notes = file.notes,
    size = file:count(),
    names = names,
    decode = decode,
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
  local rows, names, seen = {}, {}, {}
  for i, row in ipairs(list) do
    rows[i] = check.type(row, "table", locate(i) .. ": a row")
    for _, key in ipairs(json.keys(row)) do
      if not seen[key] then
        names[#names + 1], seen[key] = check.type(key, "string", locate(i) .. ": a column's name"), true
      end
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
