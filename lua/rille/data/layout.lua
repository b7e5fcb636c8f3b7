--- Finds the separator and the header of a CSV or TSV file, by trying each separator on its first lines.
local errors = require("rille.errors")
local ffi = require("ffi")
local native = require("rille.native")

local C = native.declare("data")

local layout = {}

local SEPARATORS = { ",", ";", "\t", "|" }
local SEPARATOR_NAMES = { [","] = "commas", [";"] = "semicolons", ["\t"] = "tabs", ["|"] = "bars" }
local SAMPLE_ROWS = 200
local TITLE_LINES = 20
local COLUMN_LIMIT = 100000

---@class rille.data.Line
---@field cells string[]
---@field start integer
---@field filled integer how many cells are not blank
---@field after_blank boolean

---@class rille.data.Layout
---@field separator string
---@field start integer the header's offset
---@field titled boolean whether text stands above it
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
    cells[#cells + 1], at = cell.quoted and text:gsub('""', '"') or text, tonumber(cell.next) --[[@as integer]]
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
  local lines, after_blank = {}, false
  while at < file.size and #lines < SAMPLE_ROWS do
    local cells, next_row = layout.read_row(file, quoted, at)
    if not cells then
      cells, next_row = layout.read_row(file, plain, at)
    end
    local filled = 0
    for _, text in ipairs(assert(cells)) do
      filled = filled + (text:find("%S") and 1 or 0)
    end
    if filled > 0 then
      lines[#lines + 1] = { cells = cells, start = at, filled = filled, after_blank = after_blank }
    end
    at, after_blank = next_row, filled == 0
  end
  return lines
end

--- Whether a line below the first could be a header: two or more names, which are short and no numbers or sentences.
---@param line rille.data.Line
---@return boolean
local function has_names(line)
  for _, text in ipairs(line.cells) do
    if #text > 64 or text:match("^[%d%p]+$") or text:match("[.?!]$") then
      return false
    end
  end
  return line.filled > 1
end

--- The index of the line that follows the titles. A title is a comment, a line with only its first cell filled, or
--- a block that is narrower than the header and has a blank row below it. Any other first line is the header, so
--- that a header that lacks a name is reported and not skipped.
---@param lines rille.data.Line[]
---@return integer
local function find_header(lines)
  local all_titles, widest = true, 0
  for i = 1, math.min(#lines - 1, TITLE_LINES) do
    local line = lines[i]
    local is_comment = line.cells[1]:match("^#") and #line.cells ~= #lines[#lines].cells
    if not is_comment then
      if line.filled > widest and has_names(line) and (all_titles or line.after_blank) then
        return i
      end
      all_titles = all_titles and line.filled == 1 and line.cells[1] ~= ""
      widest = math.max(widest, line.filled)
    end
  end
  return 1
end

--- Whether the lines from `header` on are a table, and not one column in which some values hold the separator.
---@param file rille.data.File
---@param separator string
---@param lines rille.data.Line[]
---@param header integer
---@return boolean
local function is_table(file, separator, lines, header)
  local line, above, wide = lines[header], lines[header - 1], 0
  for i = header + 1, #lines do
    wide = wide + (lines[i].filled > 1 and 1 or 0)
  end
  local is_set_apart = line.after_blank or #above.cells > 1 or above.cells[1]:find("%s")
  local is_prose = file:text(line.start, lines[header + 1].start - line.start):find(separator .. " ", 1, true)
  return 2 * wide >= #lines - header and not (is_prose and not is_set_apart)
end

---@param file rille.data.File
---@param separator string
---@param at integer
---@return rille.data.Layout?
local function try(file, separator, at)
  local lines = sample(file, separator, at)
  if #lines == 0 then
    return nil
  end
  local header = find_header(lines)
  if header > 1 and not is_table(file, separator, lines, header) then
    header = 1
  end
  local width, fitting = #lines[header].cells, 0
  for i = header, #lines do
    local cells = lines[i].cells
    local fits = #cells >= lines[header].filled and not table.concat(cells, "", width + 1):find("%S")
    fitting = fitting + (fits and 1 or 0)
  end
  return { separator = separator, start = lines[header].start, titled = header > 1, width = width, fitting = fitting }
end

--- Positive where `a` explains the file better than `b`.
---@param a rille.data.Layout
---@param b rille.data.Layout
---@return integer
local function compare(a, b)
  if (a.width > 1) ~= (b.width > 1) then
    return a.width - b.width
  end
  return a.fitting ~= b.fitting and a.fitting - b.fitting or a.width - b.width
end

--- Nil for a file with no text.
---@param file rille.data.File
---@return rille.data.Layout?
function layout.find(file)
  local stated_line, stated = file:text(0, 16):match('^("?sep=([,;\t|])"?\n)')
  if stated then
    return try(file, stated, #stated_line)
  end
  local usual = file.extension == "tsv" and "\t" or ","
  local best, rival = try(file, usual, 0), nil
  for _, separator in ipairs(SEPARATORS) do
    local other = best and separator ~= usual and try(file, separator, 0)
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
