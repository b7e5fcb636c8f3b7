--- Resolves a recipe's options. Flags win over the config file, that over a resumed run's own, and those over defaults.
local Folder = require("rille.run.folder")
local address = require("rille.http.address")
local device = require("rille.device")
local errors = require("rille.errors")
local fs = require("rille.fs")
local json = require("rille.json")
local launch = require("rille.dist.launch")
local options = require("rille.options")
local tables = require("rille.tables")
local terminal = require("rille.terminal")

local settings = {}

---@type rille.Option[]
local COMMON = {
  { "config", "string", nil, "A Lua or JSON file of options; flags win" },
  { "out", "string", nil, "The run folder [runs/RECIPE-DATE-TIME]" },
  { "resume", "flag", false, "Go on from the newest checkpoint in --out, with that run's options" },
  { "steps", "integer", 100, "Steps in all", min = 0, max = 2 ^ 31 },
  { "seed", "integer", 1, "Decides the order of the data and every sample", fixed = true },
  { "lr", "number", 1e-3, "The learning rate", min = 0, max = 10 },
  { "device", { "cpu", "cuda" }, "cpu", "Where to compute" },
  { "dtype", { "bf16", "f32" }, "f32", "Of weights and activations", fixed = true },
  { "threads", "integer", nil, "CPU threads of each rank [one per processor]", min = 1, max = 1024, of_ranks = true },
  { "save-every", "integer", 50, "Steps between checkpoints, and one after the last; 0: never", min = 0 },
  { "keep-checkpoints", "integer", 2, "How many of the newest checkpoints stay", min = 1 },
  { "eval-every", "integer", 50, "Steps between evaluations, also first and last; 0: never", min = 0 },
  { "profile", "flag", false, "At the end, print the time that each op took" },
}

--- What config.json holds besides the options.
local FACTS = { "format_version", "rille", "recipe", "isa", "ranks", "file_bytes" }
local OF_ONE_RUN = { out = true, resume = true, config = true }
for _, key in ipairs(FACTS) do
  OF_ONE_RUN[key] = true
end

--- Drops the saved options that do not fit another number of ranks, or the flags that are given.
---@param set rille.OptionSet
---@param saved table
---@param given table
---@param has_other_ranks boolean
local function drop_outdated(set, saved, given, has_other_ranks)
  local outdated = {}
  for key, option in pairs(set.by_key) do
    outdated[key] = outdated[key] or has_other_ranks and option.of_ranks
    local is_repeated = given[key] == saved[key] and given[key] ~= option[3]
    for _, other in ipairs(given[key] ~= nil and not is_repeated and option.displaces or {}) do
      outdated[other] = true
    end
  end
  for _, key in ipairs(set.order) do
    local option = set.by_key[key]
    if outdated[key] and saved[key] ~= nil and saved[key] ~= option[3] then
      if given[key] == nil and key ~= "threads" then
        terminal.say("note: --%s %s no longer holds", option[1], saved[key])
      end
      saved[key] = given[key]
    end
  end
end

---@param set rille.OptionSet
---@param values table from one source
---@return table values
local function refuse_rivals(set, values)
  for key, option in pairs(set.by_key) do
    if option.replaces and values[key] ~= nil and values[option.replaces] ~= nil then
      errors.usage("give --%s or --%s, not both", option[1], set.by_key[option.replaces][1])
    end
  end
  return values
end

--- A run's config.json may serve as a config file: its options count, but not what describes that one run.
---@param set rille.OptionSet
---@param record any
---@param path string
---@param given table what wins over them
---@return table
local function options_in(set, record, path, given)
  local is_of_run = type(record) == "table" and record.format_version ~= nil
  local has_other_ranks = is_of_run and (record.ranks or 1) ~= launch.size()
  for key in pairs(is_of_run and OF_ONE_RUN or {}) do
    record[key] = nil
  end
  local saved = set:from_table(record, path)
  if not is_of_run then
    return refuse_rivals(set, saved)
  end
  drop_outdated(set, saved, given, has_other_ranks)
  return saved
end

---@param set rille.OptionSet
---@param out string
---@param given table
---@param recipe string
---@return table
local function resumed_options(set, out, given, recipe)
  local path = out .. "/config.json"
  local record = Folder.read_record(path)
  local kernel_set = device.kernel_set(given.device or record.device == "cuda" and "cuda" or "cpu")
  for what, pair in pairs({ recipe = { record.recipe, recipe }, ["kernel set"] = { record.isa, kernel_set } }) do
    if pair[1] ~= pair[2] then
      terminal.say("note: the %s changes from %s to %s", what, pair[1], pair[2])
    end
  end
  local file_bytes = type(record.file_bytes) == "table" and record.file_bytes or {}
  if (record.ranks or 1) ~= launch.size() then
    terminal.say("note: the number of ranks changes from %s to %d", record.ranks or 1, launch.size())
  end
  local saved = options_in(set, record, path, given)
  for _, key in ipairs(set.order) do
    local option, before = set.by_key[key], json.encode(saved[key] == nil and json.null or saved[key])
    if given[key] ~= nil and not OF_ONE_RUN[key] and json.encode(given[key]) ~= before then
      if option.fixed then
        errors.usage("--%s is %s in %s, and a resumed run cannot change it", option[1], before, path)
      end
      local remark = key == "model" and not saved.lora and ", but a checkpoint's weights replace that model's" or ""
      local change = address.hide_secrets(("from %s to %s"):format(before, json.encode(given[key])))
      terminal.say("note: --%s changes %s%s", option[1], change, remark)
    elseif file_bytes[key] and saved[key] and file_bytes[key] ~= fs.size(saved[key]) then
      terminal.say("note: %s has changed or moved since the run read it", saved[key])
    end
  end
  return saved
end

---@param recipe string
---@return string
local function new_folder_name(recipe)
  local stem = ("runs/%s-%s"):format(recipe, os.date("%Y%m%d-%H%M%S"))
  local name, count = stem, 1
  while fs.kind(name) do
    count = count + 1
    name = stem .. "-" .. count
  end
  return name
end

--- Of an option and the one that it replaces, the one from the stronger source counts.
---@param set rille.OptionSet
---@param under table
---@param over table
---@return table under
local function overlay(set, under, over)
  for key, option in pairs(set.by_key) do
    if option.replaces and over[option.replaces] ~= nil then
      under[key] = nil
    end
  end
  return tables.overlay(under, over)
end

--- Reads the config file and the run folder, so of several ranks only the first does this.
---@param set rille.OptionSet
---@param given table<string, any> by flags
---@param recipe string
---@return table<string, any>
local function values_for(set, given, recipe)
  if given.config then
    given = overlay(set, options_in(set, errors.as_usage(options.read_file, given.config), given.config, given), given)
  end
  local values = {}
  given.out = given.out and given.out:gsub("(.)/+$", "%1")
  if given.resume and not given.out then
    errors.usage("--resume needs --out, the folder of the run to go on with")
  elseif given.out and (fs.kind(given.out) or "directory") ~= "directory" then
    errors.raise("--out %s is a file, not a folder", given.out)
  elseif given.out and Folder.holds_run(given.out) then
    if not given.resume then
      errors.raise("%s holds an earlier run; add --resume to go on with it, or choose another --out", given.out)
    end
    values = resumed_options(set, given.out, given, recipe)
  end
  overlay(set, values, given)
  values = tables.overlay(set:defaults(values.model == nil), values)
  values.out = values.out or new_folder_name(recipe)
  return values
end

---@param set rille.OptionSet
---@return boolean
local function has_layout(set)
  local flags = package.loaded["rille.dist.flags"]
  return flags ~= nil and flags.are_in(set)
end

local DATA_BYTES_TO_COMPARE = 2 ^ 28

---@param world rille.ProcessGroup
---@param set rille.OptionSet
---@param values table<string, any>
---@return rille.Layout
local function start_layout(world, set, values)
  local layout, paths = require("rille.dist.layout").new(world, values), {}
  layout:_take_role()
  for _, key in ipairs(set.order) do
    paths[#paths + 1] = set.by_key[key].file and values[key] or nil
  end
  require("rille.dist.same_files")(layout.grid.team, paths, DATA_BYTES_TO_COMPARE)
  return layout
end

--- The recipe's options by key (`max_new_tokens` for --max-new-tokens), from the common ones and the lists given.
--- Sets the thread count, and makes the layout. Nothing is written yet.
---@param arguments string[] the script's `arg`
---@param description string for --help
---@param ... rille.Option[]
---@return table<string, any>
function settings.resolve(arguments, description, ...)
  local set, script = options.declare(COMMON, ...), arguments[0] or "recipe"
  if launch.size() > 1 and require("rille.dist").world().rank > 0 then
    terminal.mute()
  end
  for _, argument in ipairs(arguments) do
    if argument == "--help" or argument == "-h" then
      errors.finished(("Usage: rille run %s [options]\n%s\n\n%s"):format(script, description, set:help()))
    end
  end
  local given, recipe = refuse_rivals(set, set:from_flags(arguments)), script:match("([^/]*)$"):gsub("%.lua$", "")
  if launch.size() > 1 and not has_layout(set) then
    errors.usage("%s runs on one rank only, and these %d would be lone copies", recipe, launch.size())
  end
  local function resolve()
    return values_for(set, given, recipe)
  end
  local world = has_layout(set) and require("rille.dist").world()
  local values = world and require("rille.dist.flags").share(world, resolve) or resolve()
  device.default(device.require(values.device, "--device"))
  values.threads = device.threads(values.threads)
  local layout = world and start_layout(world, set, values) or nil
  return setmetatable(values, { recipe = recipe, set = set, layout = layout })
end

--- What config.json holds: every option, with null for those that have no value.
---@param values table<string, any> from `resolve`
---@return table
function settings.record(values)
  local recipe, set = getmetatable(values).recipe, getmetatable(values).set
  local record = { rille = require("rille.host").version, recipe = recipe, file_bytes = {} }
  record.isa, record.ranks = device.kernel_set(values.device), launch.size()
  for _, key in ipairs(set.order) do
    record[key] = values[key] == nil and json.null or values[key]
    record.file_bytes[key] = set.by_key[key].file and values[key] and fs.size(values[key])
  end
  return json.object(record, table.move(set.order, 1, #set.order, #FACTS + 1, { unpack(FACTS) }))
end

return settings
