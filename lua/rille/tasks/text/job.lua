--- A language model with its prompts and rewards, as a recipe's options describe them.
local Episodes = require("rille.tasks.text.rollout.episodes")
local Layout = require("rille.parallel.layout")
local Prompts = require("rille.tasks.text.data.dataset")
local RowReader = require("rille.tasks.text.data.row_reader")
local answers = require("rille.tasks.text.rewards.answers")
local autograd = require("rille.tensor.autograd")
local check = require("rille.base.check")
local default_task = require("rille.tasks.text.data.default_task")
local end_token = require("rille.tasks.text.load.end_token")
local errors = require("rille.base.errors")
local groups = require("rille.train.groups")
local json = require("rille.base.json")
local common = require("rille.train.loading")
local loading = require("rille.tasks.text.load")
local modelfile = require("rille.formats.chat.modelfile")
local plan_memory = require("rille.tasks.text.load.memory")
local preview = require("rille.tasks.text.data.preview")
local prompt_encoding = require("rille.tasks.text.data.prompts")
local rewards = require("rille.train.rewards")
local text_rewards = require("rille.tasks.text.rewards")
local rollout = require("rille.engine")
local sharing = require("rille.tasks.text.ranks")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")

--- A language model with its prompts and rewards.
---@class rille.Job
---@field model rille.Model
---@field layout rille.Layout
---@field tokenizer rille.Tokenizer
---@field engine rille.Engine
---@field prompts rille.Prompts
---@field held_out? rille.Prompts those of --eval-data
---@field options table<string, any>
---@field measures table<string, fun(sample: rille.ScoredSample): number> more figures for evaluations, by name
---@field package episodes? rille.Episodes
---@field package reference? rille.Model
---@field package rewards table<rille.Rows, rille.Reward[]>
---@field package scorer rille.Scorer
local Job = {}
Job.__index = Job

--- Whether all rewards only compare the reply with an answer.
---@param list rille.Reward[]
---@return boolean
local function all_compare(list)
  for _, reward in ipairs(list) do
    if not reward.expected then
      return false
    end
  end
  return true
end

--- What two equal rows of episodes share. A game's rows may all have one prompt, so the other columns count too.
---@param row table
---@return string
local function identify_game(_, row)
  local copy = tables.overlay({}, row)
  for _, key in ipairs({ "id", "idx", "index", "split" }) do
    copy[key] = nil
  end
  return json.encode(copy)
end

--- Checks every row, and sets the job's `prompts` and `held_out`.
---@param job rille.Job
---@param training rille.RowSelection
---@param held_out? rille.RowSelection
---@param outline rille.Model
---@param format rille.ChatFormat
---@return integer? end_id with which their samples end
local function load_prompts(job, training, held_out, outline, format)
  local options, readers = job.options, {}
  local limit = math.min(outline.max_length - options.max_new_tokens, options.max_prompt_tokens or math.huge)
  if limit < 1 then
    local text = "--max-new-tokens %d leaves no room for a prompt in the model's %d tokens"
    errors.usage(text, options.max_new_tokens, outline.max_length)
  end
  local function encoder(rows)
    readers[rows] = RowReader.new(rows, format, options, job.episodes and job.episodes.tools)
    readers[rows].shares_rows = job.episodes ~= nil or not all_compare(job.rewards[rows])
    local encode = prompt_encoding.encoder(readers[rows], rows, options)
    return function(row)
      local prompt = encode(row)
      outline:_check_ids(prompt.ids, "the prompt")
      rewards.check_row(job.rewards[rows], row)
      return prompt
    end
  end
  local advice = "lower --max-new-tokens, raise --max-prompt-tokens if set, or add --skip-long-prompts"
  local rule = { limit = limit, skip = options.skip_long_prompts, noun = "prompt", advice = advice }
  job.prompts, job.held_out = Prompts.load(training, held_out, encoder, rule, job.episodes and identify_game)
  local reader = readers[training.rows]
  if reader.has_final_answers then
    local text =
      'note: the last turn in "%s" is the answer, and is not shown; in a column "prompt" it would be continued'
    terminal.say(text, reader.dialogue.name)
  end
  return reader:end_id()
end

---@param job rille.Job
---@param format rille.ChatFormat
local function show_preview(job, format)
  preview.show(job.prompts, job.held_out, function(prompt)
    local text = preview.text(format, prompt.ids) .. "[[the model's reply]]"
    for _, reward in ipairs(job.rewards[prompt.rows]) do
      if reward.expected then
        local answer = answers.text(prompt.row, answers.field(prompt.rows, job.options.answer))
        text = ("%s\n(the reward %s compares it with %s)"):format(text, reward.name, terminal.quoted(answer, 1000))
      end
    end
    return text
  end)
end

--- Loads and checks what `rille.rl.OPTIONS` describes. The weights come last, since they may need a long download.
---@param options table<string, any> from `rille.run.options`
---@param settings? { trains: boolean? } a recipe that only samples sets it false
---@return rille.Job
function Job.load(options, settings)
  local trains = check.options(settings, { "trains" }, "rl.load").trains ~= false
  local job = setmetatable({ options = options, layout = Layout.of(options), rewards = {}, measures = {} }, Job)
  job.scorer = rewards.scorer(options, job.layout.size)
  job.episodes = options.episode and Episodes.load(options.episode, options.episode_timeout)
  local training, held_out = loading.data(options)
  if not (options.data or options.eval_data) then
    job.measures.lenient = default_task.lenient
  end
  if not options.reward[1] then
    options.reward = json.array({ answers.default_reward({ training, held_out }, options.answer) })
  end
  local rewards_for = rewards.load(text_rewards, options.reward, options.answer, options.reward_weights)
  for _, selection in ipairs({ training, held_out }) do
    job.rewards[selection.rows] = rewards_for(selection.rows)
  end

  local outline, format = loading.outline(options)
  local end_id = load_prompts(job, training, held_out, outline, format)
  common.count_steps(options, job.prompts:count())
  plan_memory(job, outline, job.prompts)
  if options.preview then
    show_preview(job, format)
  end

  job.model, job.tokenizer = loading.language_model(options), format.tokenizer
  job.model._tokenizer = job.tokenizer
  if trains and options.lora and not (options.ignore_eos or options.stop[1]) then
    end_token.check_learnable(job, format, format.stop_ids)
  end
  end_token.record(job.model, format, end_id)
  job.engine = rollout.new(job.model, job.tokenizer, {
    cache_tokens = options.cache_tokens,
    use_graph_capture = options.graph_capture ~= "off",
    keep_activations = options.keep_activations,
  })
  common.introduce(job)
  local evaluated = job.held_out and ("%d held out"):format(job.held_out:count()) or "no --eval-data"
  terminal.say("%s: %d prompts, %s", options.data or "The default task", job.prompts:count(), evaluated)
  return job
end

--- The prompts of a training step.
---@param step integer
---@return rille.Prompt[]
function Job:batch(step)
  return self.prompts:shuffled_batch(step, self.options.batch_size, self.options.seed)
end

--- A group of samples for each prompt, not yet scored. This rank draws them all.
---@param prompts rille.Prompt[]
---@param overrides rille.GenerateOptions what differs from the recipe's options, such as `step`
---@return rille.Group[]
function Job:sample(prompts, overrides)
  local options, ids, list = self.options, {}, {}
  local settings = { n = options.group_size }
  for _, key in ipairs({ "max_new_tokens", "temperature", "top_p", "top_k", "seed", "ignore_eos", "stop" }) do
    settings[key] = options[key]
  end
  tables.overlay(settings, overrides)
  for i, prompt in ipairs(prompts) do
    ids[i], list[i] = prompt.ids, { prompt = prompt.ids, samples = {}, rows = prompt.rows }
    list[i].row_number = prompt.row_number
  end
  local episodes, engine = self.episodes, self.engine
  for i, sample in ipairs(episodes and episodes:sample(engine, prompts, settings) or engine:generate(ids, settings)) do
    ---@cast sample rille.ScoredSample
    local index = math.ceil(i / settings.n)
    sample.prompt, sample.row, sample.place = prompts[index].text, prompts[index].row, prompts[index].place
    table.insert(list[index].samples, sample)
  end
  return list
end

--- Sets each sample's `reward` and `rewards`. The groups come from one data set. Calls from several tasks share one
--- limit.
---@param list rille.Group[]
function Job:score(list)
  if list[1] then
    self.scorer:score(self.rewards[list[1].rows], list)
  end
end

--- As `sample` and then `score`, with the prompts shared out among the ranks. Every rank gets all the groups.
---@param prompts rille.Prompt[] from one data set
---@param overrides rille.GenerateOptions
---@param run? rille.Run to time the two as its phases
---@return rille.Group[]
function Job:roll_out(prompts, overrides, run)
  local own, numbers, settings = {}, {}, tables.overlay({}, overrides)
  settings.keys = {}
  for number, prompt in ipairs(prompts) do
    if sharing.is_own(self.layout, number) then
      own[#own + 1], numbers[#own + 1] = prompt, number
      settings.keys[#own] = overrides.keys and overrides.keys[number] or number
    end
  end
  local function phase(name)
    return run and run:phase(name)
  end
  phase("rollout")
  return sharing.gather_groups(self, prompts[1] and prompts[1].rows, function()
    local list, by_number = self:sample(own, settings), {}
    phase("reward")
    self:score(list)
    phase("rollout") -- which the other ranks may not have ended
    for i, group in ipairs(list) do
      by_number[numbers[i]] = group
    end
    return by_number
  end)
end

--- This rank's part of the samples, in micro-batches of --micro-tokens. Run them with `layout:each`.
---@param list rille.Group[]
---@param wanted? fun(sample: rille.ScoredSample): boolean which samples to take; all by default
---@return rille.MicroBatch[]
function Job:micro_batches(list, wanted)
  return sharing.micro_batches(self.layout, list, self.options.micro_tokens, wanted)
end

--- Gives every rank the fields that each has set on the samples of its own micro-batches.
---@param list rille.Group[]
---@param batches rille.MicroBatch[] from `job:micro_batches(list)`
---@param fields string[]
function Job:exchange(list, batches, fields)
  sharing.exchange(self.layout, groups.samples(list), batches, fields)
end

--- The starting model's log-probs, with no gradient: under LoRA the policy's as it was loaded, or else a second copy's.
---@param list rille.ScoringGroup[]
---@param scoring? rille.ScoringOptions of which the temperature counts
---@return rille.Tensor
function Job:reference_logprobs(list, scoring)
  local options = self.options
  self.reference = self.reference
    or options.lora and self.model
    or self.layout:load_model(options.model, { dtype = options.dtype, device = options.device })
  local settings = { temperature = scoring and scoring.temperature, adapter = "initial" }
  return (autograd.no_grad(self.reference.completion_logprobs, self.reference, list, settings))
end

--- Writes the model and its tokenizer, as transformers loads them. LoRA is merged, and also in adapter/.
---@param folder string
function Job:save(folder)
  self.layout:on_first_rank(function()
    self.tokenizer:save(folder)
    self.model:save(folder)
    modelfile.write(folder, self.model, self.tokenizer, self.options)
    if self.options.lora then
      self.model:save_adapter(folder .. "/adapter")
      self.model:_save_text_files(folder .. "/adapter")
    end
  end)
end

return Job
