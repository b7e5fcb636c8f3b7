--- The names of a CSV file's columns: those of its header, or those that were given for a file with none.
local Names = require("rille.formats.data.names")
local check = require("rille.base.check")
local errors = require("rille.base.errors")

local csv_columns = {}

--- What to say wherever the header may have been a row of data.
---@param found rille.data.Layout
---@return string
function csv_columns.advice(found)
  local row = found.titled and "this row" or "the first row"
  return row .. " was taken for the header, so if the file has none, name the columns with --columns"
end

--- Adds the header's names to `columns`, less those of columns that are wholly blank.
---@param file rille.data.File
---@param found rille.data.Layout
---@param cells string[] of the header
---@param used any whether each column, from 0, holds anything
---@param columns rille.data.Names
---@return table<string, integer> position of each column
function csv_columns.from_header(file, found, cells, used, columns)
  local place = file:place(found.start)
  local advice = csv_columns.advice(found)
  if found.titled then
    table.insert(file.notes, place .. " is the header; the text above it was skipped")
  end
  if found.could_be_title then
    table.insert(file.notes, place .. " was taken for the header; if it is a title, delete it")
  end
  if found.could_be_data then
    table.insert(file.notes, ("%s looks like data; %s"):format(place, advice))
  end

  local position = {}
  for j, name in ipairs(cells) do
    if not name:find("%S") and used[j - 1] then
      name = "column" .. j
      table.insert(file.notes, ('%s: column %d has no name, and is called "%s"; %s'):format(place, j, name, advice))
      -- Any other name fails on a file with no header. This one would work, and lose the first row.
      if found.could_be_data then
        columns.refusals[name] = ("%s looks like data, and gives column %d no name; %s"):format(place, j, advice)
      end
    end
    if position[name] then
      errors.raise("%s: two columns are named %s; rename one. But %s", place, check.describe(name), advice)
    elseif name:find("%S") then
      columns:add(name)
      position[name] = j
    end
  end
  return position
end

--- Whether the first row is a header that repeats the given names, in whatever case.
---@param file rille.data.File
---@param found rille.data.Layout
---@param cells string[] of the first row
---@param given string[]
---@return boolean
function csv_columns.is_repeated(file, found, cells, given)
  if table.concat(cells, "", #given + 1):find("%S") then
    return false
  end
  local first_row = Names.new()
  for _, text in ipairs(cells) do
    first_row:add(text)
  end
  local present, in_place = 0, 0
  for j, name in ipairs(given) do
    local match = first_row:matching(name)[1]
    if match then
      present = present + 1
    end
    if match and match == cells[j] then
      in_place = in_place + 1
    end
  end
  if present == #given and in_place < #given then
    errors.raise(
      "%s is a header with the names of --columns in another order; leave out --columns",
      file:place(found.start)
    )
  elseif in_place > 0 and in_place < #given then
    local note = "%s was read as data; if it is a header, leave out --columns, which renames nothing"
    table.insert(file.notes, note:format(file:place(found.start)))
  end
  return in_place == #given
end

return csv_columns
