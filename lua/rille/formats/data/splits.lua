--- Which of a data set's files make up each split, by the rules of Hugging Face's `datasets`.
local errors = require("rille.base.errors")
local glob = require("rille.base.glob")
local json = require("rille.base.json")
local tables = require("rille.base.tables")

local splits = {}

--- A split's files, by its name.
---@alias rille.data.Splits table<string, string[]>

local WORDS = {
  train = { "train", "training" },
  validation = { "validation", "valid", "dev", "val" },
  test = { "test", "testing", "eval", "evaluation" },
}
local GAP = "[-._ %d]"

local NOT_DATA = tables.set("README.md config.json dataset_info.json dataset_infos.json dataset_dict.json")

--- The files that the patterns name, in their order. A plain path is among them even if there is no such file.
---@param patterns string[]
---@param files string[] sorted
---@return string[]
function splits.matching(patterns, files)
  local found = {}
  for _, pattern in ipairs(patterns) do
    local is_plain = not glob.is_pattern(pattern)
    for _, file in ipairs(is_plain and { (pattern:gsub("^%./", "")) } or glob.filter(pattern, files)) do
      local is_special = ("/" .. file):find("/__[^/]*/") and not ("/" .. pattern):find("/__[^/]*/")
      if is_plain or not (is_special or NOT_DATA[file:match("[^/]*$")]) then
        table.insert(found, file)
      end
    end
  end
  return found
end

--- The splits of files such as data/train-00000-of-00002.parquet.
---@param files string[]
---@return rille.data.Splits
local function of_shards(files)
  local found = {}
  for _, file in ipairs(files) do
    local split = file:match("^data/([^/]+)%-%d%d%d%d%d%-of%-%d%d%d%d%d[^/]*%.[^/]*$")
    if split then
      found[split] = found[split] or {}
      table.insert(found[split], file)
    end
  end
  return found
end

--- The splits whose words are in the paths. Each shape is a pattern around a word.
---@param files string[]
---@param shapes string[]
---@return rille.data.Splits
local function by_words(files, shapes)
  local found = {}
  for split, words in pairs(WORDS) do
    local list, is_taken = {}, {}
    for _, word in ipairs(words) do
      for _, shape in ipairs(shapes) do
        local pattern = shape:gsub("WORD", word):gsub("GAP", { GAP = GAP })
        for _, file in ipairs(files) do
          if not is_taken[file] and ("/" .. file):find(pattern) then
            is_taken[file] = true
            table.insert(list, file)
          end
        end
      end
    end
    found[split] = list[1] and list
  end
  return found
end

--- The splits that the files' names show; nil if they show none.
---@param files string[] sorted
---@return rille.data.Splits?
function splits.by_names(files)
  local in_folders = by_words(files, { "/WORD/", "/WORDGAP[^/]*/", "GAPWORD/", "GAPWORDGAP[^/]*/" })
  local in_files = by_words(files, { "/WORDGAP[^/]*$", "GAPWORDGAP[^/]*$" })
  for _, found in ipairs({ of_shards(files), in_folders, in_files }) do
    if next(found) then
      return found
    end
  end
end

--- The split to read when none is named. Training never falls to a held-out split, nor evaluation to the training one.
---@param found rille.data.Splits
---@param held_out? boolean
---@return string?
function splits.default(found, held_out)
  if not held_out then
    return found.train and "train"
  end
  return found.validation and "validation" or found.test and "test"
end

--- Raises that a split is missing, and lists those there are.
---@param found rille.data.Splits
---@param wanted? string the one that was named
---@param held_out? boolean
---@param advice string
function splits.missing(found, wanted, held_out, advice)
  local names = json.keys(found)
  wanted = wanted and '"' .. wanted .. '"' or held_out and "validation or test" or "train"
  advice = advice:gsub("SPLIT$", { SPLIT = names[1] })
  errors.raise("it has no %s split, only %s; %s", wanted, table.concat(names, ", "), advice)
end

return splits
