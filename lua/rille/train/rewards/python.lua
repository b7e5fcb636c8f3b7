--- A TRL reward function, which scores a whole batch in one call.
local Worker = require("rille.train.python.worker")
local async = require("rille.base.async")
local base64 = require("rille.base.digest").base64
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local launch = require("rille.base.launch")
local tables = require("rille.base.tables")
local time_limit = require("rille.base.async.time_limit")

local python = {}

--- A sample as python/rille_worker/rewards.py takes it; or nil, and why it cannot be scored.
---@alias rille.PythonShaper fun(sample: rille.ScoredSample): table?, string?

--- What one call of `Scorer:score` gives to each Python reward.
---@class rille.RewardBatch
---@field samples rille.ScoredSample[]
---@field options table<string, any> the recipe's
---@field rows? integer in the data that is trained on
---@field shape? rille.PythonShaper for samples that are not pictures
---@field prompt_of? fun(sample: rille.ScoredSample): rille.Prompt for those too

--- When so many prompts in a row get no answer, the fault is not in their samples.
local MOST_FAILED_PARTS = 3
local PLACES_NAMED = 8

---@param sample rille.FlowSample
---@return table
local function shape_picture(sample)
  local png = base64(require("rille.formats.image").png(sample.picture))
  return { row = sample.row, prompt = sample.prompt, png = png, ids = json.array() }
end

--- The fields of transformers' TrainerState that a run has.
---@param batch rille.RewardBatch
---@return table
local function trainer_state(batch)
  local options, done = batch.options, async._shared().steps_done or 0
  return {
    global_step = done,
    max_steps = options.steps or 0,
    epoch = batch.rows and done * options.batch_size / batch.rows,
    logging_steps = 1,
    eval_steps = options.eval_every,
    save_steps = options.save_every,
    is_world_process_zero = launch.rank() == 0,
    is_local_process_zero = launch.local_rank() == 0,
  }
end

--- The samples of each prompt.
---@param samples rille.ScoredSample[]
---@return rille.ScoredSample[][]
local function by_prompt(samples)
  local parts = {}
  for i, sample in ipairs(samples) do
    if i == 1 or sample.place ~= samples[i - 1].place then
      table.insert(parts, {})
    end
    table.insert(parts[#parts], sample)
  end
  return parts
end

--- One reward at work on one batch.
---@class rille.BatchScoring
---@field worker rille.PythonWorker
---@field target rille.PythonTarget
---@field batch rille.RewardBatch
---@field outcomes table<rille.ScoredSample, rille.BatchOutcome>

---@alias rille.BatchOutcome { value: number?, failure: rille.RewardFailure? }

--- Calls the function once. It has as long as these samples would have had with a Lua reward.
---@param self rille.BatchScoring
---@param samples rille.ScoredSample[]
---@return rille.PythonReply reply which is `lost` after a timeout too
---@return rille.ScoredSample[] sent
local function try(self, samples)
  local options, shaped, sent = self.batch.options, {}, {}
  local process = self.worker:process(self.target)
  for _, sample in ipairs(samples) do
    local input, cause = (self.batch.shape or shape_picture)(sample)
    if input then
      table.insert(shaped, input)
      table.insert(sent, sample)
    else
      self.outcomes[sample] = { failure = { kind = "unsendable", cause = ("cannot be called (%s)"):format(cause) } }
    end
  end
  if not sent[1] then
    return { result = { rewards = {}, metrics = {}, extra = {} } }, sent
  end
  local state = trainer_state(self.batch)
  local seconds = options.reward_timeout * math.ceil(#sent / options.reward_concurrency)
  local outcome = time_limit(seconds, function()
    return self.worker:call({
      handler = "rewards.call",
      arguments = { key = self.target.key, samples = shaped, state = state },
      lane = self.target.is_async and "loop" or "main",
      seed = Worker.seed(options.seed or 0, state.global_step, launch.rank(), shaped[1].ids),
      target = self.target,
      process = shaped[1].environment and process,
    })
  end)
  if not outcome then
    return { lost = ("it had %g s; see --reward-timeout"):format(seconds) }, sent
  elseif not outcome[1] then
    error(outcome[2], 0)
  end
  return outcome[2], sent
end

--- Raises the function's exception. To find the row that causes it, the function gets each prompt's samples alone.
---@param self rille.BatchScoring
---@param samples rille.ScoredSample[]
---@param failed rille.PythonReply
local function raise_with_row(self, samples, failed)
  local parts, places = by_prompt(samples), {}
  for i, part in ipairs(parts) do
    local is_cause = #parts == 1
    if not is_cause and failed.error ~= failed.summary then -- a result of the wrong form has no traceback
      local ok, reply = pcall(try, self, part)
      is_cause = ok and reply.error == failed.error
    end
    if is_cause then
      errors.raise("%s: %s failed: %s", part[1].place, self.target.title, failed.error)
    end
    places[i] = i <= PLACES_NAMED and part[1].place or nil
  end
  local more = #parts > #places and (" and %d more"):format(#parts - #places) or ""
  errors.raise("%s%s: %s failed: %s", table.concat(places, ", "), more, self.target.title, failed.error)
end

--- Keeps the rewards, and puts what the function has logged on the samples, with which it reaches the first rank.
---@param self rille.BatchScoring
---@param samples rille.ScoredSample[]
---@param result { rewards: any[], metrics: table<string, any>, extra: table<string, any[]> }
local function keep(self, samples, result)
  for i, sample in ipairs(samples) do
    self.outcomes[sample] = { value = tonumber(result.rewards[i]) }
    for name, value in pairs(result.metrics) do
      sample.metrics = tables.overlay(sample.metrics or {}, { [name] = tonumber(value) })
    end
    for name, values in pairs(result.extra) do
      sample.extra = tables.overlay(sample.extra or {}, { [name] = values[i] })
    end
  end
end

--- Gives why the function did not answer, if it did not.
---@param self rille.BatchScoring
---@param samples rille.ScoredSample[]
---@param tries integer
---@return string?
local function score(self, samples, tries)
  local reply, sent
  repeat
    reply, sent = try(self, samples)
    tries = tries - 1
  until tries == 0 or not reply.lost
  if reply.error then
    raise_with_row(self, sent, reply)
  elseif reply.result then
    keep(self, sent, reply.result)
  end
  return reply.lost
end

--- If the function keeps hanging or dying, it gets each prompt's samples alone, so one answer costs only its group.
---@param self rille.BatchScoring
local function score_batch(self)
  local samples = self.batch.samples
  local cause = score(self, samples, 1 + self.batch.options.reward_retries)
  if not cause then
    return
  end
  local parts, failed_in_a_row = by_prompt(samples), 0
  for _, part in ipairs(parts) do
    if #parts > 1 and failed_in_a_row < MOST_FAILED_PARTS then
      cause = score(self, part, 1)
    end
    failed_in_a_row = cause and failed_in_a_row + 1 or 0
    if cause then
      for _, sample in ipairs(part) do
        self.outcomes[sample] = { failure = { kind = "no answer", cause = ("gave no answer (%s)"):format(cause) } }
      end
    end
  end
end

---@param text string as in `rewards.py:name`
---@return rille.Reward
function python.reward(text)
  local worker = Worker.get()
  local target = worker:load("reward", text)
  return {
    name = text,
    label = target.name,
    is_async = target.is_async,
    score_batch = function(batch)
      local scoring = { worker = worker, target = target, batch = batch, outcomes = {} }
      score_batch(scoring)
      return scoring.outcomes
    end,
  }
end

return python
