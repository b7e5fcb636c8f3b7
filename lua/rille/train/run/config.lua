--- A run's config.json: what it holds, and what a resumed run may change. docs/training.md describes it.
local Folder = require("rille.train.run.folder")
local address = require("rille.base.http.address")
local device = require("rille.tensor.device")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local inputs = require("rille.train.run.inputs")
local json = require("rille.base.json")
local launch = require("rille.base.launch")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")

local config = {}

--- What `run.start` needs besides the options' values. It is their field `_run`: plain data, which copies may share.
---@class rille.RunInfo
---@field recipe string
---@field keys string[] of the options that it declares
---@field files table<string, rille.FileKind> those that name files
---@field fixed table<string, boolean> those that a resumed run cannot change
---@field flags table<string, boolean> those that the command line gave
---@field working string the working folder at the start, which an application may leave
---@field home string the folder from which config.json's relative paths count; this and the rest hold on rank 0 alone
---@field hashes? table<string, rille.Hashes> of each option's files, except a model's
---@field out? string the run for which those were checked
---@field sized? string[] the options that the user has left to be sized for the hardware
---@field own_threads? boolean the user chose their number

--- What config.json holds besides the options. The underscores keep clear of those of users' recipes.
local FACTS = { "format_version", "rille", "recipe", "isa", "ranks", "_own_threads", "_sized", "_folder", "_inputs" }
local OF_ONE_RUN = tables.set({ "out", "resume", "accept_changes", "config", "file_bytes", unpack(FACTS) })

---@param recipe string
---@param set rille.OptionSet
---@param flags table<string, any>
---@return rille.RunInfo
function config.describe(recipe, set, flags)
  local info = { recipe = recipe, keys = set.order, files = {}, fixed = {}, flags = {}, working = fs.working_folder() }
  info.home = info.working
  for key, option in pairs(set.by_key) do
    info.files[key] = option.file or nil
    info.fixed[key] = option.fixed
    info.flags[key] = flags[key] ~= nil or nil
  end
  return info
end

--- Whether the recipe has this option, though it may have no value.
---@param options table<string, any>
---@param key string
---@return boolean
function config.declares(options, key)
  return options._run ~= nil and tables.contains(options._run.keys, key)
end

--- A URL that may hold a secret is cut down to its server. Any other text stays.
---@param text string
---@return string
local function without_secret(text)
  local parts = address.parse(text)
  if parts then
    return address.plain_words(parts) and text or parts.shown
  end
  local scheme = text:match("^%a[%w+.-]*://%f[^/%z]")
  return scheme and text:find("^%S*[@?]") and scheme .. "..." or text
end

--- An option's value as config.json holds it.
---@param info rille.RunInfo
---@param key string
---@param value any
---@return any
local function stored_form(info, key, value)
  if value == nil then
    return json.null
  end
  return inputs.map(inputs.from_home(info, key, value), without_secret)
end

--- Raises if a saved option has lost a secret, and is not given again.
---@param set rille.OptionSet
---@param saved table
---@param given table
---@param path string
function config.check_whole(set, saved, given, path)
  for _, key in ipairs(set.order) do
    local flags = {}
    local is_cut = false
    inputs.map(given[key] == nil and saved[key], function(text)
      is_cut = is_cut or text:find("^%a[%w+.-]*://%S*%.%.%.$") ~= nil
      table.insert(flags, ("--%s %s"):format(set.by_key[key][1], text))
      return text
    end)
    if is_cut then
      errors.usage("%s does not store a URL that may hold a secret; give it again: %s", path, table.concat(flags, " "))
    end
  end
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
    if option.displaces and given[key] ~= nil and not is_repeated then
      tables.overlay(outdated, tables.set(option.displaces))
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

--- The options that were sized for that run's hardware, unless the user has edited them since.
---@param record table
---@return string[]
local function sized_in(record)
  local keys = {}
  for key, value in pairs(type(record._sized) == "table" and record._sized or {}) do
    if record[key] == value then
      table.insert(keys, key)
    end
  end
  return keys
end

--- The options in a config.json, without what describes that one run or its machine.
---@param set rille.OptionSet
---@param record table
---@param path string
---@param given table what wins over them
---@param find_others? fun(): rille.Option[] as for `from_table`
---@return table
function config.options_in(set, record, path, given, find_others)
  local values = tables.overlay({}, record)
  for key in pairs(OF_ONE_RUN) do
    values[key] = nil
  end
  if not record._own_threads then
    values.threads = nil
  end
  for _, key in ipairs(sized_in(record)) do
    values[key] = nil
  end
  local saved = set:from_table(values, path, find_others)
  drop_outdated(set, saved, given, (record.ranks or 1) ~= launch.size())
  return saved
end

---@param what string
---@param before any
---@param now any
local function note_change(what, before, now)
  if before ~= now then
    terminal.say("note: the %s changes from %s to %s", what, before, now)
  end
end

---@param out string
---@return table record
local function read(out)
  local record = Folder.read_record(out .. "/config.json")
  record._inputs = type(record._inputs) == "table" and record._inputs or {}
  return record
end

--- The options of the run in --out, which goes on. Notes the flags that change them, and refuses those that may not.
---@param set rille.OptionSet
---@param info rille.RunInfo gets that run's home
---@param given table
---@return table
function config.resumed_options(set, info, given)
  local record, path = read(given.out), given.out .. "/config.json"
  note_change("recipe", record.recipe, info.recipe)
  local place = given.device or record.device == "cuda" and "cuda" or "cpu"
  note_change("hardware", record.isa, device.isa_of(place))
  note_change("number of ranks", record.ranks or 1, launch.size())
  local saved = config.options_in(set, record, path, given)
  -- On the same hardware the run goes on with the same sizes, and so with the same bits.
  local is_alike = record.isa == device.isa_of(place) and (record.ranks or 1) == launch.size() and not given.stages
  for _, key in ipairs(is_alike and sized_in(record) or {}) do
    saved[key] = set:from_table({ [key] = record[key] }, path)[key]
    if given[key] == nil then
      info.sized = tables.extend({ key }, info.sized or {})
    end
  end
  info.home = inputs.locate(info.files, saved, record, given)
  config.check_whole(set, saved, given, path)
  for _, key in ipairs(set.order) do
    local option = set.by_key[key]
    local before = json.encode(stored_form(info, key, saved[key]))
    local now = json.encode(stored_form(info, key, given[key]))
    local is_of_machine = saved[key] == nil and (key == "threads" or tables.contains(sized_in(record), key))
    if given[key] ~= nil and not OF_ONE_RUN[key] and now ~= before and not is_of_machine then
      -- A file that has only moved is known by its content.
      if option.fixed and not (record._inputs[key] and saved[key]) then
        local was = before == "null" and "not set" or before
        errors.usage("--%s is %s in %s, and a resumed run cannot change it", option[1], was, path)
      end
      terminal.say("note: --%s changes from %s to %s", option[1], before, now)
    end
  end
  return saved
end

--- How an option's files differ from those that the run has read, if they do.
---@param record table the run's config.json
---@param options table<string, any>
---@param key string
---@param hashes rille.Hashes
---@return string?
local function difference(record, options, key, hashes)
  local kind, value = options._run.files[key], options[key]
  local before = record[key] ~= json.null and record[key]
  if value and not before and (key == "data" or key == "model") then
    return "it had none"
  elseif record._inputs[key] then
    local lost = value and inputs.changed(record._inputs[key], hashes)
    local added = inputs.changed(hashes, record._inputs[key])
    -- A file of code that was only left out has its option's note. Other programs add files to the hub's cache.
    if lost and (added or kind ~= true) then
      return lost .. (kind == "data" and not added and " is gone" or " had other content")
    elseif added and (kind == "model" and fs.kind(value) or kind == "data" and next(record._inputs[key])) then
      return "it had no " .. added
    elseif kind == "data" and not added and not inputs.same_order(record._inputs[key], hashes) then
      return "its files were in another order"
    end
    return nil
  end
  -- A config.json without hashes has sizes, and a model's name.
  local size = type(record.file_bytes) == "table" and record.file_bytes[key]
  if size and value and size ~= fs.size(value) then
    return ("it had %s bytes"):format(size)
  elseif kind == "model" and before and before ~= value then
    local place = fs.real_path(before)
    if not place or place ~= fs.real_path(value) then
      return "it was " .. before
    end
  end
end

--- Hashes the files of the models, or else of all other options, and compares them with a resumed run's. A model is
--- known only once it is downloaded; the rest is hashed first, so that a change is refused at once.
---@param options table<string, any>
---@param of_models boolean
---@return table<string, rille.Hashes> by key
---@return string[] paths
function config.hash_inputs(options, of_models)
  local info = options._run
  local out = inputs.within(info.working, options.out)
  local record = options.resume and Folder.checkpoints_in(out)[1] and read(out)
  local hashes, all_paths = {}, {}
  for _, key in ipairs(info.keys) do
    local kind, flag = info.files[key], "--" .. key:gsub("_", "-")
    if kind and (kind == "model") == of_models then
      local paths = inputs.files(kind, options[key], key)
      if of_models or key == "reward" then
        inputs.check_outside(flag, paths, out)
      end
      tables.extend(all_paths, paths)
      hashes[key] = inputs.hashes(kind, paths)
      local how = record and (paths[1] or kind == true) and difference(record, options, key, hashes[key])
      local subject = type(options[key]) == "string" and flag .. " " .. options[key] or flag
      if how and kind ~= true and not options.accept_changes then
        local is_renamed = type(record[key]) == "string" and record[key] ~= stored_form(info, key, options[key])
        local remedy = is_renamed and ("give %s %s again"):format(flag, record[key]) or "restore it"
        local text = "%s has changed since the run read it (%s); %s, or add --accept-changes to go on with it"
        errors.raise(text, subject, how, remedy)
      elseif how then
        local remark = key == "model" and not options.lora and ", but a checkpoint's weights replace that model's" or ""
        terminal.say("note: %s has changed since the run read it (%s)%s", subject, how, remark)
      end
    end
  end
  return hashes, all_paths
end

--- What config.json holds: every option, with null for those that have no value.
---@param options table<string, any>
---@param hashes table<string, rille.Hashes>
---@return table
function config.record(options, hashes)
  local info = options._run
  local record = {
    rille = require("rille.host").version,
    recipe = info.recipe,
    isa = device.isa_of(options.device),
    ranks = launch.size(),
    _own_threads = info.own_threads,
    _folder = info.home,
    _inputs = json.object(),
  }
  for _, key in ipairs(info.keys) do
    record[key] = stored_form(info, key, options[key])
    record._inputs[key] = next(hashes[key] or {}) and hashes[key]
  end
  for _, key in ipairs(info.sized or {}) do
    record._sized = tables.overlay({ [key] = record[key] }, record._sized or {})
  end
  return json.object(record, tables.extend({ unpack(FACTS) }, info.keys))
end

return config
