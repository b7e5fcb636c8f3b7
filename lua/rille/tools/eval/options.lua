--- The options of `rille eval`, and those that each model takes from its run.
local built_in = require("rille.train.run.built_in")
local config = require("rille.train.run.config")
local declared = require("rille.base.options")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local inputs = require("rille.train.run.inputs")
local json = require("rille.base.json")
local model = require("rille.tools.cli.model")
local origin = require("rille.formats.hub.origin")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")
local text_options = require("rille.tasks.text.options")
local trained = require("rille.tools.cli.trained")

local eval_options = {}

--- Training evaluates so many prompts at once. Episodes' keys and the batch that a reward sees follow from that.
local SAMPLES_AT_ONCE = 256

---@type rille.Option[]
local OWN = {
  { "data", "string", nil, "The rows to score on: whatever a recipe's --eval-data takes" },
  { "samples", "integer", 1, "Answers to each row, for pass@k", min = 1, max = 2 ^ 16 },
  { "temperature", "number", nil, "0 is greedy [0 for one sample, and 1 for more]", min = 0 },
  { "seed", "integer", 1, "Decides every sample" },
  { "pass-score", "number", 1, "An answer passes if the first --reward gives it this or more" },
  { "eval-size", "integer", nil, "Score this many of the rows, evenly spread [all]", min = 1 },
  { "show", "integer", 3, "How many of the rows that changed are shown, each way", min = 0 },
  { "out", "string", nil, "A folder for summary.json and samples.jsonl [nothing is saved]" },
  { "config", "string", nil, "A recipe's config file or a run's config.json, for its task; flags win" },
}

local REPLACED = {
  { "reward-failures", "integer", 64, "Stop when this many samples in a row fail", min = 1 },
}

--- The options of recipes that have no meaning here.
local OF_TRAINING = tables.set("model lora lora-alpha eval-data batch-size group-size")

---@return rille.Option[]
local function all_options()
  local list, is_taken = tables.extend({}, OWN), tables.set(tables.pluck(OWN, 1))
  tables.overlay(is_taken, tables.set(tables.pluck(model.OPTIONS, 1)))
  for _, option in ipairs(text_options.PROMPTS) do
    if not (is_taken[option[1]] or OF_TRAINING[option[1]]) then
      table.insert(list, option)
    end
  end
  return tables.extend(list, REPLACED)
end

--- What a config file says for training, and not for the task.
local NOT_FROM_CONFIG = tables.set("out config temperature top_p top_k min_p threads device quantize preview")

--- Lays --config under the flags. Its held-out rows are the data.
---@param options table<string, any>
local function apply_config(options)
  local set, given = options._set, options._run.flags
  local record = errors.as_usage(declared.read_file, options.config)
  local known = declared.declare(built_in.options(), set.all)
  if type(record) == "table" and record.format_version ~= nil then -- a run's, whose recipe may have other options too
    local picked = { eval_data = record.eval_data }
    for key in pairs(set.by_key) do
      picked[key] = record[key]
    end
    inputs.locate(config.describe("eval", known, {}).files, picked, tables.overlay({ _inputs = {} }, record), {
      out = options.config:match("^(.*)/") or ".",
    })
    record = picked
  end
  local values = known:from_table(record, options.config)
  if not (given.data or values.eval_data) and values.data then
    errors.usage("%s names only the rows to train on; give those to score on with --data", options.config)
  end
  values.data = values.eval_data
  local used = {}
  for key in pairs(set.by_key) do
    if not (given[key] or NOT_FROM_CONFIG[key] or key == "reward_weights" and given.reward) then
      used[key] = values[key]
    end
  end
  for key, value in pairs(used) do
    options[key], given[key] = value, true
  end
  config.check_whole(set, used, {}, options.config)
end

---@param arguments string[]
---@return table<string, any>
function eval_options.parse(arguments)
  if tables.contains(arguments, "--eval-data") then
    errors.usage("eval takes the rows to score on as --data")
  end
  local description = "Scores models side by side, on the same rows and random streams."
  local options =
    model.parse(arguments, { name = "eval", description = description, options = all_options(), takes_several = true })
  if options.config then
    apply_config(options)
  end
  local flags = options._run.flags
  local is_sampled = options.samples > 1 or flags.top_p or flags.top_k or flags.min_p
  options.temperature = options.temperature or is_sampled and 1 or 0
  if not options.data then
    errors.usage("eval needs --data, the rows to score on")
  elseif options.samples > 1 and options.temperature == 0 and not options.episode then
    errors.usage("--samples %d at --temperature 0 would all be the same; leave out one of the two", options.samples)
  end
  options.group_size = options.samples
  options.batch_size = math.ceil(SAMPLES_AT_ONCE / options.samples)
  return options
end

--- How a run put its task, which any model can follow; and what suits only the model that it started from.
local TASK_KEYS = { "system", "template", "max_new_tokens", "stop", "ignore_eos" }
local MODEL_KEYS = { "chat", "chat_kwargs", "dtype" }

--- Whether the run started from this model.
---@param name string
---@param found rille.TrainedModel
---@return boolean
local function is_start_of(name, found)
  local start, path = assert(found.record).model, fs.real_path(name)
  if type(start) ~= "string" or start == name then
    return start == name
  end
  return tables.any(origin.starting_folders(found.record, origin.absolute(assert(found.run))), function(folder)
    return path and path == fs.real_path(start:find("^/") and start or folder .. "/" .. start)
  end)
end

--- Training scores an adapter beside its base, and merging the two rounds the weights. So a run folder stands for its
--- adapter, if the base is still there.
---@param name string
---@param found rille.TrainedModel
---@return string
local function as_trained(name, found)
  local adapter = found.name .. "/adapter"
  if not (found.run and fs.kind(adapter .. "/" .. origin.ADAPTER_CONFIG)) then
    return found.name
  elseif found.run == name:gsub("(.)/+$", "%1") and errors.attempt(origin.of, adapter) then
    return adapter
  end
  terminal.say("note: %s is merged, which rounds its weights; training scored %s", found.name, adapter)
  return found.name
end

--- What one model is loaded and prompted with.
---@param options table<string, any>
---@param name string
---@param first_run? { found: rille.TrainedModel, options: table<string, any> } whose task a model of no run follows
---@return table<string, any>
local function options_of(options, name, first_run)
  local own, found = tables.overlay({}, options), trained.find(name)
  own.model = as_trained(name, found)
  local keys, source = tables.extend({}, TASK_KEYS), first_run and first_run.found or found
  if found.run then
    tables.extend(keys, MODEL_KEYS)
    if fs.kind(own.model .. "/" .. origin.ADAPTER_CONFIG) then
      table.insert(keys, "quantize")
    end
  elseif first_run and is_start_of(name, source) then
    tables.extend(keys, MODEL_KEYS)
    keys[#keys + 1] = first_run.options.quantize and "quantize" or nil
    local template = source.name .. "/chat_template.jinja"
    local had_own = type(assert(source.record).chat_template) == "string" and fs.kind(template)
    if had_own and options.run_settings == "on" and options.chat ~= "off" then
      own.chat_template = own.chat_template or template
    end
  end
  local inherited = model.inherit(own, source, keys)
  if own.chat_template ~= options.chat_template then
    table.insert(inherited, "--chat-template " .. own.chat_template)
  end
  if inherited[1] then
    terminal.say(
      "%s, as in training%s: %s",
      name,
      found.run and "" or " of " .. source.run,
      table.concat(inherited, " ")
    )
  end
  return own
end

--- The scoring is one for all models. It takes --answer and --seed from the first run, but none of its code.
---@param options table<string, any>
---@param found rille.TrainedModel
local function follow_scoring(options, found)
  local record, given = assert(found.record), options._run.flags
  if record.reward and record.answer ~= "answer" and model.inherit(options, found, { "answer" })[1] then
    terminal.say("As in training: --answer %s", options.answer)
  end
  if options.episode and model.inherit(options, found, { "seed" })[1] then -- which an episode may draw from
    terminal.say("As in training: --seed %d", options.seed)
  end
  local lacks_episode = type(record.episode) == "string" and not given.episode
  if lacks_episode or json.is_array(record.reward) and not given.reward then
    local text = "note: no --%s is given, though %s had one; --config %s/config.json scores as that run did"
    terminal.say(text, lacks_episode and "episode" or "reward", found.run, found.run)
  end
end

--- The options of each model. A run's model is prompted as in training, and any other as in the first of the runs.
---@param options table<string, any>
---@return table<string, any>[]
function eval_options.for_models(options)
  local list, first_run = {}, nil
  for i, name in ipairs(options.models) do
    local found = trained.find(name)
    if found.run and not first_run then
      follow_scoring(options, found)
    end
    if found.run then
      list[i] = options_of(options, name)
      first_run = first_run or { found = found, options = list[i] }
    end
  end
  for i, name in ipairs(options.models) do
    list[i] = list[i] or options_of(options, name, first_run)
  end
  return list
end

return eval_options
