--- Resolves a recipe's options. Flags win over the config file, that over a resumed run's own, and those over defaults.
local Config = require("rille.train.run.config")
local Folder = require("rille.train.run.folder")
local device = require("rille.tensor.device")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local launch = require("rille.base.launch")
local options = require("rille.base.options")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")

local settings = {}

---@type rille.Option[]
local COMMON = {
  { "config", "string", nil, "A Lua or JSON file of options; flags win" },
  { "out", "string", nil, "The run folder [runs/RECIPE-DATE-TIME]" },
  { "resume", "flag", false, "Go on from the newest checkpoint in --out, with that run's options" },
  { "accept-changes", "flag", false, "Resume although the data or the base model has changed" },
  { "steps", "integer", 100, "Steps in all", min = 0, max = 2 ^ 31 },
  { "seed", "integer", 1, "Decides the order of the data and every sample", fixed = true },
  { "lr", "number", 1e-3, "The learning rate", min = 0, max = 10 },
  { "device", { "cpu", "cuda" }, "cpu", "Where to compute" },
  { "dtype", { "bf16", "f32" }, "f32", "Of weights and activations", fixed = true },
  { "threads", "integer", nil, "CPU threads of each rank [one per processor]", min = 1, max = 1024, of_ranks = true },
  { "save-every", "integer", 50, "Steps between checkpoints, and one after the last; 0: never", min = 0 },
  { "save-minutes", "number", nil, "The longest time between them; 0: any [5, or 0 with --save-every 0]", min = 0 },
  { "keep-checkpoints", "integer", 2, "How many of the newest checkpoints stay", min = 1 },
  { "eval-every", "integer", 50, "Steps between evaluations, also first and last; 0: never", min = 0 },
  { "profile", "flag", false, "At the end, print the time that each op took" },
}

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

--- A run's config.json may serve as a config file too.
---@param config rille.RunConfig
---@param given table
---@return table
local function options_in_file(config, given)
  local record = errors.as_usage(options.read_file, given.config)
  if type(record) == "table" and record.format_version ~= nil then
    local saved = config:options_in(record, given.config, given)
    config:check_whole(saved, given, given.config)
    return saved
  end
  return refuse_rivals(config.set, config.set:from_table(record, given.config))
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

--- A script may always say --resume, so that it starts or goes on. Without a task, --out is likelier to be mistyped.
---@param set rille.OptionSet
---@param given table
local function check_names_task(set, given)
  local task = set.by_key.data or set.by_key.env
  if task and not given[task[1]] then
    errors.raise(
      "%s holds no run to resume; check --out, or to start one, drop --resume or give --%s",
      given.out,
      task[1]
    )
  end
end

--- Reads the config file and the run folder, so of several ranks only the first does this.
---@param config rille.RunConfig
---@param given table<string, any> by flags
---@return table<string, any>
local function values_for(config, given)
  local set, values = config.set, {}
  if given.config then
    given = overlay(set, options_in_file(config, given), given)
  end
  given.out = given.out and given.out:gsub("(.)/+$", "%1")
  if given.resume and not given.out then
    errors.usage("--resume needs --out, the folder of the run to go on with")
  elseif given.out and (fs.kind(given.out) or "directory") ~= "directory" then
    errors.raise("--out %s is a file, not a folder", given.out)
  elseif given.out and Folder.holds_run(given.out) then
    if not given.resume then
      errors.raise("%s holds an earlier run; add --resume to go on with it, or choose another --out", given.out)
    end
    values = config:resumed_options(given)
  elseif given.resume then
    check_names_task(set, given)
  end
  overlay(set, values, given)
  config.own_threads = values.threads ~= nil
  values = tables.overlay(set:defaults(values.model == nil), values)
  values.out = values.out or new_folder_name(config.recipe)
  values.save_minutes = values.save_minutes or (values.save_every > 0 and 5 or 0)
  config:know_inputs(values, false)
  return values
end

---@param set rille.OptionSet
---@return boolean
local function has_layout(set)
  local flags = package.loaded["rille.parallel.options"]
  return flags ~= nil and flags.are_in(set)
end

local DATA_BYTES_TO_COMPARE = 2 ^ 28

---@param world rille.ProcessGroup
---@param set rille.OptionSet
---@param values table<string, any>
---@return rille.Layout
local function start_layout(world, set, values)
  local layout, paths = require("rille.parallel.layout").new(world, values), {}
  layout:_take_role()
  for _, key in ipairs(set.order) do
    local option = set.by_key[key]
    if option.file == true or option.file == "data" then
      tables.extend(paths, type(values[key]) == "table" and values[key] or { values[key] })
    end
  end
  require("rille.comm.same_files")(layout.mesh.team, paths, DATA_BYTES_TO_COMPARE)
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
  if launch.size() > 1 and require("rille.parallel").world().rank > 0 then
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
  local config = Config.new(recipe, set)
  local function resolve()
    return values_for(config, given)
  end
  local world = has_layout(set) and require("rille.parallel").world()
  local values = world and require("rille.parallel.options").share(world, resolve) or resolve()
  device.default(device.require(values.device, "--device"))
  values.threads = device.threads(values.threads)
  local layout = world and start_layout(world, set, values) or nil
  return setmetatable(values, { config = config, set = set, layout = layout })
end

return settings
