--- The configs that a data set declares, in the YAML at the top of its README.md or in .huggingface.yaml.
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local splits = require("rille.formats.data.splits")
local tables = require("rille.base.tables")

local card = { FILES = { "README.md", ".huggingface.yaml" } }

local MOST_BYTES = 10 * 2 ^ 20

--- With these, `datasets` would read other rows or columns than the files plainly hold.
local UNSUPPORTED =
  tables.set("columns filters field names column_names header skiprows skipfooter nrows usecols comment quotechar")

---@class rille.data.Config
---@field config_name string
---@field default? string
---@field data_dir? string
---@field data_files? string|(string|{ split: string, path: string|string[] })[]

--- The `configs` of a file's YAML, in which all scalars stay text.
---@param path string
---@return any
local function configs_in(path)
  if fs.kind(path) ~= "file" then
    return nil
  elseif fs.size(path) > MOST_BYTES then
    errors.raise("%s is larger than the limit of 10 MiB", path)
  end
  local text = fs.read(path):gsub("\r\n", "\n")
  local yaml = path:find("%.yaml$") and text or (text .. "\n"):match("^%s*%-%-%-\n(.-\n)%-%-%-[ \t]*\n") or ""
  if not yaml:find("configs", 1, true) then
    return nil
  end
  local has_library, lyaml = pcall(require, "lyaml")
  if not has_library then
    errors.raise("reading %s needs the Lua module lyaml; install lua-yaml", path)
  end
  local is_valid, values = pcall(lyaml.load, yaml, { implicit_scalar = tostring })
  if not is_valid then
    errors.raise("%s has invalid YAML: %s", path, tostring(values):match("[^\n]*"))
  end
  return type(values) == "table" and values.configs or nil
end

--- The configs that the files in this folder declare; there may be none.
---@param folder string
---@return rille.data.Config[]
function card.configs(folder)
  local configs = configs_in(folder .. "/" .. card.FILES[2]) or configs_in(folder .. "/" .. card.FILES[1])
  configs = type(configs) == "table" and configs or {}
  for _, config in ipairs(configs) do
    if type(config) ~= "table" or type(config.config_name) ~= "string" then
      errors.raise("each of the configs in its README.md needs a config_name")
    end
  end
  return configs
end

--- The config of that name, or else the default one. Raises with a list of those there are.
---@param configs rille.data.Config[]
---@param name? string
---@param advice string how to name one
---@return rille.data.Config
function card.choose(configs, name, advice)
  configs = configs[1] and configs or { { config_name = "default" } }
  local found = {}
  for _, config in ipairs(configs) do
    local is_marked = tables.contains({ "true", "yes", "on" }, tostring(config.default):lower())
    if config.config_name == name or not name and (#configs == 1 or is_marked or config.config_name == "default") then
      table.insert(found, config)
    end
  end
  if #found ~= 1 then
    local names = table.concat(tables.pluck(configs, "config_name"), ", ")
    local what = name and ('no config "%s"'):format(name) or "no single default config"
    errors.raise(
      "it has %s; its configs are %s; %s",
      what,
      names,
      (advice:gsub("CONFIG", { CONFIG = configs[1].config_name }))
    )
  end
  for key in pairs(UNSUPPORTED) do
    if found[1][key] then
      local text = 'its config "%s" sets "%s", which Rille does not follow; save the rows with to_parquet of datasets'
      errors.raise(text, found[1].config_name, key)
    end
  end
  return found[1]
end

---@param value any
---@return string[]
local function patterns_in(value)
  local patterns = type(value) == "table" and value or { value }
  for i = 1, math.max(#patterns, 1) do
    if type(patterns[i]) ~= "string" or ("/" .. patterns[i]):find("/%.%./") then
      errors.raise("in its README.md, data_files must be paths within it, or a list of splits with such a path")
    end
  end
  return patterns
end

--- A config's patterns by split, within its data_dir; nil if it leaves the splits to the files' names.
---@param config rille.data.Config
---@return table<string, string[]>?
local function patterns_of(config)
  local listed = config.data_files
  if type(listed) ~= "table" or type(listed[1]) ~= "table" then
    return listed and { train = patterns_in(listed) }
  end
  local found = {}
  for _, entry in ipairs(listed) do
    found[tostring(entry.split)] = patterns_in(type(entry.split) == "string" and entry.path)
  end
  return found
end

--- A config's splits.
---@param config rille.data.Config
---@param files string[] all of the data set's, sorted
---@return rille.data.Splits
function card.splits(config, files)
  local folder = (type(config.data_dir) == "string" and config.data_dir .. "/" or ""):gsub("^%./", ""):gsub("/+$", "/")
  if ("/" .. folder):find("/%.%./") then
    errors.raise("in its README.md, data_dir must be a folder within it")
  end
  local within = {}
  for _, file in ipairs(files) do
    if file:sub(1, #folder) == folder then
      table.insert(within, file:sub(#folder + 1))
    end
  end
  local found = patterns_of(config)
  for split, patterns in pairs(found or {}) do
    found[split] = splits.matching(patterns, within)
  end
  within = splits.matching({ "**" }, within)
  found = found or splits.by_names(within) or { train = within }
  for split, list in pairs(found) do
    found[split] = tables.map(list, function(file)
      return folder .. file
    end)
  end
  return found
end

return card
