--- Data sets: rows from Parquet, JSON Lines, JSON, CSV or TSV, or from a Lua list.
local Names = require("rille.formats.data.names")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local partitions = require("rille.formats.data.partitions")
local read_part = require("rille.formats.data.part")
local shuffle = require("rille.tensor.shuffle")
local source = require("rille.formats.data.source")
local tables = require("rille.base.tables")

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

--- Where row `i` starts, for messages: "train.csv:14". In Parquet, that is its number in its file.
---@param i integer
---@return string
function Rows:place(i)
  return self.locate(self:position(i, "place"))
end

--- The columns in the order of their first appearance. A row need not have them all.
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
---@field held_out? boolean where there are splits and none is named, take validation or test, and not train

--- The part that has row `i` of the whole, and the row's number in it.
---@param parts rille.data.Part[]
---@param starts integer[] how many rows come before each
---@param i integer
---@return rille.data.Part
---@return integer
local function find_part(parts, starts, i)
  local low, high = 1, #parts
  while low < high do
    local middle = math.ceil((low + high) / 2)
    if starts[middle] < i then
      low = middle
    else
      high = middle - 1
    end
  end
  return parts[low], i - starts[low]
end

--- Reads a data set and checks every row. The text stays outside Lua's heap, and `get` decodes a row each time.
---@param path string a file, a folder, a pattern of files, or hf:OWNER/NAME[/CONFIG][:SPLIT][@REVISION]
---@param options? rille.DataOptions
---@return rille.Rows
function data.load(path, options)
  check.type(path, "string", "data.load: the path")
  options = check.options(options, { "encoding", "columns", "held_out" }, "data.load")
  if options.encoding ~= nil then
    check_encoding(options.encoding)
  end
  if options.columns ~= nil then
    check_columns(options.columns)
  end
  local found = source.find(path, options.held_out)
  local self = setmetatable({ name = path, notes = found.notes, size = 0, names = Names.new() }, Rows)
  local parts, starts = {}, {}
  for i, shared in ipairs(partitions(found)) do
    local part = read_part(found.paths[i], options, shared)
    if part then
      table.insert(parts, part)
      table.insert(starts, self.size)
      self.size = self.size + part.file:count()
      self.header_line = self.header_line or part.header_line
      self.names:merge(part.names)
      tables.extend(self.notes, part.file.notes)
    else
      table.insert(self.notes, found.paths[i] .. " has no rows")
    end
  end
  if self.size == 0 then
    errors.raise("%s has no rows", path)
  end
  function self.decode(i)
    local part, number = find_part(parts, starts, i)
    return part.decode(number)
  end
  function self.locate(i)
    local part, number = find_part(parts, starts, i)
    return ("%s:%d"):format(part.file.path, tonumber(part.file:row(number).line))
  end
  return self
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

--- The number of rows, and what gives one of them.
---@param rows any
---@return integer
---@return fun(i: integer): any
local function indexed(rows)
  if getmetatable(rows) == Rows then
    return rows.size, rows.decode
  elseif #check.list(rows, "data.batches: the rows, unless they are from data.load,") == 0 then
    errors.raise("data.batches: the list has no rows")
  end
  local copy = table.move(rows, 1, #rows, 1, {}) -- so that a later change to the list changes no batch
  return #copy, function(i)
    return copy[i]
  end
end

--- Shuffled batches, as from a PyTorch `DataLoader`, in the order of the built-in recipes. Each pass over the rows has
--- its own order, and a batch may span two. A batch depends only on the arguments and its step, so resuming needs no
--- saved position.
---@param rows rille.Rows|any[] a list may hold any values
---@param options { batch_size: integer, seed: integer? } the seed is 0 by default
---@return fun(step: integer): any[], integer[] batch_of gives the rows of a step, from 1, and their numbers
function data.batches(rows, options)
  local count, get = indexed(rows)
  options = check.options(options, { "batch_size", "seed" }, "data.batches")
  local size = check.integer(options.batch_size, "data.batches: batch_size", 1, 2 ^ 24)
  local number_at = shuffle.passes(count, check.integer(options.seed or 0, "data.batches: seed"), 0)
  return function(step)
    check.integer(step, "data.batches: the step", 1, math.floor(2 ^ 53 / size))
    local batch, numbers = {}, {}
    for i = 1, size do
      numbers[i] = number_at((step - 1) * size + i)
      batch[i] = get(numbers[i])
    end
    return batch, numbers
  end
end

return data
