--- The one job of all text recipes. `load/` makes it, and what its rows become is plugged in as a `rille.DataKind`.
local autograd = require("rille.tensor.autograd")
local groups = require("rille.train.groups")
local modelfile = require("rille.formats.chat.modelfile")
local ranks = require("rille.tasks.text.ranks")
local tables = require("rille.base.tables")
local text_options = require("rille.tasks.text.options")
local try_rollout = require("rille.train.try_rollout")
local units = require("rille.tasks.text.training.units")

--- A model with its data: prompts to answer, from `rl.load`; examples to imitate, from `sft.load`; or answers that are
--- judged, from `preferences.load`.
---@class rille.Job
---@field model rille.Model or a `RewardModel`, if `preferences.load` was asked for one
---@field teacher? rille.Model if its settings name one
---@field layout rille.Layout
---@field tokenizer rille.Tokenizer
---@field engine rille.Engine of a job on prompts
---@field prompts rille.Prompts of a job on prompts
---@field examples? rille.Prompts of a job on examples or preferences
---@field held_out? rille.Prompts those of --eval-data
---@field options table<string, any>
---@field _kind rille.DataKind
---@field _dataset rille.Prompts to train on, whatever its kind
---@field _engine_sizes rille.EngineSizes
---@field _rewards? rille.TextRewards
---@field _episodes? rille.Episodes
---@field package reference? rille.Model
local Job = {}
Job.__index = Job

local SAMPLING = { "max_new_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "ignore_eos", "stop" }

--- The data of a training step: its prompts; or its examples as groups, and the count of their trained tokens.
---@param step integer
---@return any[] batch
---@return integer? tokens
function Job:batch(step)
  return self._kind.collate(self._dataset:shuffled_batch(step, self.options.batch_size, self.options.seed))
end

--- As `batch`, for the held-out rows, or --eval-size of them, evenly spread.
---@return any[] batch
---@return integer? tokens
function Job:held_out_batch()
  local held_out = assert(self.held_out, "held_out_batch: the job has no held-out rows")
  return self._kind.collate(held_out:at(tables.evenly_spaced(held_out:count(), self.options.eval_size)))
end

--- A group of samples for each prompt, not yet scored. This rank draws them all.
---@param prompts rille.Prompt[]
---@param overrides rille.GenerateOptions what differs from the recipe's options, such as `step`
---@return rille.Group[]
function Job:sample(prompts, overrides)
  local settings = { n = self.options.group_size }
  for _, key in ipairs(SAMPLING) do
    settings[key] = self.options[key]
  end
  tables.overlay(settings, overrides)
  local ids, list = {}, {}
  for i, prompt in ipairs(prompts) do
    ids[i] = prompt.ids
    list[i] = { prompt = prompt.ids, samples = {}, rows = prompt.rows, row_number = prompt.row_number }
  end
  local samples, starts
  if self._episodes then
    samples, starts = self._episodes:sample(self.engine, prompts, settings)
  else
    samples = self.engine:generate(ids, settings)
  end
  for i, sample in ipairs(samples) do
    local index = math.ceil(i / settings.n)
    local prompt = prompts[index]
    list[index].prompt = starts and starts[index] or prompt.ids
    tables.overlay(sample, { prompt = prompt.text, row = prompt.row, place = prompt.place })
    sample.tools = prompt.conversation and prompt.conversation:tools()
    table.insert(list[index].samples, sample)
  end
  return list
end

--- Sets each sample's `reward` and `rewards`. The groups come from one data set. Calls from several tasks share one
--- limit.
---@param list rille.Group[]
function Job:score(list)
  if self._rewards and list[1] then
    self._rewards:score(list, self)
  end
end

--- This rank's part of `roll_out`.
---@param job rille.Job
---@param prompts rille.Prompt[]
---@param overrides rille.GenerateOptions
---@param run? rille.Run
---@return table<integer, rille.Group> by the position of the prompt
local function sample_and_score(job, prompts, overrides, run)
  local own, positions, keys = {}, {}, {}
  for position, prompt in ipairs(prompts) do
    if ranks.is_own(job.layout, position) then
      table.insert(own, prompt)
      table.insert(positions, position)
      table.insert(keys, overrides.keys and overrides.keys[position] or position)
    end
  end
  local settings = tables.overlay({}, overrides)
  settings.keys = keys
  local list = job:sample(own, settings)
  if run then
    run:phase("reward")
  end
  job:score(list)
  if run then
    run:phase("rollout") -- which the other ranks may not have ended
  end
  local by_position = {}
  for i, group in ipairs(list) do
    by_position[positions[i]] = group
  end
  return by_position
end

--- As `sample` and then `score`, with the prompts shared out among the ranks. Every rank gets all the groups.
---@param prompts rille.Prompt[] from one data set
---@param overrides rille.GenerateOptions
---@param run? rille.Run to time the two as its phases
---@return rille.Group[]
function Job:roll_out(prompts, overrides, run)
  if run then
    run:phase("rollout")
  end
  local release_weights = self.engine:_gather_weights()
  local ok, own = try_rollout(sample_and_score, self, prompts, overrides, run)
  release_weights()
  return ranks.gather_groups(self.layout, prompts[1] and prompts[1].rows, ok, own)
end

--- This rank's part of the samples, in micro-batches of --micro-tokens, or of 2048 tokens if the recipe lacks that
--- option. Run them with `layout:each`.
---@param list rille.Group[]
---@param wanted? fun(sample: rille.ScoredSample): boolean which samples to take; all by default
---@return rille.MicroBatch[]
function Job:micro_batches(list, wanted)
  local max_tokens = self.options.micro_tokens or text_options.DEFAULT_MICRO_TOKENS
  return ranks.micro_batches(self.layout, units.of(list, wanted), max_tokens)
end

--- Gives every rank the fields that each has set on the samples of its own micro-batches.
---@param list rille.Group[]
---@param batches rille.MicroBatch[] from `job:micro_batches(list)`
---@param fields string[]
function Job:exchange(list, batches, fields)
  ranks.exchange(self.layout, groups.samples(list), batches, fields)
end

--- The starting model's log-probs, with no gradient: under LoRA the policy's as it was loaded, or else a second copy's.
---@param list rille.ScoringGroup[]
---@param scoring? rille.ScoringOptions of which the temperature counts
---@return rille.Tensor
function Job:reference_logprobs(list, scoring)
  local options = self.options
  if not self.reference then
    self.reference = options.lora and self.model or self.model._pass:load_alike(options.model)
  end
  local settings = { temperature = scoring and scoring.temperature, adapter = "initial" }
  return (autograd.no_grad(self.reference.completion_logprobs, self.reference, list, settings))
end

--- Writes the model and its tokenizer, as transformers loads them. LoRA is merged, and also in adapter/.
---@param folder string
function Job:save(folder)
  self.layout:on_first_rank(function()
    self.tokenizer:save(folder)
    self.model:save(folder)
    if self.model.kind == "language" then
      modelfile.write(folder, self.model, self.tokenizer, self.options)
    end
    if self.options.lora then
      self.model:save_adapter(folder .. "/adapter")
      self.model:_save_text_files(folder .. "/adapter")
    end
  end)
end

return Job
