--- The stream of sampled and scored groups that a recipe trains on. Each prompt is a task, so the engine works on while
--- rewards wait, and with --max-staleness the tasks run ahead of training. Prompts have numbers that count through the
--- whole run, and a number alone decides the row and the random streams.
local async = require("rille.base.async")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local groups = require("rille.train.groups")
local json = require("rille.base.json")
local loading = require("rille.train.loading")
local sharing = require("rille.tasks.text.ranks")
local tables = require("rille.base.tables")

--- The stream of groups that a recipe trains on.
---@class rille.Rollouts
---@field state { passed_over: integer[] } for checkpoints: prompts not yet trained on, though a later one is
---@field package job rille.Job
---@field package started? integer the highest number that has a task, on any rank
---@field package untrained integer[] the numbers up to that which no step has taken, in order
---@field package postponed integer[] more of them, from a checkpoint, for which --max-staleness has no room yet
---@field package tasks table<integer, rille.Task> by number, until their group is taken
---@field package finished table<integer, rille.Group> by number
---@field package sampling integer tasks that wait for the engine
---@field package failure? { error: any }
---@field package wake? function
local Rollouts = {}
Rollouts.__index = Rollouts

--- What `rl.rollouts` reads: how long it goes on, how far sampling runs ahead, and dynamic sampling.
---@type rille.Option[]
Rollouts.OPTIONS = {
  loading.TRAIN_EPOCHS,
  { "max-staleness", "integer", 0, "Steps by which sampling may run ahead of training", min = 0, max = 1024 },
  { "max-stale-weight", "number", 5, "A stale token is left out once it has become this much likelier", min = 1 },
  { "dynamic-sampling", "flag", false, "Replace a group whose rewards are all equal with another prompt's" },
  { "max-redraws", "integer", 8, "How often it tries for each group", min = 0, max = 1000 },
}

--- Makes the stream of sampled and scored groups. Give its `state` to `rille.run.start` as an extra.
---@param job rille.Job
---@return rille.Rollouts
function Rollouts.new(job)
  if job.options.dynamic_sampling and job.options.group_size < 2 then
    errors.usage("--dynamic-sampling needs a --group-size of 2 or more, or every group has equal rewards")
  end
  local fields = { job = job, state = { passed_over = {} }, untrained = {}, tasks = {}, finished = {}, sampling = 0 }
  fields.postponed = {}
  return setmetatable(fields, Rollouts)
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
local function draw(self, number, redraw)
  local job, size = self.job, self.job.options.batch_size
  local prompt = job.prompts:shuffled(number, job.options.seed, redraw)
  local key = (number - 1) % size + 1 + redraw * size
  local list = job:sample({ prompt }, { step = math.ceil(number / size), keys = { key } })
  self.sampling = self.sampling - 1
  notify(self)
  job:score(list)
  return list[1]
end

---@param self rille.Rollouts
---@param number integer
local function produce(self, number)
  local options, discarded = self.job.options, {}
  local group = draw(self, number, 0)
  while options.dynamic_sampling and #discarded < options.max_redraws and groups.has_equal_rewards(group) do
    discarded[#discarded + 1], self.sampling = group, self.sampling + 1
    notify(self)
    group = draw(self, number, #discarded)
  end
  group.discarded, self.finished[number] = options.dynamic_sampling and discarded or nil, group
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
  if not sharing.is_own(self.job.layout, number) then
    return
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
    self.started = self.started + (self.postponed[1] and 0 or 1)
    start(self, table.remove(self.postponed, 1) or self.started)
  end
end

--- This rank's oldest finished groups, by number: as many as it has among the oldest that are untrained.
---@param self rille.Rollouts
---@param run rille.Run
---@return table<integer, rille.Group>
local function take_own(self, run)
  admit(self, run.step)
  local quota, own = 0, {}
  for i = 1, self.job.options.batch_size do
    quota = quota + (sharing.is_own(self.job.layout, self.untrained[i]) and 1 or 0)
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
  local numbers = json.keys(self.finished)
  for i = 1, quota do
    local number = numbers[i]
    own[number], self.finished[number], self.tasks[number] = self.finished[number], nil, nil
  end
  run:phase("rollout") -- which the other ranks may not have ended
  return own
end

--- The groups for the run's current step: the oldest of those that are finished. Call it once in each step.
---@param run rille.Run
---@return rille.Group[]
function Rollouts:take(run)
  run:phase("rollout")
  local job, list, left = self.job, {}, {}
  local taken = run:protect(sharing.gather_groups, job, job.prompts.rows, function()
    return take_own(self, run)
  end)
  for _, number in ipairs(self.untrained) do
    table.insert(taken[number] and list or left, taken[number] or number)
  end
  self.untrained = tables.extend({}, left)
  tables.extend(left, self.postponed)
  -- Of the numbers that are left, those at the very end need no mention.
  local last = self.started
  while left[#left] == last do
    left[#left], last = nil, last - 1
  end
  self.state.passed_over = left
  for _, sample in ipairs((job.options.max_staleness or 0) > 0 and groups.samples(list) or {}) do
    sample.staleness = job.model.version - sample.versions[1]
  end
  return list
end

return Rollouts
