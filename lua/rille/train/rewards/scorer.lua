--- Scores samples side by side, and decides what failures mean. One scorer serves all of a job's callers, so they share
--- its limit.
local Slots = require("rille.train.rewards.slots")
local async = require("rille.base.async")
local attempt = require("rille.train.rewards.attempt")
local errors = require("rille.base.errors")
local samples_of = require("rille.train.groups").samples
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")

local FIRST_PAUSE, LONGEST_PAUSE = 0.25, 30

---@class rille.Scorer
---@field package options table<string, any>
---@field package slots rille.Slots
---@field package timeout number
---@field package retries integer
---@field package failure_limit integer
---@field package failures_in_a_row integer
---@field package has_answered table<rille.Reward, boolean>
---@field package warned table<string, boolean>
local Scorer = {}
Scorer.__index = Scorer

---@param options table<string, any> a recipe's
---@param ranks? integer that share out its limits
---@return rille.Scorer
function Scorer.new(options, ranks)
  local failure_limit = options.reward_failures or 2 * options.batch_size * options.group_size
  return setmetatable({
    options = options,
    slots = Slots.new(math.max(1, math.floor(options.reward_concurrency / (ranks or 1)))),
    timeout = options.reward_timeout,
    retries = options.reward_retries,
    failure_limit = math.ceil(failure_limit / (ranks or 1)),
    failures_in_a_row = 0,
    has_answered = {},
    warned = {},
  }, Scorer)
end

--- The slot is held through the pauses, which takes load off a server that struggles.
---@param self rille.Scorer
---@param reward rille.Reward
---@param sample rille.ScoredSample
---@return number?
---@return rille.RewardFailure? failure of the last try
local function ask(self, reward, sample)
  local value, failure = attempt(reward, sample, self.timeout)
  for retry = 1, self.retries do
    if not failure or failure.is_final then
      break
    end
    async.sleep(math.min(FIRST_PAUSE * 2 ^ (retry - 1), LONGEST_PAUSE))
    value, failure = attempt(reward, sample, self.timeout)
  end
  return value, failure
end

---@param sample rille.ScoredSample
---@param message string
local function warn(sample, message)
  terminal.alert("warning: %s: %s; such samples stay unscored, and count in reward_failures", sample.place, message)
end

---@param self rille.Scorer
---@param reward rille.Reward
---@param sample rille.ScoredSample
---@param failure rille.RewardFailure
---@return string message
local function report(self, reward, sample, failure)
  local message, kind = ("the reward %s %s"):format(reward.name, failure.cause), reward.name .. failure.kind
  if failure.suggests_wrong_url and not self.has_answered[reward] then
    errors.raise("%s; check the URL, and that its server has started", message)
  elseif not self.warned[kind] then
    self.warned[kind] = true
    warn(sample, message)
  end
  return message
end

--- Adds the weighted rewards in their order. One failure voids the sum: without that term, the sample would rank above
--- or below its group for no reason of its own. The other rewards still count in their own means.
---@param self rille.Scorer
---@param list rille.Reward[]
---@param sample rille.ScoredSample
---@param known fun(reward: rille.Reward): number?, rille.RewardFailure? what was computed for all samples at once
---@return { reward: number?, rewards: table<string, number|false>, failure: string? }
local function add_up(self, list, sample, known)
  local values, sum, first_failure = {}, nil, nil
  for _, reward in ipairs(list) do
    local value, failure = known(reward)
    if not value and reward.score then
      value, failure = ask(self, reward, sample)
    end
    if failure then
      local message = report(self, reward, sample, failure)
      first_failure = first_failure or message
    else
      self.has_answered[reward] = true
    end
    if value then
      sum = (sum or 0) + reward.weight * value
    end
    values[reward.label] = value or false
  end
  if first_failure then
    return { rewards = values, failure = first_failure }
  end
  return { rewards = values, reward = sum }
end

--- An episode whose tool hung is not the model's answer, so no reward sees it.
---@param self rille.Scorer
---@param list rille.Reward[]
---@param sample rille.ScoredSample
---@return { rewards: table<string, false>, failure: string }
local function leave_unscored(self, list, sample)
  if not self.warned.episode then
    self.warned.episode = true
    warn(sample, sample.timed_out)
  end
  local values = {}
  for _, reward in ipairs(list) do
    values[reward.label] = false
  end
  return { rewards = values, failure = sample.timed_out }
end

---@param self rille.Scorer
---@param failure? string
local function count(self, failure)
  self.failures_in_a_row = failure and self.failures_in_a_row + 1 or 0
  if self.failures_in_a_row >= self.failure_limit then
    local text = "%d samples in a row could not be scored (--reward-failures); for the last, %s"
    errors.raise(text, self.failures_in_a_row, failure)
  end
end

--- The outcomes of the rewards that take a batch. As in TRL, plain ones come first, and then async ones together.
---@param list rille.Reward[]
---@param batch rille.RewardBatch
---@return table<rille.Reward, table<rille.ScoredSample, rille.BatchOutcome>>
local function score_batches(list, batch)
  local outcomes, concurrent = {}, {}
  local function score(reward)
    outcomes[reward] = reward.score_batch(batch)
  end
  for _, reward in ipairs(list) do
    if reward.is_async then
      table.insert(concurrent, reward)
    elseif reward.score_batch then
      score(reward)
    end
  end
  async.map(concurrent, score)
  return outcomes
end

--- Sets each sample's `rewards`, and its `reward` or its `failure`. An error, or the caller's cancellation, cancels
--- what is left.
---@param list rille.Reward[]
---@param groups { samples: rille.ScoredSample[]|rille.FlowSample[] }[]
---@param about? { rows: integer?, shape: rille.PythonShaper?, prompt_of: function? } as in `rille.RewardBatch`
function Scorer:score(list, groups, about)
  local samples = samples_of(groups)
  local batch = tables.overlay({ samples = {}, options = self.options }, about)
  for _, sample in ipairs(samples) do
    if not sample.timed_out then
      table.insert(batch.samples, sample)
    end
  end
  local from_batches = score_batches(list, batch)
  local outcomes, counted, batched = {}, 0, {}
  for _, reward in ipairs(list) do
    batched[reward] = reward.score_all and reward.score_all(samples, groups) or {}
  end
  async.map(samples, function(sample, i)
    outcomes[i] = sample.timed_out and leave_unscored(self, list, sample)
      or self.slots:with(add_up, self, list, sample, function(reward)
        local outcome = from_batches[reward] and from_batches[reward][sample] or { value = batched[reward][i] }
        return outcome.value, outcome.failure
      end)
    -- In the samples' order, not the replies': failures take longest, so a few would otherwise all come in a row.
    while outcomes[counted + 1] do
      counted = counted + 1
      local scored, outcome = samples[counted], outcomes[counted]
      scored.reward, scored.rewards, scored.failure = outcome.reward, outcome.rewards, outcome.failure
      count(self, outcome.failure)
    end
  end)
end

return Scorer
