--- Finds the layout of a CSV or TSV file, by trying each separator on its first lines.
local errors = require("rille.base.errors")
local ffi = require("ffi")
local headers = require("rille.formats.data.header")
local native = require("rille.base.native")

local C = native.declare("data")

local layout = {}

local SEPARATORS = { ",", ";", "\t", "|" }
local SEPARATOR_NAMES = { [","] = "commas", [";"] = "semicolons", ["\t"] = "tabs", ["|"] = "bars" }
local SAMPLE_ROWS = 200
local SAMPLE_CELLS = 500000 -- a spreadsheet may save a million empty rows
local COLUMN_LIMIT = C.RILLE_DATA_COLUMN_LIMIT

---@class rille.data.Line
---@field cells string[]
---@field start integer
---@field filled integer how many cells are not blank
---@field first_filled integer
---@field after_blank boolean
---@field is_prose boolean whether a space follows its first separator, as in a sentence
---@field has_spaced_separator boolean whether a space follows any

---@class rille.data.Layout
---@field separator string
---@field start integer the offset of the header, or of the first row if the columns were named
---@field titled boolean whether text stands above it
---@field could_be_title boolean
---@field could_be_data boolean
---@field fits_names boolean whether its first row has as many cells as columns were named, and more than one
---@field width integer
---@field fitting integer how many of the sampled lines, the header included, have its width

---@param separator string
---@param options? { quotes: boolean?, padded: boolean? }
---@return any
function layout.dialect(separator, options)
  options = options or {}
  return ffi.new("rille_csv_dialect", separator:byte(), options.quotes ~= false, options.padded == true)
end

---@type any
local cell = ffi.new("rille_csv_cell")

--- The cells of the row at offset `at`, and the next row's offset. Nil where quotes are wrong.
---@param file rille.data.File
---@param dialect any
---@param at integer
---@param limit? integer read no more cells than this
---@return string[]?
---@return integer
function layout.read_row(file, dialect, at, limit)
  local cells = {}
  repeat
    if C.rille_csv_read_cell(cell, file.handle, dialect, at) ~= nil then
      return nil, at
    end
    local text = file:text(cell.start, cell.size)
    cells[#cells + 1] = cell.quoted and text:gsub('""', '"') or text
    at = tonumber(cell.next) --[[@as integer]]
  until cell.ends_row or #cells == (limit or COLUMN_LIMIT + 1)
  return cells, at
end

--- The first rows that are not blank. Whether their quotes are right is checked later.
---@param file rille.data.File
---@param separator string
---@param at integer
---@return rille.data.Line[]
local function sample(file, separator, at)
  local quoted, plain = layout.dialect(separator, { padded = true }), layout.dialect(separator, { quotes = false })
  local lines, after_blank, cells_read = {}, false, 0
  while at < file.size and #lines < SAMPLE_ROWS and (cells_read < SAMPLE_CELLS or #lines == 0) do
    local cells, next_row = layout.read_row(file, quoted, at)
    if not cells then
      cells, next_row = layout.read_row(file, plain, at)
    end
    local line = { cells = assert(cells), start = at, filled = 0, after_blank = after_blank }
    for j, text in ipairs(line.cells) do
      if text:find("%S") then
        line.filled = line.filled + 1
        line.first_filled = line.first_filled or j
      end
    end
    if line.filled > 0 then
      local text = file:text(at, math.min(next_row - at, 4096))
      lines[#lines + 1] = line
      line.is_prose = text:match('^[^"]-' .. separator .. "(.)") == " "
      line.has_spaced_separator = text:find(separator .. " ", 1, true) ~= nil
    end
    at = next_row
    after_blank = line.filled == 0
    cells_read = cells_read + #line.cells
  end
  return lines
end

--- With no header to go by, a separator must give the named columns, or else cut every line alike.
---@param lines rille.data.Line[]
---@param separator string
---@param named integer
---@return rille.data.Layout
local function without_header(lines, separator, named)
  local cells = lines[1].cells
  local fitting = headers.count_fitting(lines, 1)
  local fits_names = named > 1 and #cells >= named and not table.concat(cells, "", named + 1):find("%S")
  return {
    separator = separator,
    start = lines[1].start,
    titled = false,
    could_be_title = false,
    could_be_data = true,
    fits_names = fits_names,
    width = (fits_names or fitting == #lines) and #cells or 1,
    fitting = fitting,
  }
end

---@param file rille.data.File
---@param separator string
---@param at integer
---@param named? integer
---@return rille.data.Layout?
local function try(file, separator, at, named)
  local lines = sample(file, separator, at)
  if #lines == 0 then
    return nil
  elseif named then
    return without_header(lines, separator, named)
  end
  local header, fitting, could_be_title = headers.find(lines, separator)
  return {
    separator = separator,
    start = lines[header].start,
    titled = header > 1,
    could_be_title = could_be_title,
    could_be_data = headers.could_be_data(lines, header),
    fits_names = false,
    width = #lines[header].cells,
    fitting = fitting,
  }
end

--- Positive where `a` explains the file better than `b`.
---@param a rille.data.Layout
---@param b rille.data.Layout
---@return integer
local function compare(a, b)
  if a.fits_names ~= b.fits_names then
    return a.fits_names and 1 or -1
  elseif (a.width > 1) ~= (b.width > 1) then
    return a.width - b.width
  end
  return a.fitting ~= b.fitting and a.fitting - b.fitting or a.width - b.width
end

--- Nil for a file with no text.
---@param file rille.data.File
---@param named? integer how many columns were named, for a file with no header
---@return rille.data.Layout?
function layout.find(file, named)
  local stated_line, stated = file:text(0, 16):match('^("?sep=([,;\t|])"?\n)')
  if stated then
    return try(file, stated, #stated_line, named)
  end
  local usual = file.extension == "tsv" and "\t" or ","
  local best, rival = try(file, usual, 0, named), nil
  for _, separator in ipairs(SEPARATORS) do
    local other = best and separator ~= usual and try(file, separator, 0, named)
    if best and other and other.width > 1 then
      local margin = compare(other, best)
      if margin > 0 then
        best, rival = other, nil
      elseif margin == 0 and best.separator ~= "\t" then
        rival = other
      end
    end
  end
  if best and best.width > COLUMN_LIMIT then
    errors.raise("%s has more columns than the limit of %d", file.path, COLUMN_LIMIT)
  elseif best and rival then
    errors.raise(
      '%s: cells could be separated by %s or by %s; say which in a first line, "sep=%s" or "sep=%s"',
      file.path,
      SEPARATOR_NAMES[best.separator],
      SEPARATOR_NAMES[rival.separator],
      best.separator,
      rival.separator
    )
  end
  return best
end

return layout
