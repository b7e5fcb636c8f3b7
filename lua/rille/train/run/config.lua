--- A run's config.json: what it holds, and what a resumed run may change. docs/runs.md describes it.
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

--- What a run knows besides its options' values. Only rank 0 has more than the first three fields.
---@class rille.RunConfig
---@field recipe string
---@field set rille.OptionSet
---@field working string the working folder at the start, which an application may leave
---@field home string the folder from which config.json's relative paths count
---@field hashes table<string, rille.Hashes> of each option's files
---@field model_files string[]
---@field own_threads? boolean the user chose their number
---@field package stored? table the config.json of a run that goes on from a checkpoint
local Config = {}
Config.__index = Config

--- What config.json holds besides the options. The underscores keep clear of those of users' recipes.
local FACTS = { "format_version", "rille", "recipe", "isa", "ranks", "_own_threads", "_folder", "_inputs" }
local OF_ONE_RUN = { out = true, resume = true, accept_changes = true, config = true, file_bytes = true }
for _, key in ipairs(FACTS) do
  OF_ONE_RUN[key] = true
end

---@param recipe string
---@param set rille.OptionSet
---@return rille.RunConfig
function Config.new(recipe, set)
  local working = fs.working_folder()
  local fields = { recipe = recipe, set = set, working = working, home = working, hashes = {}, model_files = {} }
  return setmetatable(fields, Config)
end

--- A URL that may hold a secret is cut down to its server. Any other text stays.
---@param text string
---@return string
local function without_secret(text)
  local scheme, parts = text:match("^%a[%w+.-]*://%f[^/%z]"), address.parse(text)
  if parts then
    return address.plain_words(parts) and text or parts.shown
  end
  return scheme and text:find("^%S*[@?]") and scheme .. "..." or text
end

--- An option's value as config.json holds it.
---@param self rille.RunConfig
---@param key string
---@param value any
---@return any
local function stored_form(self, key, value)
  if value == nil then
    return json.null
  end
  return inputs.map(inputs.from_home(self.set.by_key[key], value, self.working, self.home), without_secret)
end

--- Raises if a saved option has lost a secret, and is not given again.
---@param saved table
---@param given table
---@param path string
function Config:check_whole(saved, given, path)
  for _, key in ipairs(self.set.order) do
    local flags, is_cut = {}, false
    inputs.map(given[key] == nil and saved[key], function(text)
      is_cut = is_cut or text:find("^%a[%w+.-]*://%S*%.%.%.$") ~= nil
      table.insert(flags, ("--%s %s"):format(self.set.by_key[key][1], text))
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

--- The options in a config.json, without what describes that one run or its machine.
---@param record table
---@param path string
---@param given table what wins over them
---@return table
function Config:options_in(record, path, given)
  local values = tables.overlay({}, record)
  for key in pairs(OF_ONE_RUN) do
    values[key] = nil
  end
  if not record._own_threads then
    values.threads = nil
  end
  local saved = self.set:from_table(values, path)
  drop_outdated(self.set, saved, given, (record.ranks or 1) ~= launch.size())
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

--- The options of the run in --out, which goes on. Notes the flags that change them, and refuses those that may not.
---@param given table
---@return table
function Config:resumed_options(given)
  local path = given.out .. "/config.json"
  local record = Folder.read_record(path)
  record._inputs = type(record._inputs) == "table" and record._inputs or {}
  note_change("recipe", record.recipe, self.recipe)
  note_change("kernel set", record.isa, device.isa_of(given.device or record.device == "cuda" and "cuda" or "cpu"))
  note_change("number of ranks", record.ranks or 1, launch.size())
  local saved = self:options_in(record, path, given)
  self.home = inputs.locate(self.set, saved, record, given)
  self:check_whole(saved, given, path)
  for _, key in ipairs(self.set.order) do
    local option = self.set.by_key[key]
    local before, now = json.encode(stored_form(self, key, saved[key])), json.encode(stored_form(self, key, given[key]))
    if given[key] ~= nil and not OF_ONE_RUN[key] and now ~= before and not (key == "threads" and not saved[key]) then
      -- A file that has only moved is known by its content.
      if option.fixed and not (record._inputs[key] and saved[key]) then
        errors.usage("--%s is %s in %s, and a resumed run cannot change it", option[1], before, path)
      end
      terminal.say("note: --%s changes from %s to %s", option[1], before, now)
    end
  end
  self.stored = Folder.checkpoints_in(given.out)[1] and record or nil
  return saved
end

--- How an option's files differ from those that the run has read, if they do.
---@param self rille.RunConfig
---@param key string
---@param value any
---@return string?
local function difference(self, key, value)
  local stored, option = assert(self.stored), self.set.by_key[key]
  local before = stored[key] ~= json.null and stored[key] or nil
  if value and not before and (key == "data" or key == "model") then
    return "it had none"
  elseif stored._inputs[key] then
    local names = value and inputs.changed(stored._inputs[key], self.hashes[key])
    if option.file == true and not inputs.changed(self.hashes[key], stored._inputs[key]) then
      return nil -- a file was only left out, which the option's own note tells
    end
    -- Other programs add files to the hub's cache that the model has always had.
    local is_local = option.file == "model" and fs.kind(value)
    local added = is_local and inputs.changed(self.hashes[key], stored._inputs[key]) or nil
    return names and names .. " had other content" or added and "it had no " .. added
  end
  -- A config.json without hashes has sizes, and a model's name.
  local size = type(stored.file_bytes) == "table" and stored.file_bytes[key]
  if size and value and size ~= fs.size(value) then
    return ("it had %s bytes"):format(size)
  elseif option.file == "model" and before and before ~= value then
    local place = fs.real_path(before)
    return not (place and place == fs.real_path(value)) and "it was " .. before or nil
  end
end

--- Hashes the files of the models, or else of all other options, and compares them with a resumed run's. A model is
--- known only once it is downloaded; the rest is hashed first, so that a change is refused at once.
---@param values table<string, any>
---@param of_models boolean
function Config:know_inputs(values, of_models)
  for _, key in ipairs(self.set.order) do
    local option = self.set.by_key[key]
    if option.file and (option.file == "model") == of_models then
      local paths = inputs.files(option, values[key])
      if of_models then
        inputs.check_outside(option, paths, inputs.within(self.working, values.out))
        tables.extend(self.model_files, paths)
      end
      self.hashes[key] = inputs.hashes(option, paths)
      local how = self.stored and (paths[1] or option.file == true) and difference(self, key, values[key])
      local subject = ("--%s %s"):format(option[1], type(values[key]) == "string" and values[key] or ""):gsub(" $", "")
      if how and option.file ~= true and not values.accept_changes then
        local text = "%s has changed since the run read it (%s); restore it, or add --accept-changes to go on with it"
        errors.raise(text, subject, how)
      elseif how then
        local remark = key == "model" and not values.lora and ", but a checkpoint's weights replace that model's" or ""
        terminal.say("note: %s has changed since the run read it (%s)%s", subject, how, remark)
      end
    end
  end
end

--- What config.json holds: every option, with null for those that have no value.
---@param values table<string, any>
---@return table
function Config:record(values)
  local record = { rille = require("rille.host").version, recipe = self.recipe, _folder = self.home }
  record.isa, record.ranks, record._own_threads = device.isa_of(values.device), launch.size(), self.own_threads
  record._inputs = json.object()
  for _, key in ipairs(self.set.order) do
    record[key] = stored_form(self, key, values[key])
    record._inputs[key] = next(self.hashes[key] or {}) and self.hashes[key]
  end
  return json.object(record, tables.extend({ unpack(FACTS) }, self.set.order))
end

return Config
