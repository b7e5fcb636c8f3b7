--- Tells a table's header from the titles above it. The plain reading holds wherever it gives a table, so that no file
--- with a header on its first line loses that; a bolder one is for files that would otherwise not load.
local tables = require("rille.base.tables")
local utf8 = require("rille.base.utf8")

local headers = {}

local TITLE_LINES = 20
--- What a column of prompts is usually called.
local PROMPT_NAMES = { prompt = true, question = true, text = true }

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
  return tables.any(line.cells, function(text)
    return PROMPT_NAMES[utf8.trimmed(text):lower()]
  end)
end

--- Whether a line is the header, given the lines above it that are not comments.
---@alias rille.data.HeaderTest fun(line: rille.data.Line, above: rille.data.Line[]): boolean

--- It follows lines with only their first cell filled, or a narrower block and a blank row.
---@type rille.data.HeaderTest
local function is_plainly_header(line, above)
  local all_titles, widest = true, 0
  for _, other in ipairs(above) do
    all_titles = all_titles and other.filled == 1 and other.cells[1] ~= ""
    widest = math.max(widest, other.filled)
  end
  return line.filled > widest and has_names(line) and (all_titles or line.after_blank)
end

--- It follows titles: one cell that starts no later than it does, or a sentence with commas that is narrower or set
--- apart. A single name counts only if it is that of prompts.
---@type rille.data.HeaderTest
local function is_likely_header(line, above)
  for _, other in ipairs(above) do
    local has_words = table.concat(other.cells, ","):find("[^%s,]%s+[^%s,]") ~= nil
    local is_sentence = other.is_prose and has_words and not line.is_prose
    local is_title = other.filled == 1 and other.first_filled <= line.first_filled and (has_words or line.filled > 1)
      or is_sentence and (line.after_blank or other.filled < line.filled)
    if not is_title then
      return false
    end
  end
  return #above > 0 and (has_names(line) or line.filled == 1 and line.cells[1]:lower() == "prompt")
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
  return line.filled == 1 or 2 * wide >= #lines - header and not (line.has_spaced_separator and not is_set_apart)
end

--- In doubt it is the first line, so that a header that lacks a name is reported and not skipped.
---@param lines rille.data.Line[]
---@param is_header rille.data.HeaderTest
---@return integer index
local function find(lines, is_header)
  local above = {}
  for i = 1, math.min(#lines - 1, TITLE_LINES) do
    local line = lines[i]
    local is_comment = line.cells[1]:match("^#") and #line.cells ~= #lines[#lines].cells
    if not is_comment then
      if is_header(line, above) then
        return (i == 1 or is_table(lines, i)) and i or 1
      end
      above[#above + 1] = line
    end
  end
  return 1
end

--- How many of the lines from the header on have its width.
---@param lines rille.data.Line[]
---@param header integer
---@return integer
function headers.count_fitting(lines, header)
  local width, fitting = #lines[header].cells, 0
  for i = header, #lines do
    local cells = lines[i].cells
    local fits = #cells >= lines[header].filled and not table.concat(cells, "", width + 1):find("%S")
    fitting = fitting + (fits and 1 or 0)
  end
  return fitting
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

--- Whether the header could as well be a row: a name is a number or a sentence, or is also a value of its column.
---@param lines rille.data.Line[]
---@param header integer
---@return boolean
function headers.could_be_data(lines, header)
  local names = lines[header].cells
  for _, name in ipairs(names) do
    if #name > 64 or name:match("^%p*%d[%d%p]*$") or name:match("%S%s.*[.?!]$") then
      return true
    end
  end
  local whole = table.concat(names, "\0")
  for i = header + 1, #lines do
    local cells = lines[i].cells
    -- Joined files repeat their header.
    if table.concat(cells, "\0"):gsub("^\u{FEFF}", "") ~= whole then
      for j, text in ipairs(cells) do
        if text == names[j] and text:find("%S") then
          return true
        end
      end
    end
  end
  return false
end

---@param lines rille.data.Line[] the first that are not blank
---@param separator string
---@return integer header its index
---@return integer fitting how many of the lines, from it on, have its width
---@return boolean could_be_title
function headers.find(lines, separator)
  local header, likely = find(lines, is_plainly_header), find(lines, is_likely_header)
  local function is_whole(index)
    return headers.count_fitting(lines, index) == #lines - index + 1
  end
  if likely > header and is_whole(likely) then
    local has_better_names = names_prompts(lines[likely]) and not names_prompts(lines[header])
    header = (has_better_names or not is_whole(header)) and likely or header
  elseif separator == "|" and header == 2 and #lines[1].cells == 1 and not lines[2].after_blank then
    -- Prompts may hold bars.
    header = names_prompts(lines[1]) and not names_prompts(lines[2]) and 1 or header
  end
  return header, headers.count_fitting(lines, header), likely > header or could_be_title(lines, header)
end

return headers
