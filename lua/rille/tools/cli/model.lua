--- What the commands that take a MODEL share: their options, and loading it.
local Cache = require("rille.models.kv_cache")
local Layout = require("rille.parallel.layout")
local Scheduler = require("rille.engine.scheduler")
local config = require("rille.train.run.config")
local declared = require("rille.base.options")
local device = require("rille.tensor.device")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local loading = require("rille.tasks.text.load")
local memory_plan = require("rille.train.memory_plan")
local models = require("rille.models")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")
local trained = require("rille.tools.cli.trained")

local model = {}

---@type rille.Option[]
model.OPTIONS = {
  { "system", "string", nil, "The system message, where there is no other", escapes = true },
  { "chat", { "auto", "on", "off" }, "auto", "Use the chat template; auto: if there is one" },
  { "chat-template", "string", nil, "A Jinja file in place of the model's template" },
  { "chat-kwargs", "object", nil, 'Variables of the template, such as {"enable_thinking": false}' },
  { "run-settings", { "on", "off" }, "on", "Prompt a run's model as it was prompted in training; flags win" },
  { "dtype", { "bf16", "f32" }, "bf16", "Of weights and activations" },
  { "quantize", { "int8" }, nil, "Hold and multiply the weights as integers" },
  { "device", { "cpu", "cuda" }, "cpu", "Where to compute" },
  { "threads", "integer", nil, "CPU threads [one per processor]", min = 1, max = 1024 },
  { "cache-tokens", "integer", nil, "Room in the KV cache [2 GiB of them, or what a GPU has room for]", min = 1 },
  memory_plan.OPTION,
}

local ABOUT_MODEL =
  "MODEL is a name on the Hugging Face hub, or the folder of a model, an adapter, a checkpoint or a run."

--- What a run's model takes from its config.json. Its chat template is saved with it.
local PROMPT_KEYS = { "system", "chat", "chat_kwargs" }

---@class rille.ModelCommand
---@field name string such as "chat"
---@field description string for --help
---@field options rille.Option[] after `model.OPTIONS`; one with the same flag replaces that
---@field takes_several? boolean models

--- The words that are neither flags nor their values, and the rest.
---@param set rille.OptionSet
---@param arguments string[]
---@return string[] names
---@return string[] flags
function model.split_arguments(set, arguments)
  local names, flags, is_value = {}, {}, false
  for _, word in ipairs(arguments) do
    if not is_value and word:gsub("=.*", "") == "--model" then
      errors.usage("give the model by itself, without --model")
    end
    table.insert((is_value or word:find("^%-")) and flags or names, word)
    local option = not is_value and set.by_key[declared.key(word:match("^%-%-([^=]+)$") or "")]
    is_value = option and option[2] ~= "flag"
  end
  return names, flags
end

--- The command's options by key, with `models`, the names given, and `model`, the first of them. It also sets the
--- device and the thread count. `_set` has the declarations, and `_run.flags` says which were given.
---@param arguments string[]
---@param command rille.ModelCommand
---@return table<string, any>
function model.parse(arguments, command)
  local set = declared.declare(command.options, model.OPTIONS, command.options) -- its own lead the help, and win
  local usage = ("rille %s MODEL%s [options]"):format(command.name, command.takes_several and "..." or "")
  if tables.contains(arguments, "--help") or tables.contains(arguments, "-h") then
    errors.finished(("Usage: %s\n%s\n%s\n\n%s"):format(usage, command.description, ABOUT_MODEL, set:help()))
  end
  local names, words = model.split_arguments(set, arguments)
  local flags = set:from_flags(words)
  if not names[1] then
    errors.usage("usage: %s\n%s", usage, ABOUT_MODEL)
  elseif names[2] and not command.takes_several then
    errors.usage("%s takes one model, but %s follows no option", command.name, terminal.quoted(names[2], 60))
  end
  local options = tables.overlay(set:defaults(), flags)
  options.models, options.model = names, names[1]
  options._set = set
  options._run = config.describe(command.name, set, flags)
  device.default(device.require(options.device, "--device"))
  options.threads = device.threads(options.threads)
  return options
end

--- Sets the options that no flag has given to a run's values, and gives those that changed as they are typed.
---@param options table<string, any>
---@param found rille.TrainedModel
---@param keys string[]
---@return string[]
function model.inherit(options, found, keys)
  local given, changed = options._run.flags, {}
  local values = options.run_settings == "on" and trained.options(found, options._set, keys) or {}
  if given.chat_template or given.chat_kwargs then
    values.chat = nil
  elseif given.chat and options.chat == "off" then
    values.chat_kwargs = nil
  end
  for _, key in ipairs(keys) do
    if values[key] ~= nil and not given[key] and json.encode(values[key]) ~= json.encode(options[key] or false) then
      options[key] = values[key]
      local value = type(values[key]) == "string" and terminal.quoted(values[key], 60) or json.encode(values[key])
      table.insert(changed, ("--%s %s"):format(options._set.by_key[key][1], value))
    end
  end
  return changed
end

--- Replaces a run folder in `options.model` by its model, and takes over how the run prompted it.
---@param options table<string, any>
---@return rille.TrainedModel
function model.find(options)
  local found = trained.find(options.model)
  local inherited = model.inherit(options, found, PROMPT_KEYS)
  if inherited[1] then
    terminal.say("As in training: %s", table.concat(inherited, " "))
  end
  options.model = found.name
  return found
end

--- Raises if the weights cannot fit, and warns if the KV cache may not. On a GPU it sizes that, unless it is given.
---@param options table<string, any>
---@param outline rille.Model
---@param sequences integer
local function plan_memory(options, outline, sequences)
  local sizes = memory_plan.check(
    { options = options, layout = Layout.of(options) },
    { policy = outline },
    function(tried, _, is_most)
      local work = { first = 0, later = 0, scored = 0, sampled = 1, sequences = 1, cached = 1 }
      if is_most then
        local room = tried.cache_tokens or Cache.default_tokens(outline._network, tried.dtype, tried.device)
        work.sequences = sequences
        work.sampled = math.min(Scheduler.PREFILL_TOKENS, sequences * outline.max_length)
        work.cache_wanted = sequences * outline.max_length
        work.cache_limit = room
        work.cached = math.min(room / Cache.slot_tokens(outline._network, tried.dtype).full, work.cache_wanted)
      end
      return work
    end
  )
  options.cache_tokens = sizes.cache_tokens
end

--- Finds and loads `options.model`. All that can be refused is refused before the weights are fetched.
---@param options table<string, any> from `model.parse`
---@param sequences? integer the most that will run at once; 1 by default
---@return rille.Model
---@return rille.Tokenizer with --chat-template in place
function model.load(options, sequences)
  model.find(options)
  local outline, format = loading.outline(options)
  plan_memory(options, outline, sequences or 1)
  local request = { kind = "language", dtype = options.dtype, device = options.device, quantize = options.quantize }
  local loaded = models.load(options.model, request)
  loaded._tokenizer = format.tokenizer
  terminal.say("%s on %s", tostring(loaded), device.describe(loaded.device))
  return loaded, format.tokenizer
end

return model
