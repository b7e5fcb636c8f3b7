--- The engine's loop. While any sequence is unfinished it takes steps: schedule a pass, run it, append the tokens.
local Scheduler = require("rille.engine.scheduler")
local async = require("rille.base.async")
local autograd = require("rille.tensor.autograd")
local errors = require("rille.base.errors")
local scope = require("rille.tensor.scope")

---@class rille.Driver
---@field scheduler rille.Scheduler
---@field counts table<string, integer>
---@field package model rille.Model
---@field package runner rille.Runner
---@field package activations? rille.Activations
---@field package is_running? boolean
---@field package open_calls integer of `as_one_rollout`
---@field package stamp? number of the weights that filled the cache
local Driver = {}
Driver.__index = Driver

---@param model rille.Model
---@param runner rille.Runner
---@param limits rille.SchedulerLimits
---@param activations? rille.Activations
---@return rille.Driver
function Driver.new(model, runner, limits, activations)
  local fields = { model = model, runner = runner, activations = activations, scheduler = Scheduler.new(limits) }
  fields.counts = { tokens = 0, prefill_tokens = 0, passes = 0 }
  fields.open_calls = 0
  return setmetatable(fields, Driver)
end

--- Has the next pass compute everything anew, for when the weights were replaced and not written to.
function Driver:outdate_cache()
  self.stamp = nil
end

---@param self rille.Driver
---@return boolean ran whether there was a pass to run
---@return boolean? is_streamed whether a consumer waits for one of its tokens
local function step(self)
  local scheduler, counts = self.scheduler, self.counts
  local stamp = self.model._lock:stamp() + self.model.version -- an update may write only to other ranks' weights
  if stamp ~= self.stamp then
    scheduler:preempt_all()
    self.stamp = stamp
  end
  local plan = scheduler:plan()
  if not plan then
    return false
  end
  self.runner:reserve(scheduler.cache:slots_made(), scheduler.limits)
  local ids, logprobs, entropy = self.runner:run(plan)
  local is_streamed = false
  for i, sequence in ipairs(plan.sequences) do
    sequence:append(ids[i], logprobs[i], entropy[i], self.model.version)
    is_streamed = is_streamed or sequence.is_streamed
  end
  counts.tokens = counts.tokens + #plan.sequences
  counts.prefill_tokens = counts.prefill_tokens + plan.prefilled
  counts.passes = counts.passes + 1
  scheduler:retire()
  return true, is_streamed
end

---@param self rille.Driver
local function step_until_idle(self)
  repeat
    local ran, is_streamed = self.model._lock:read(scope, step, self)
    if is_streamed then
      async.sleep(0)
    elseif ran then
      async.breathe()
    end
  until not ran
end

--- A task of its own, so that cancelling or interrupting one caller leaves the others alone.
---@param self rille.Driver
local function drive(self)
  local ok, err = pcall(autograd.no_grad, step_until_idle, self)
  self.is_running = false
  if not ok then
    if self.activations then
      self.activations:clear() -- the failed pass has places that it never filled
    end
    self.runner:clear()
    self.scheduler:fail_all(err)
  end
end

--- Kept activations are those of one rollout, which lasts while anything runs or an episode is open.
---@param self rille.Driver
local function begin_rollout(self)
  if self.activations and not self.is_running and self.open_calls == 0 then
    self.activations:clear()
    self.scheduler.prefixes:clear() -- a hit would leave its rows without activations
  end
end

--- Calls `fn`, all of whose sequences belong to one rollout, though the engine may be idle between them.
---@param fn function
---@param ... any
---@return any ...
function Driver:as_one_rollout(fn, ...)
  begin_rollout(self)
  self.open_calls = self.open_calls + 1
  return errors.finally(function()
    self.open_calls = self.open_calls - 1
  end, fn, ...)
end

--- Queues the sequence, and returns at once. It starts when the caller next waits.
---@param sequence rille.Sequence
function Driver:submit(sequence)
  if self.model._lock:is_held() then
    errors.raise("generate cannot be called inside hold_weights: an update that waits would hold it up for ever")
  end
  begin_rollout(self)
  self.scheduler:submit(sequence)
  if not self.is_running then
    self.is_running = true
    async._spawn_apart(async._shared(), drive, self)
  end
end

return Driver
