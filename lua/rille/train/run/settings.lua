--- `run.options`. Flags win over the config file, that over a resumed run's own options, and those over defaults.
local Folder = require("rille.train.run.folder")
local built_in = require("rille.train.run.built_in")
local config = require("rille.train.run.config")
local device = require("rille.tensor.device")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local inputs = require("rille.train.run.inputs")
local launch = require("rille.base.launch")
local options = require("rille.base.options")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")

local settings = {}

---@type rille.Option[]
local COMMON = {
  { "config", "string", nil, "A Lua or JSON file of options, which several recipes may share; flags win" },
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

--- One config file may serve several recipes, and a run's config.json will do as one.
---@param set rille.OptionSet
---@param recipe string
---@param flags table
---@return table
local function options_in_file(set, recipe, flags)
  local record = errors.as_usage(options.read_file, flags.config)
  if type(record) == "table" and record.format_version ~= nil then
    if record.recipe ~= recipe then
      terminal.say("note: %s is of a run of %s, whose defaults count here too", flags.config, record.recipe)
    end
    local saved = config.options_in(set, record, flags.config, flags, built_in.options)
    config.check_whole(set, saved, flags, flags.config)
    return saved
  end
  return set:refuse_rivals(set:from_table(record, flags.config, built_in.options))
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

--- The options of the run that goes on, or none. Raises if --out does not suit.
---@param set rille.OptionSet
---@param info rille.RunInfo
---@param given table
---@return table
local function options_in_folder(set, info, given)
  local task = set.by_key.data or set.by_key.env
  if given.resume and not given.out then
    errors.usage("--resume needs --out, the folder of the run to go on with")
  elseif given.out and (fs.kind(given.out) or "directory") ~= "directory" then
    errors.raise("--out %s is a file, not a folder", given.out)
  elseif given.out and Folder.holds_run(given.out) then
    if not given.resume then
      errors.raise("%s holds an earlier run; add --resume to go on with it, or choose another --out", given.out)
    end
    return config.resumed_options(set, info, given)
  elseif given.resume and task and not given[task[1]] then
    -- A script may always say --resume, so that it starts or goes on. Without a task, --out is likelier to be mistyped.
    local text = "%s holds no run to resume; check --out, or to start one, drop --resume or give --%s"
    errors.raise(text, given.out, task[1])
  end
  return {}
end

--- Reads the config file, the run folder and the data, so of several ranks only the first does this.
---@param set rille.OptionSet
---@param info rille.RunInfo
---@param flags table<string, any>
---@return table<string, any>
local function merge_sources(set, info, flags)
  local given = set:overlay(flags.config and options_in_file(set, info.recipe, flags) or {}, flags)
  given.out = given.out and given.out:gsub("(.)/+$", "%1")
  local chosen = set:overlay(options_in_folder(set, info, given), given)
  local values = tables.overlay(set:defaults(chosen.model == nil), chosen)
  for _, key in ipairs(set.order) do
    if set.by_key[key].required and values[key] == nil then
      errors.usage("%s needs --%s: %s", info.recipe, set.by_key[key][1], (set.by_key[key][4]:gsub("^.", string.lower)))
    elseif set.by_key[key].sized_on_gpu and chosen[key] == nil then
      values._open = tables.overlay({ [key] = values[key] }, values._open or {})
      info.sized = tables.extend({ key }, info.sized or {})
    end
  end
  values.out = values.out or new_folder_name(info.recipe)
  values.save_minutes = values.save_minutes or (values.save_every > 0 and 5 or 0)
  info.own_threads = chosen.threads ~= nil
  info.out = values.out
  info.hashes = config.hash_inputs(tables.overlay({ _run = info }, values), false)
  return values
end

--- As `merge_sources`, for every rank. Only a recipe that takes the options of a layout can use several.
---@param set rille.OptionSet
---@param info rille.RunInfo
---@param flags table<string, any>
---@return table<string, any>
local function agree_on_values(set, info, flags)
  for _, option in pairs(set.by_key) do
    if option.of_layout then
      return require("rille.parallel.options").share(require("rille.parallel").world(), function()
        return merge_sources(set, info, flags)
      end)
    end
  end
  if launch.size() > 1 then
    local text = "%s runs on one rank only, since it lacks rille.dist.OPTIONS, and these %d would be lone copies"
    errors.usage(text, info.recipe, launch.size())
  end
  return merge_sources(set, info, flags)
end

local DATA_BYTES_TO_COMPARE = 2 ^ 28

--- Makes the layout, and checks that its ranks have the same data and code.
---@param values table<string, any>
local function start_layout(values)
  local layout = require("rille.parallel.layout")._start(values)
  layout:_take_role()
  local paths = {}
  for _, key in ipairs(values._run.keys) do
    local kind = values._run.files[key]
    if kind == "data" and values[key] and layout.mesh.team.size > 1 then
      tables.extend(paths, require("rille.formats.data.source").find(values[key], key == "eval_data").paths)
    elseif kind == true then
      local names = type(values[key]) == "table" and values[key] or { values[key] }
      tables.extend(paths, tables.map(names, inputs.without_name))
    end
  end
  require("rille.comm.same_files")(layout.mesh.team, paths, DATA_BYTES_TO_COMPARE)
end

--- The recipe's options by key (`max_new_tokens` for --max-new-tokens), from the common ones and the lists given. A
--- later entry replaces an earlier one with its flag. They are plain data, to change or copy; keep the fields that
--- start with an underscore. It also sets the script's device and thread count, and makes its layout, which no later
--- change of the options reaches. Nothing is written yet.
---@param arguments string[] the script's `arg`
---@param description string for --help
---@param ... rille.Option[]
---@return table<string, any>
function settings.resolve(arguments, description, ...)
  local set = options.declare(COMMON, ...)
  built_in.stop_if_probed(arguments, set.all)
  local script = arguments[0] or "recipe"
  if launch.size() > 1 and require("rille.parallel").world().rank > 0 then
    terminal.mute()
  end
  if tables.contains(arguments, "--help") or tables.contains(arguments, "-h") then
    errors.finished(("Usage: rille run %s [options]\n%s\n\n%s"):format(script, description, set:help()))
  end
  local flags = set:from_flags(arguments)
  local info = config.describe(script:match("[^/]*$"):gsub("%.lua$", ""), set, flags)
  local values = agree_on_values(set, info, flags)
  values._run = info
  device.default(device.require(values.device, "--device"))
  values.threads = device.threads(values.threads)
  if values._layout then
    start_layout(values)
  end
  return values
end

return settings
