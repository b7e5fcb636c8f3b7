--- The files that a data set's name stands for: a file, a folder, a pattern, or a name on the hub.
local card = require("rille.formats.data.card")
local errors = require("rille.base.errors")
local formats = require("rille.formats.data.formats")
local fs = require("rille.base.fs")
local glob = require("rille.base.glob")
local splits = require("rille.formats.data.splits")
local tables = require("rille.base.tables")

local source = {}

---@class rille.data.Source
---@field paths string[] in the order of their rows
---@field notes string[]
---@field folder? string with its closing slash, if a folder was named

local ENDINGS = { "arrow", unpack(formats.READABLE) }

--- The files of a folder that may hold rows. Spark and pyarrow keep their own in names that start with an underscore.
---@param folder string
---@return string[]
local function candidates(folder)
  local files = {}
  for _, file in ipairs(splits.matching({ "**" }, glob.walk(folder))) do
    if tables.contains(ENDINGS, formats.ending(file)) and not ("/" .. file):find("/_[^/=]*%f[/%z]") then
      table.insert(files, file)
    end
  end
  return files
end

--- All of a folder's data files, unless its card or their names show splits, as in a copy from the hub.
---@param name string
---@param held_out? boolean
---@return rille.data.Source
local function in_folder(name, held_out)
  local folder = name:gsub("/*$", "/", 1)
  local all, advice = candidates(folder), "name its files with a pattern"
  local config = card.choose(card.configs(folder), nil, advice)
  local found = card.splits(config, all)
  local split = next(found)
  local has_splits = config.data_files or splits.by_names(all) or #found[split] < #all
  if has_splits then
    split = splits.default(found, held_out) or splits.missing(found, nil, held_out, advice)
  end
  local groups, endings = formats.group(found[split], ENDINGS)
  if groups.arrow then
    errors.raise(
      "it holds Arrow files; convert it in Python: import datasets; datasets.load_from_disk(...).to_parquet(...)"
    )
  elseif not endings[1] then
    errors.raise("the folder has no Parquet, JSON Lines, JSON, CSV or TSV files")
  elseif endings[2] then
    local text = "it has files of several formats, such as %s and %s; name those that you mean, as in '%s**/*.%s'"
    local first = groups[endings[1]][1]
    errors.raise(text, first, groups[endings[2]][1], folder, first:match("[^.]*$"))
  end
  local paths = tables.map(groups[endings[1]], function(file)
    return folder .. file
  end)
  local notes = {}
  if has_splits or #paths < #all then
    notes[1] = ("%s: reading its %s split, %d of %d files"):format(name, split, #paths, #all)
  end
  return { paths = paths, notes = notes, folder = folder }
end

--- Whether the name is of files on this machine that are there.
---@param name string
---@return boolean
function source.exists(name)
  return fs.kind(name) ~= nil or glob.is_pattern(name) and glob.find(name)[1] ~= nil
end

--- A plain path is given back whether or not there is such a file.
---@param name string
---@param held_out? boolean the rows are for evaluation, which decides the default split
---@return rille.data.Source
function source.find(name, held_out)
  local kind = fs.kind(name)
  if kind == "directory" then
    return errors.at(name, in_folder, name, held_out)
  elseif not kind and name:find("^hf:") then
    return require("rille.formats.data.on_hub")(name, held_out)
  elseif kind or not glob.is_pattern(name) or name:find("://") then
    return { paths = { name }, notes = {} }
  end
  local paths = glob.find(name)
  if not paths[1] then
    errors.raise("no file matches %s", name)
  end
  return { paths = paths, notes = {} }
end

return source
