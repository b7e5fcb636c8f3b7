--- Makes a text job from a recipe's options. The weights come last, since they may need a long download.
local ChatFormat = require("rille.formats.chat.format")
local Dataset = require("rille.tasks.text.data.dataset")
local Job = require("rille.tasks.text.job")
local Layout = require("rille.parallel.layout")
local Selection = require("rille.train.selection")
local check = require("rille.base.check")
local common = require("rille.train.loading")
local default_task = require("rille.tasks.text.data.default_task")
local device = require("rille.tensor.device")
local end_token = require("rille.tasks.text.load.end_token")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local models = require("rille.models")
local plan_memory = require("rille.tasks.text.load.memory")
local preferences = require("rille.tasks.text.data.preferences")
local preview = require("rille.tasks.text.data.preview")
local tables = require("rille.base.tables")
local teacher = require("rille.tasks.text.load.teacher")
local terminal = require("rille.base.terminal")
local tokenizers = require("rille.formats.tokenizer")

local loading = {}

--- What a job's rows become. `data/` has one for prompts, for examples and for preferences.
---@class rille.DataKind
---@field noun string for one of its items, in messages
---@field samples_per_row integer that the engine draws; 0 if each item brings its own `groups`
---@field encoder fun(rows: rille.Rows, format: rille.ChatFormat): (fun(row: table): any), rille.RowReader
---@field length_rule fun(max_length: integer): rille.LengthRule for an item's `ids`, in a model with that much room
---@field identify? fun(item: any, row: table): string what two equal rows share; their prompt by default
---@field collate fun(items: any[]): any[], integer? what `job:batch` gives for these items
---@field preview fun(item: any, format: rille.ChatFormat): string
---@field ends_to_learn fun(format: rille.ChatFormat, end_id: integer?): integer[] the model must learn one of these
---@field is_for_reward_model? boolean

--- What a recipe will do with its job, which decides the memory plan and the checks before the first step.
---@class rille.JobSettings
---@field trains? boolean a recipe that only samples sets it false, to skip the check that LoRA can learn to stop
---@field reference? boolean it calls `job:reference_logprobs`, so the plan counts that model
---@field critic? string the model that it gives to `rl.critic`
---@field minibatches? integer the parts into which it cuts a step's samples; 1 by default
---@field teacher? string a model to load as `job.teacher`, which must have the same tokenizer
---@field teacher_quantize? "int8" for that; as --quantize by default
---@field scored? boolean false for a job on prompts that needs no reward; any --reward then scores held-out rows alone

--- The rows to train on, and the held-out ones.
---@param options table<string, any>
---@param role? "held-out" that --data has, which picks its split
---@param as_pairs? boolean for the default task
---@return rille.RowSelection
---@return rille.RowSelection?
function loading.rows(options, role, as_pairs)
  local rows = options.data and common.rows(options.data, options, role) or default_task.training(as_pairs)
  local held_out = options.eval_data and common.rows(options.eval_data, options, "held-out")
  if not (options.data or held_out) then
    held_out = default_task.held_out(as_pairs)
  end
  return Selection.of(rows, held_out, options.where)
end

--- All of a language model but its weights, so that whatever is refused is refused before they are downloaded.
---@param options table<string, any>
---@param kind? "reward" in place of a language model
---@return rille.Model outline
---@return rille.ChatFormat
function loading.outline(options, kind)
  local outline = models._outline_config(options.model, kind or "language")
  local tokenizer = tokenizers.load(options.model)
  common.adopt_adapter(options, outline)
  if options.chat_template then
    tokenizer:_use_template(options.chat_template)
  end
  for _, flag in ipairs({ "chat-template", "chat-kwargs" }) do
    if options.chat == "off" and options[flag:gsub("-", "_")] then
      errors.usage("--%s does not go with --chat off", flag)
    end
  end
  if options.chat == "on" and not tokenizer:has_chat_template() then
    errors.usage("--chat on: %s has no chat template; give one with --chat-template", options.model)
  end
  for _, name in ipairs(json.keys(options.chat_kwargs or {})) do
    if not tokenizer:_template_mentions(name) then
      terminal.say('warning: --chat-kwargs sets "%s", which the chat template does not use', name)
    end
  end
  local format = ChatFormat.new(tokenizer, outline)
  local closing = format.frames.after_reply
  if options.chat_template and closing:find("%S") and not format:through_end(closing) then
    local text =
      "note: %s closes a turn with %s, which is no token of this model, so replies end with its own end token"
    terminal.say(text, options.chat_template, terminal.quoted(closing, 60))
  end
  return outline, format
end

--- Checks every row, and gives the job its data sets.
---@param job rille.Job
---@param training rille.RowSelection
---@param held_out? rille.RowSelection
---@param outline rille.Model
---@param format rille.ChatFormat
---@return integer? end_id with which their samples end
local function load_datasets(job, training, held_out, outline, format)
  local kind, readers = job._kind, {}
  local function encoder(rows)
    local encode, reader = kind.encoder(rows, format)
    readers[rows] = reader
    return function(row)
      local item = encode(row)
      outline:_check_ids(item.ids, "the " .. kind.noun)
      return item
    end
  end
  local rule = kind.length_rule(outline.max_length)
  job._dataset, job.held_out = Dataset.load(training, held_out, encoder, rule, kind.identify)
  local reader = readers[training.rows]
  if reader.has_final_answers and kind.samples_per_row > 0 then
    local text =
      'note: the last turn in "%s" is the answer, and is not shown; in a column "prompt" it would be continued'
    terminal.say(text, reader.dialogue.name)
  end
  if kind.is_for_reward_model then
    format.tokenizer:_settings()[preferences.READS_PLAIN_TEXT] = not reader.has_turns or nil
  end
  return reader:end_id()
end

--- The most tokens that a row and its reply have.
---@param job rille.Job
---@return integer
local function longest_sequence(job)
  local tokens = 1
  for _, dataset in ipairs({ job._dataset, job.held_out }) do
    tokens = math.max(tokens, #dataset:get(dataset.longest).ids)
  end
  return tokens + (job._kind.samples_per_row > 0 and job.options.max_new_tokens or 0)
end

---@param job rille.Job
---@param outline rille.Model
---@param format rille.ChatFormat
---@param end_id? integer
---@param trains boolean
local function load_model(job, outline, format, end_id, trains)
  local options = job.options
  local request = { dtype = options.dtype, device = options.device, lora = common.lora(options) }
  request.quantize = options.quantize
  request.max_length = longest_sequence(job)
  request.kind = outline.kind
  request.seed = options.seed
  job.model = job.layout:load_model(options.model, request)
  if options.episode and job.model.max_length < outline.max_length then
    local text =
      "note: episodes end at %d tokens; this model changes its rope for more only if --max-new-tokens needs it"
    terminal.say(text, job.model.max_length)
  end
  device.default(job.model.device) -- which is where a micro-batch's tensors go
  job.tokenizer = format.tokenizer
  job.model._tokenizer = job.tokenizer
  if job._kind.is_for_reward_model then
    local model = job.model --[[@as rille.RewardModel]]
    return model:_pad_as(job.tokenizer)
  end
  job.model._chat.defaults = { system = options.system, chat = options.chat, chat_kwargs = options.chat_kwargs }
  if options.lora and trains then
    end_token.check_learnable(job, format, job._kind.ends_to_learn(format, end_id))
  end
  end_token.record(job.model, format, end_id)
end

--- Checks the rows and plans the memory. The job has no model until `load_model`.
---@param options table<string, any>
---@param kind rille.DataKind
---@param training rille.RowSelection
---@param held_out? rille.RowSelection
---@param settings? rille.JobSettings
---@param reward_models? rille.FrozenModel[] for the memory plan
---@return rille.Job
---@return fun() load_model
function loading.plan(options, kind, training, held_out, settings, reward_models)
  local known = { "trains", "reference", "critic", "minibatches", "teacher", "teacher_quantize", "scored" }
  settings = check.options(settings, known, "load")
  local job = setmetatable({ options = options, layout = Layout.of(options), _kind = kind }, Job)
  local outline, format = loading.outline(options, kind.is_for_reward_model and "reward" or nil)
  if options.quantize and not options.lora and options.micro_tokens then
    errors.usage("--quantize freezes the model's weights, so training needs --lora RANK")
  end
  job.layout:_check_quantize(options.quantize)
  local end_id = load_datasets(job, training, held_out, outline, format)
  common.count_steps(options, job._dataset:count())
  local frozen = tables.extend({}, reward_models or {})
  local teaching = { dtype = options.dtype, device = options.device, kind = "language" }
  if settings.teacher then
    teaching.max_length = longest_sequence(job)
    teaching.quantize = settings.teacher_quantize or options.quantize
    local model = teacher.outline(settings.teacher, outline, format.tokenizer, teaching.max_length)
    table.insert(frozen, { use = "teacher", model = model, quantize = teaching.quantize })
  end
  job._engine_sizes = plan_memory(job, outline, settings, frozen)
  if options.preview then
    preview.show(job._dataset, job.held_out, kind.preview, format)
  end
  return job,
    function()
      load_model(job, outline, format, end_id, settings.trains ~= false)
      if settings.teacher then
        job.teacher = models.load(settings.teacher, teaching)
        job.model.max_length = math.min(job.model.max_length, job.teacher.max_length) -- at which an episode ends
      end
    end
end

--- A job on rows that bring their own answers, with its model loaded and introduced.
---@param options table<string, any>
---@param kind rille.DataKind
---@param training rille.RowSelection
---@param held_out? rille.RowSelection
---@param settings? rille.JobSettings
---@return rille.Job
function loading.on_examples(options, kind, training, held_out, settings)
  local job, finish = loading.plan(options, kind, training, held_out, settings)
  finish()
  job.examples = job._dataset
  local passes = options.steps * options.batch_size / job.examples:count()
  loading.introduce(job, ("; %d steps make %.3g passes"):format(options.steps, passes))
  return job
end

--- Says which model runs where, and on what data.
---@param job rille.Job
---@param more? string for the end of the line about the data
function loading.introduce(job, more)
  common.introduce(job)
  if job.teacher then
    terminal.say("The teacher is %s", tostring(job.teacher))
  end
  local name = job.options.data or "The default task"
  local evaluated = job.held_out and ("%d held out"):format(job.held_out:count()) or "no --eval-data"
  if job.held_out and (job.options.eval_size or math.huge) < job.held_out:count() then
    evaluated = ("%s (%d evaluated)"):format(evaluated, job.options.eval_size)
  end
  terminal.say("%s: %d %ss, %s%s", name, job._dataset:count(), job._kind.noun, evaluated, more or "")
end

return loading
