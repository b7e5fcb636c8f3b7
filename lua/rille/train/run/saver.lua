--- When a run saves: by steps, by the clock, at a signal and after a failure; and never weights that are broken.
local Health = require("rille.train.run.health")
local abandon = require("rille.base.async.abandon")
local async = require("rille.base.async")
local errors = require("rille.base.errors")
local scheduler = require("rille.base.async.scheduler")
local task_local = require("rille.base.task_local")
local terminal = require("rille.base.terminal")
local uv = require("luv")

---@class rille.Saver
---@field is_on boolean whether the run writes checkpoints
---@field saved_step integer of the newest checkpoint
---@field package saved_at number the time of that, or of the start
---@field package run rille.Run
---@field package health rille.RunHealth
local Saver = {}
Saver.__index = Saver

---@param run rille.Run that has just started
---@return rille.Saver
function Saver.new(run)
  local self = setmetatable({ run = run, health = Health.new(run.step), saved_step = run.step }, Saver)
  self.is_on = run.options.save_every > 0 or run.options.save_minutes > 0
  self.saved_at = uv.hrtime() / 1e9
  return self
end

---@param self rille.Saver
---@param cause string
local function fail_diverged(self, cause)
  local kept = self.saved_step > 0 and ("; the checkpoint of step %d stays"):format(self.saved_step) or ""
  errors.raise("%s: training has diverged, so nothing more is saved%s. Lower --lr", cause, kept)
end

--- Takes in a step's metrics, and fails a run that has diverged.
---@param metrics table<string, any>
function Saver:observe(metrics)
  local run = self.run
  local failure, warning = self.health:observe(metrics, run.step == run.options.steps)
  if failure then
    run:_on_first_rank(function()
      fail_diverged(self, failure)
    end)
  elseif warning then
    run:warn(warning)
  end
end

--- Raises unless the weights of that step are fit to take the place of earlier ones. Call it on rank 0.
---@param step integer
function Saver:check_weights(step)
  local flaw = self.health:check_weights(step, self.run._parts)
  if flaw then
    fail_diverged(self, flaw)
  end
end

--- Writes the checkpoint of a finished step, unless it is there already, and returns how to go on from it.
---@param step integer
---@return string advice
function Saver:save(step)
  local run = self.run
  if step > self.saved_step then
    terminal.status("saving step %d", step)
    run:phase("saving")
    -- While gradients are not finite, the newest weights may be the cause.
    local keep = self.health.broken_steps > 0 and math.huge or run.options.keep_checkpoints
    run:_on_first_rank(function()
      self:check_weights(step)
      run:_started_folder():save(step, run._parts, keep)
    end)
    run:phase(nil)
    self.saved_step, self.saved_at = step, uv.hrtime() / 1e9
  end
  return step > 0 and ("; go on with --resume --out %s"):format(run.options.out) or ""
end

local GO_ON, SAVE, STOP = 0, 1, 2

--- Saves between two steps if a signal or the clock asks for it, and after a signal stops the run.
---@param next_step_seconds number as far as that is known
function Saver:before_step(next_step_seconds)
  local run = self.run
  local move = GO_ON
  local seconds = 60 * run.options.save_minutes
  if async.interrupt_pending() then
    move = STOP
  elseif seconds > 0 and uv.hrtime() / 1e9 + next_step_seconds - self.saved_at > seconds then
    move = SAVE
  end
  -- The ranks see signals and clocks at different times, and must act alike.
  move = run._layout and run._layout:max(move) or move
  local advice = move ~= GO_ON and self.is_on and self:save(run.step) or ""
  if move == STOP then
    errors.interrupted(("interrupted after step %d%s"):format(run.step, advice))
  end
end

--- Calls `fn(...)`, which a signal may cut short, and gives what xpcall does, packed. Of several ranks, each gives up
--- only its own part of a rollout, since they must all fail together.
---@param fn function
---@param ... any
---@return table
function Saver:attempt(fn, ...)
  local layout = self.run._layout
  if layout and layout.size > 1 then
    return scheduler.pack(xpcall(task_local.with, errors.trace, "may_abandon", true, fn, ...))
  end
  return scheduler.pack(xpcall(abandon, errors.trace, fn, ...))
end

--- Saves the step, if there is one, and raises the error. What caused that, such as a broken GPU, may stop the saving
--- too, and must stay the run's error. Saving takes every rank, so it is not tried after one has failed alone.
---@param step integer
---@param err any
function Saver:rescue(step, err)
  local layout = self.run._layout
  local is_shared = not layout or layout.size == 1 or layout.shared_failure == err
  if self.is_on and step > 0 and is_shared then
    local ok, result = xpcall(self.save, errors.trace, self, step)
    if ok then
      terminal.say("Step %d is saved%s", step, result)
    else
      terminal.say("Step %d could not be saved: %s", step, errors.describe(result))
    end
  end
  pcall(async._await_clean_ups) -- episodes may have sandboxes to close
  error(err, 0)
end

return Saver
