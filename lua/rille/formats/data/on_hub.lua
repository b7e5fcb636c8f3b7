--- The files of `hf:OWNER/NAME[/CONFIG][:SPLIT][@REVISION]`, as `load_dataset` picks them.
local Cache = require("rille.formats.hub.cache")
local Dataset = require("rille.formats.hub.dataset")
local card = require("rille.formats.data.card")
local errors = require("rille.base.errors")
local formats = require("rille.formats.data.formats")
local splits = require("rille.formats.data.splits")
local tables = require("rille.base.tables")

--- What else `datasets` reads. A split that is mostly of these is no table, whatever notes lie beside them.
local OTHER_ENDINGS =
  { "arrow", "txt", "xml", "zip", "tar", "pdf", "jpg", "jpeg", "png", "webp", "wav", "mp3", "flac", "mp4" }
local ENDINGS = tables.extend({ unpack(formats.READABLE) }, OTHER_ENDINGS)

---@param text string
---@return { name: string, config: string?, split: string?, revision: string }
local function parse(text)
  local revision = text:match("@([^:]*)") or "main"
  local path, split = (text:gsub("@[^:]*", "", 1) .. ":"):match("^hf:([^:]*):(.-):?$")
  local name, config = path:match("^([^/]+/[^/]+)/?(.*)$")
  if not (name and Cache.is_model_name(name) and Cache.is_revision(revision)) then
    errors.raise("a data set on the hub is written hf:OWNER/NAME[/CONFIG][:SPLIT][@REVISION]")
  end
  return {
    name = name,
    config = config ~= "" and config or nil,
    split = split ~= "" and split or nil,
    revision = Cache.is_commit(revision) and revision:lower() or revision,
  }
end

--- The files that are in the commonest format.
---@param files string[]
---@param split string
---@return string[]
local function rows_among(files, split)
  local _, found = formats.group(files, ENDINGS)
  if not tables.contains(formats.READABLE, found[1]) then
    local text = "its %s split has %s, and Rille reads Parquet, JSON Lines, JSON, CSV and TSV"
    errors.raise(text, split, found[1] and "." .. found[1] .. " files" or "no data files")
  end
  local kept = {}
  for _, file in ipairs(files) do
    local ending = formats.ending(file)
    if ending == found[1] or ending:find("json") and found[1]:find("json") then
      table.insert(kept, file)
    end
  end
  return kept
end

---@param text string
---@param held_out? boolean
---@return rille.data.Source
local function find(text, held_out)
  local wanted = parse(text)
  local dataset = Dataset.open(wanted.name, wanted.revision)
  if dataset:has(dataset.script) then
    local message = "it is made by the loading script %s, which Rille does not run; use a copy that has data files"
    errors.raise(message, dataset.script)
  end
  local configs = card.configs(dataset:fetch(card.FILES))
  local config = card.choose(configs, wanted.config, ("name one, as in hf:%s/CONFIG"):format(wanted.name))
  dataset:check_complete(config.config_name)
  local found = card.splits(config, dataset.files)
  local split = wanted.split or splits.default(found, held_out)
  if not found[split] then
    local advice = ("name one, as in hf:%s%s:SPLIT"):format(wanted.name, wanted.config and "/" .. wanted.config or "")
    splits.missing(found, wanted.split, held_out, advice)
  end
  ---@cast split -nil
  local files = rows_among(found[split], split)
  local notes = {}
  if not wanted.split then
    table.insert(notes, ("%s: reading its %s split"):format(text, split))
  end
  return { paths = dataset:paths(files), notes = notes }
end

--- Downloads what the hub's cache lacks.
---@param text string
---@param held_out? boolean
---@return rille.data.Source
return function(text, held_out)
  return errors.at(text, find, text, held_out)
end
