--- Finds the separator and the header of a CSV or TSV file, by trying each separator on its first lines.
local errors = require("rille.errors")
local ffi = require("ffi")
local native = require("rille.native")

local C = native.declare("data")

local layout = {}

local SEPARATORS = { ",", ";", "\t", "|" }
local SEPARATOR_NAMES = { [","] = "commas", [";"] = "semicolons", ["\t"] = "tabs", ["|"] = "bars" }
local SAMPLE_ROWS = 200
local SAMPLE_CELLS = 500000 -- a spreadsheet may save a million empty rows
local TITLE_LINES = 20
local COLUMN_LIMIT = C.RILLE_DATA_COLUMN_LIMIT
--- What a column of prompts is usually called. A line that starts with such a cell is a header and no title.
local PROMPT_NAMES = { prompt = true, question = true, text = true }

---@class rille.data.Line
---@field cells string[]
---@field start integer
---@field filled integer how many cells are not blank
---@field first_filled integer
---@field after_blank boolean
---@field is_prose boolean whether a space follows its first separator, as in a sentence

---@class rille.data.Layout
---@field separator string
---@field start integer the header's offset
---@field titled boolean whether text stands above it
---@field could_be_title boolean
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
  local lines, after_blank, cells_read = {}, false, 0
  while at < file.size and #lines < SAMPLE_ROWS and (cells_read < SAMPLE_CELLS or #lines == 0) do
    local cells, next_row = layout.read_row(file, quoted, at)
    if not cells then
      cells, next_row = layout.read_row(file, plain, at)
    end
    local line = { cells = assert(cells), start = at, filled = 0, after_blank = after_blank }
    for j, text in ipairs(line.cells) do
      if text:find("%S") then
        line.filled, line.first_filled = line.filled + 1, line.first_filled or j
      end
    end
    if line.filled > 0 then
      local text = file:text(at, math.min(next_row - at, 4096))
      lines[#lines + 1], line.is_prose = line, text:match('^[^"]-' .. separator .. "(.)") == " "
    end
    at, after_blank, cells_read = next_row, line.filled == 0, cells_read + #line.cells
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

---@param line rille.data.Line
---@return boolean
local function names_prompts(line)
  return PROMPT_NAMES[line.cells[line.first_filled]:lower()] == true
end

--- Whether a line above `header` is a title: one cell that starts no later than the header, or a sentence with commas
--- that is narrower than the header or set apart from it.
---@param line rille.data.Line
---@param header rille.data.Line
---@return boolean
local function is_title(line, header)
  if names_prompts(line) then
    return false
  elseif line.filled == 1 then
    return line.first_filled <= header.first_filled
  end
  return line.is_prose and not header.is_prose and (header.after_blank or line.filled < header.filled)
end

--- Whether a line is the header, given the lines above it that are not comments, and the one below. It may follow
--- titles, or a narrower block and a blank row.
---@param line rille.data.Line
---@param above rille.data.Line[]
---@param below rille.data.Line
---@return boolean
local function is_header(line, above, below)
  local all_titles, is_widest = true, true
  for _, other in ipairs(above) do
    all_titles, is_widest = all_titles and is_title(other, line), is_widest and line.filled > other.filled
  end
  if line.filled == 1 then
    return names_prompts(line)
      and (#above == 0 or #above == 1 and all_titles and above[1].cells[1]:find("%S%s+%S") ~= nil)
  elseif not has_names(line) then
    -- A spreadsheet pads its title to the table's width, and a blank row then leaves no doubt.
    return all_titles and line.after_blank and #above > 0 and above[1].filled == 1 and #above[1].cells == #line.cells
  end
  return (all_titles or line.after_blank and is_widest) and not (is_title(line, below) and has_names(below))
end

--- The index of the header. In doubt it is the first line, so that one that lacks a name is reported and not skipped.
---@param lines rille.data.Line[]
---@return integer
local function find_header(lines)
  local above = {}
  for i = 1, math.min(#lines - 1, TITLE_LINES) do
    local line = lines[i]
    local is_comment = line.cells[1]:match("^#") and #line.cells ~= #lines[#lines].cells
    if not is_comment then
      if is_header(line, above, lines[i + 1]) then
        return i
      end
      above[#above + 1] = line
    end
  end
  return 1
end

--- Whether the header could as well be a title that is as wide as the table.
---@param lines rille.data.Line[]
---@param header integer
---@return boolean
local function could_be_title(lines, header)
  local line, below, further = unpack(lines, header, header + 2)
  local is_set_apart = further
    and (below.after_blank and not further.after_blank or line.is_prose and not below.is_prose)
  return is_set_apart and has_names(below) or false
end

--- Whether the lines from `header` on are a table, and not one column in which some values hold the separator.
---@param lines rille.data.Line[]
---@param header integer
---@return boolean
local function is_table(lines, header)
  local line, above, wide = lines[header], lines[header - 1], 0
  for i = header + 1, #lines do
    wide = wide + (lines[i].filled > 1 and 1 or 0)
  end
  local is_set_apart = line.after_blank or #above.cells > 1 or above.cells[1]:find("%s")
  return line.filled == 1 or 2 * wide >= #lines - header and not (line.is_prose and not is_set_apart)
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
  if header > 1 and not is_table(lines, header) then
    header = 1
  end
  local width, fitting = #lines[header].cells, 0
  for i = header, #lines do
    local cells = lines[i].cells
    local fits = #cells >= lines[header].filled and not table.concat(cells, "", width + 1):find("%S")
    fitting = fitting + (fits and 1 or 0)
  end
  return {
    separator = separator,
    start = lines[header].start,
    titled = header > 1,
    could_be_title = could_be_title(lines, header),
    width = width,
    fitting = fitting,
  }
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
