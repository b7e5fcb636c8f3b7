--- A language model with its prompts and rewards, as a recipe's options describe them.
local Episodes = require("rille.rl.episodes")
local Layout = require("rille.dist.layout")
local Prompts = require("rille.rl.prompt_set")
local autograd = require("rille.autograd")
local default_task = require("rille.rl.default_task")
local errors = require("rille.errors")
local groups = require("rille.rl.groups")
local loading = require("rille.rl.loading")
local rewards = require("rille.rl.rewards")
local rollout = require("rille.rollout")
local sharing = require("rille.rl.sharing")
local tables = require("rille.tables")
local terminal = require("rille.terminal")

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

---@param job rille.Job
---@param rows rille.Rows
---@return rille.Prompts
local function prompts_of(job, rows)
  local options = job.options
  local limit = math.min(job.model.max_length - options.max_new_tokens, options.max_prompt_tokens or math.huge)
  if limit < 1 then
    errors.usage(
      "--max-new-tokens %d leaves no room for a prompt in the model's %d tokens",
      options.max_new_tokens,
      job.model.max_length
    )
  end
  return Prompts.new(rows, job.tokenizer, options, limit, function(row)
    rewards.check_row(job.rewards[rows], row)
  end, job.episodes and job.episodes.tools)
end

--- Loads and checks what `rille.rl.OPTIONS` describes. The data and the rewards come first, since the model may need a
--- long download.
---@param options table<string, any> from `rille.run.options`
---@return rille.Job
function Job.load(options)
  local job = setmetatable({ options = options, layout = Layout.of(options), rewards = {}, measures = {} }, Job)
  job.scorer = rewards.scorer(options, job.layout.size)
  local rewards_for = rewards.load(options.reward, options.answer, options.reward_weights)
  job.episodes = options.episode and Episodes.load(options.episode)
  local rows, held_out = loading.data(options)
  if not (options.data or options.eval_data) then
    job.measures.lenient = default_task.lenient
  end
  for _, each in ipairs({ rows, held_out }) do
    job.rewards[each] = rewards_for(each)
  end

  job.model, job.tokenizer = loading.language_model(options)
  job.engine = rollout.new(job.model, job.tokenizer, {
    cache_tokens = options.cache_tokens,
    use_graph_capture = options.graph_capture ~= "off",
    keep_activations = options.keep_activations,
  })
  job.prompts, job.held_out = prompts_of(job, rows), held_out and prompts_of(job, held_out)
  loading.introduce(job)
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

--- The starting model's log-probs, with no gradient: the policy's with LoRA off, or else a second copy's.
---@param list rille.ScoringGroup[]
---@param scoring? rille.ScoringOptions of which the temperature counts
---@return rille.Tensor
function Job:reference_logprobs(list, scoring)
  local options = self.options
  self.reference = self.reference
    or options.lora and self.model
    or self.layout:load_model(options.model, { dtype = options.dtype, device = options.device })
  local settings = { temperature = scoring and scoring.temperature, adapter = false }
  return (autograd.no_grad(self.reference.completion_logprobs, self.reference, list, settings))
end

--- Writes the model and its tokenizer, as transformers loads them. LoRA is merged, and also in adapter/.
---@param folder string
function Job:save(folder)
  self.layout:on_first_rank(function()
    self.tokenizer:save(folder)
    self.model:save(folder)
    if self.options.lora then
      self.model:save_adapter(folder .. "/adapter")
    end
  end)
end

return Job
