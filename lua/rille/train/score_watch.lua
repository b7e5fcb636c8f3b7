--- Fails a run that scores nothing: at its end, or sooner once it is clear that it never will. One score is enough for
--- the whole run, since a reward may judge only part of the data.
local errors = require("rille.base.errors")
local json = require("rille.base.json")

--- Training gives up after a pass over the data, kept within these many prompts. With fewer, a reward that judges only
--- some completions could be unlucky. More are not needed: they are shuffled, so a reward that judges one row in a
--- hundred misses all of them in one run out of 20,000.
local FEWEST_PROMPTS, MOST_PROMPTS = 64, 1000

---@class rille.ScoreWatch
---@field package run rille.Run
---@field package layout rille.Layout
---@field package trains boolean
---@field package prompts_left number before it gives up
---@field package has_scored boolean
---@field package saved { unscored: string? } in checkpoints: why nothing has been scored so far
local ScoreWatch = {}
ScoreWatch.__index = ScoreWatch

---@param samples rille.ScoredSample[]|rille.FlowSample[] none of which is scored
---@return string
local function cause_in(samples)
  for _, sample in ipairs(samples) do
    if sample.failure then
      return ("%s: %s"):format(sample.place, sample.failure)
    end
  end
  local rewards = samples[1].rewards or {}
  local names = json.keys(rewards)
  local subject = names[2] and "the rewards" or "the reward"
  local cause = table.concat({ subject, names[1] and table.concat(names, ", ") }, " ") .. " gave nil for each"
  if rewards.episode == nil then
    return cause .. "; a reward must return a number for the rows that it judges"
  end
  return cause .. "; --reward episode needs an --episode whose function returns a number"
end

--- Every rank knows all samples and comes to the same verdict. The first speaks, once it has written its logs.
---@param self rille.ScoreWatch
local function fail_if_due(self)
  local run, cause = self.run, self.saved.unscored
  if cause and (run.step == run.options.steps or self.prompts_left <= 0) then
    self.layout:on_first_rank(function()
      local which = self.trains and "training sample" or "sample"
      errors.raise("no %s was scored up to step %d: %s", which, run.step, cause)
    end)
  end
end

---@param run rille.Run that has just started
---@param job rille.Job|rille.FlowJob
---@param only_samples? boolean the run trains nothing, and may take the rows in order, so only its end is a verdict
---@return rille.ScoreWatch
function ScoreWatch.new(run, job, only_samples)
  local self = setmetatable({ run = run, layout = job.layout, saved = run._parts.unfinished }, ScoreWatch)
  self.trains = not only_samples and run.options.steps > 0
  self.prompts_left = math.huge
  if self.trains then
    self.prompts_left = math.max(FEWEST_PROMPTS, math.min(job.prompts:count(), MOST_PROMPTS))
  end
  self.has_scored = run.step > 0 and not self.saved.unscored
  fail_if_due(self)
  return self
end

--- Call it once the step is logged, so that the logs show what happened.
---@param samples rille.ScoredSample[]|rille.FlowSample[]
---@param prompts integer how many the step took from the data
function ScoreWatch:after_step(samples, prompts)
  for _, sample in ipairs(samples) do
    self.has_scored = self.has_scored or sample.reward ~= nil
  end
  if self.has_scored then
    self.saved.unscored = nil
  elseif samples[1] then
    self.saved.unscored = cause_in(samples)
  end
  self.prompts_left = self.prompts_left - prompts
  fail_if_due(self)
end

--- Held-out scores teach nothing, so they count only where nothing is trained.
---@param samples rille.ScoredSample[]|rille.FlowSample[]
function ScoreWatch:after_evaluation(samples)
  if not self.trains then
    self:after_step(samples, 0)
  end
end

return ScoreWatch
