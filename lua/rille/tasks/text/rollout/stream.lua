--- The stream of sampled and scored groups that a recipe trains on. Each prompt is a task, so the engine works on while
--- rewards wait, and with --max-staleness the tasks run ahead of training. Prompts have numbers that count through the
--- whole run, and a number alone decides the row and the random streams.
local Barrier = require("rille.tasks.text.rollout.score_barrier")
local async = require("rille.base.async")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local groups = require("rille.train.groups")
local json = require("rille.base.json")
local ranks = require("rille.tasks.text.ranks")
local tables = require("rille.base.tables")
local try_rollout = require("rille.train.try_rollout")

--- The stream of groups that a recipe trains on.
---@class rille.Rollouts
---@field state { passed_over: integer[] } for checkpoints: prompts not yet trained on, though a later one is
---@field package job rille.Job
---@field package started? integer the highest number that has a task, on any rank
---@field package untrained integer[] the numbers up to that which no step has taken, in order
---@field package postponed integer[] more of them, from a checkpoint, for which --max-staleness has no room yet
---@field package tasks table<integer, rille.Task> by number, until their group is taken
---@field package finished table<integer, rille.Group> by number
---@field package barriers table<integer, rille.ScoreBarrier> by step, if a reward must see whole batches
---@field package sampling integer tasks that wait for the engine
---@field package failure? { error: any }
---@field package wake? function
local Rollouts = {}
Rollouts.__index = Rollouts

--- Makes the stream of sampled and scored groups. Give its `state` to `rille.run.start` as an extra.
---@param job rille.Job
---@return rille.Rollouts
function Rollouts.new(job)
  if job.options.dynamic_sampling and job.options.group_size < 2 then
    errors.usage("--dynamic-sampling needs a --group-size of 2 or more, or every group has equal rewards")
  end
  local queues = { untrained = {}, postponed = {}, tasks = {}, finished = {}, barriers = {} }
  return setmetatable(tables.overlay({ job = job, state = { passed_over = {} }, sampling = 0 }, queues), Rollouts)
end

---@param self rille.Rollouts
local function notify(self)
  if self.wake then
    self.wake()
  end
end

--- A redraw takes its row from a shuffle of its own, so it does not depend on which other groups were redrawn, or when.
---@param self rille.Rollouts
---@param number integer
---@param redraw integer
---@return rille.Group
local function sample_and_score(self, number, redraw)
  local job, size = self.job, self.job.options.batch_size
  local prompt = job.prompts:shuffled(number, job.options.seed, redraw)
  local key = (number - 1) % size + 1 + redraw * size
  local list = job:sample({ prompt }, { step = math.ceil(number / size), keys = { key } })
  self.sampling = self.sampling - 1
  notify(self)
  local barrier = self.barriers[math.ceil(number / size)]
  if barrier then
    barrier:score(number, list[1])
  else
    job:score(list)
  end
  return list[1]
end

--- A prompt's task. Under dynamic sampling, a group of equal rewards gives way to another prompt's.
---@param self rille.Rollouts
---@param number integer
local function produce(self, number)
  local options, discarded = self.job.options, {}
  local group = sample_and_score(self, number, 0)
  while options.dynamic_sampling and #discarded < options.max_redraws and groups.has_equal_rewards(group) do
    table.insert(discarded, group)
    self.sampling = self.sampling + 1
    notify(self)
    group = sample_and_score(self, number, #discarded)
  end
  if options.dynamic_sampling then
    group.discarded = discarded
  end
  self.finished[number] = group
  local step = math.ceil(number / options.batch_size)
  local barrier = self.barriers[step]
  if barrier then
    barrier:leave()
    self.barriers[step] = barrier.members > 0 and barrier or nil
  end
end

---@param self rille.Rollouts
local function cancel_all(self)
  for _, task in pairs(self.tasks) do
    task:cancel()
  end
end

---@param self rille.Rollouts
---@param number integer
local function start(self, number)
  table.insert(self.untrained, number)
  if not ranks.is_own(self.job.layout, number) then
    return
  end
  if self.job._rewards and self.job._rewards:needs_batches() then
    local step = math.ceil(number / self.job.options.batch_size)
    self.barriers[step] = self.barriers[step] or Barrier.new(self.job)
    self.barriers[step].members = self.barriers[step].members + 1
  end
  self.sampling = self.sampling + 1
  self.tasks[number] = async.spawn(function()
    local ok, err = xpcall(produce, errors.trace, self, number)
    if not (ok or self.failure) then
      self.failure = { error = err }
      cancel_all(self)
    end
    notify(self)
  end)
end

--- With v steps done, at most (staleness + v + 1) batches have been started.
---@param self rille.Rollouts
---@param step integer
local function admit(self, step)
  local options = self.job.options
  if not self.started then
    local passed_over = check.list(self.state.passed_over, "the checkpoint's passed_over")
    self.started = (step - 1) * options.batch_size + #passed_over
    for i, number in ipairs(passed_over) do
      self.postponed[i] = check.integer(number, "a number in the checkpoint's passed_over", 1, self.started)
    end
  end
  local batches = math.min(options.max_staleness or 0, options.steps - step) + 1
  while #self.untrained < batches * options.batch_size do
    if not self.postponed[1] then
      self.started = self.started + 1
    end
    start(self, table.remove(self.postponed, 1) or self.started)
  end
end

--- This rank's oldest finished groups, by number: as many as it has among the oldest that are untrained.
---@param self rille.Rollouts
---@param run rille.Run
---@return table<integer, rille.Group>
local function take_own(self, run)
  admit(self, run.step)
  local quota = 0
  for i = 1, self.job.options.batch_size do
    if ranks.is_own(self.job.layout, self.untrained[i]) then
      quota = quota + 1
    end
  end
  while not self.failure and #json.keys(self.finished) < quota do
    run:phase(self.sampling > 0 and "rollout" or "reward")
    async.wait(function(done)
      self.wake = done
      return function()
        cancel_all(self)
      end
    end)
  end
  if self.failure then
    error(self.failure.error, 0)
  end
  local numbers, own = json.keys(self.finished), {}
  for i = 1, quota do
    local number = numbers[i]
    own[number] = self.finished[number]
    self.finished[number], self.tasks[number] = nil, nil
  end
  run:phase("rollout") -- which the other ranks may not have ended
  return own
end

--- The step's groups by number. A sharded model is whole only while it samples.
---@param self rille.Rollouts
---@param run rille.Run
---@return table<integer, rille.Group>
local function take_all(self, run)
  local release_weights = self.job.engine:_gather_weights()
  local ok, own = try_rollout(take_own, self, run)
  release_weights()
  return ranks.gather_groups(self.job.layout, self.job.prompts.rows, ok, own)
end

--- The numbers that a resumed run must sample again. Those at the very end need no mention: it comes to them anyway.
---@param self rille.Rollouts
---@return integer[]
local function passed_over(self)
  local numbers = tables.extend(tables.extend({}, self.untrained), self.postponed)
  local last = self.started
  while numbers[#numbers] == last do
    table.remove(numbers)
    last = last - 1
  end
  return numbers
end

--- The groups for the run's current step: the oldest of those that are finished. Call it once in each step.
---@param run rille.Run
---@return rille.Group[]
function Rollouts:take(run)
  run:phase("rollout")
  local taken = run:protect(take_all, self, run)
  local list, left = {}, {}
  for _, number in ipairs(self.untrained) do
    if taken[number] then
      table.insert(list, taken[number])
    else
      table.insert(left, number)
    end
  end
  self.untrained = left
  self.state.passed_over = passed_over(self)
  if (self.job.options.max_staleness or 0) > 0 then
    for _, sample in ipairs(groups.samples(list)) do
      sample.staleness = self.job.model.version - sample.versions[1]
    end
  end
  return list
end

return Rollouts
