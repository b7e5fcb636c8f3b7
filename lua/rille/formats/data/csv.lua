--- Rows from CSV or TSV. Cells stay text.
local csv_columns = require("rille.formats.data.csv_columns")
local errors = require("rille.base.errors")
local ffi = require("ffi")
local json = require("rille.base.json")
local layout = require("rille.formats.data.layout")
local native = require("rille.base.native")
local refuse_totals = require("rille.formats.data.totals")

local C = native.declare("data")

--- Whether the first row has a space after each separator, as a file that was typed has. The others then have too.
---@param names string[]
---@return boolean
local function is_padded(names)
  for j = 2, #names do
    if names[j]:match("^[^ ]") then
      return false
    end
  end
  return #names > 1 and names[2] ~= ""
end

---@class rille.data.Table
---@field start integer the offset of its first line
---@field has_header boolean whether that line is one
---@field given? string[] the columns' names

--- Finds and checks the rows. Returns the columns' names, and which of them hold anything; nil after a failure in C.
---@param file rille.data.File
---@param dialect any
---@param sheet rille.data.Table
---@return string[]?
---@return any
local function index(file, dialect, sheet)
  local names = sheet.given or layout.read_row(file, dialect, sheet.start) or {}
  local needed = 0
  for j, name in ipairs(names) do
    needed = name:find("%S") and j or needed
  end
  local used = ffi.new("bool[?]", #names)
  local status =
    C.rille_data_index_csv(native.host, used, file.handle, dialect, sheet.start, sheet.has_header, needed, #names)
  return status == 0 and names or nil, used
end

--- Spreadsheets quote the cells of TSV, but most programs do not, and then a cell may start with a quote of its own.
--- So quotes are plain text if they cannot be read as quoting, or if quoting would merge lines that are whole rows.
---@param file rille.data.File
---@param dialect any
---@param sheet rille.data.Table
---@return boolean
local function has_plain_quotes(file, dialect, sheet)
  local has_quoted_header = sheet.has_header and file:text(sheet.start, 1) == '"'
  if has_quoted_header or not index(file, layout.dialect("\t", { quotes = false }), sheet) then
    return false
  end
  local lines = file:count()
  return not index(file, dialect, sheet) or file:count() < lines
end

---@param file rille.data.File
---@param columns rille.data.Names to add to
---@param given? string[] the columns' names, for a file with no header
---@return fun(i: integer): table decode
---@return integer? header_line
return function(file, columns, given)
  local found = layout.find(file, given and #given)
  if not found then
    errors.raise("%s has no rows", file.path)
  end
  ---@cast found rille.data.Layout
  local unquoted = assert(layout.read_row(file, layout.dialect(found.separator, { quotes = false }), found.start))
  local dialect = layout.dialect(found.separator, { padded = is_padded(unquoted) })
  local sheet = { start = found.start, has_header = true, given = given }
  if given then
    sheet.has_header = csv_columns.is_repeated(file, found, layout.read_row(file, dialect, found.start) or {}, given)
  end
  if found.separator == "\t" and found.width > 1 and has_plain_quotes(file, dialect, sheet) then
    dialect.quotes = false
    table.insert(file.notes, file.path .. ": its quotes do not enclose cells, and were kept as text")
  end
  local names, used = index(file, dialect, sheet)
  file.check(names and 0 or -1)
  ---@cast names string[]
  if file:count() == 0 then
    errors.raise("%s has no rows, only a header%s", file.path, given and "" or "; " .. csv_columns.advice(found))
  end

  local position, header_line = {}, nil
  if given then
    for j, name in ipairs(given) do
      columns:add(name)
      position[name] = j
    end
  else
    position = csv_columns.from_header(file, found, names, used, columns)
    header_line = file:line_at(found.start)
  end
  local shape = getmetatable(json.object({}, columns.list))
  local function decode(i)
    local cells, row = assert(layout.read_row(file, dialect, file:row(i).start, #names)), {}
    for _, name in ipairs(columns.list) do
      row[name] = cells[position[name]] or ""
    end
    return setmetatable(row, shape)
  end
  refuse_totals(file, columns.list, decode)
  return decode, header_line
end
