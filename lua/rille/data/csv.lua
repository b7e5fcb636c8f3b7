--- Rows from CSV or TSV. Cells stay text.
local check = require("rille.check")
local errors = require("rille.errors")
local ffi = require("ffi")
local json = require("rille.json")
local layout = require("rille.data.layout")
local native = require("rille.native")

local C = native.declare("data")

--- Whether the header has a space after each separator, as a file that was typed has. Its rows then have one too.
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

--- Finds and checks the rows. Returns the header's cells, and which columns hold anything; nil after a failure in C.
---@param file rille.data.File
---@param dialect any
---@param header integer
---@return string[]?
---@return any
local function index(file, dialect, header)
  local names, needed = layout.read_row(file, dialect, header) or {}, 0
  for j, name in ipairs(names) do
    needed = name:find("%S") and j or needed
  end
  local used = ffi.new("bool[?]", #names)
  return C.rille_data_index_csv(native.host, used, file.handle, dialect, header, needed, #names) == 0 and names or nil,
    used
end

--- Spreadsheets quote the cells of TSV, but most programs do not, and then a cell may start with a quote of its own.
--- So quotes are plain text if they cannot be read as quoting, or if quoting would merge lines that are whole rows.
---@param file rille.data.File
---@param dialect any
---@param header integer
---@return boolean
local function has_plain_quotes(file, dialect, header)
  if file:text(header, 1) == '"' or not index(file, layout.dialect("\t", { quotes = false }), header) then
    return false
  end
  local lines = file:count()
  return not index(file, dialect, header) or file:count() < lines
end

---@param file rille.data.File
---@param columns rille.data.Names to add to
---@return fun(i: integer): table decode
return function(file, columns)
  local found = layout.find(file)
  if not found then
    errors.raise("%s has no rows", file.path)
  end
  ---@cast found rille.data.Layout
  local header_line = select(2, file:text(0, found.start):gsub("\n", "")) + 1
  local dialect = layout.dialect(found.separator, { quotes = false })
  dialect.padded, dialect.quotes = is_padded((assert(layout.read_row(file, dialect, found.start)))), true
  if found.separator == "\t" and found.width > 1 and has_plain_quotes(file, dialect, found.start) then
    dialect.quotes = false
    table.insert(file.notes, file.path .. ": its quotes do not enclose cells, and were kept as text")
  end
  local names, used = index(file, dialect, found.start)
  file.check(names and 0 or -1)
  ---@cast names string[]
  if found.titled then
    table.insert(file.notes, ("%s:%d is the header; the text above it was skipped"):format(file.path, header_line))
  end
  if found.could_be_title then
    table.insert(
      file.notes,
      ("%s:%d was taken for the header; if it is a title, delete it"):format(file.path, header_line)
    )
  end

  local position = {}
  for j, name in ipairs(names) do
    if name:find("%S") or used[j - 1] then
      if not name:find("%S") then
        name = "column" .. j
        table.insert(
          file.notes,
          ('%s:%d: column %d has no name, and is called "%s"'):format(file.path, header_line, j, name)
        )
      end
      if position[name] then
        errors.raise("%s:%d: two columns are named %s; rename one", file.path, header_line, check.describe(name))
      end
      columns:add(name)
      position[name] = j
    end
  end
  local shape = getmetatable(json.object({}, columns.list))
  return function(i)
    local cells, row = assert(layout.read_row(file, dialect, file:row(i).start, #names)), {}
    for _, name in ipairs(columns.list) do
      row[name] = cells[position[name]] or ""
    end
    return setmetatable(row, shape)
  end
end
