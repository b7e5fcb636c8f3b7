--- Runs passes for as long as any task waits for samples, and hands each sequence its tokens.
local Pages = require("rille.engine.pages")
local Scheduler = require("rille.engine.scheduler")
local async = require("rille.base.async")
local autograd = require("rille.tensor.autograd")
local errors = require("rille.base.errors")
local scope = require("rille.tensor.scope")

---@class rille.Request
---@field call rille.Call

---@class rille.Sequence
---@field logprobs number[]
---@field versions integer[]
---@field entropy number

---@class rille.Call
---@field stopping rille.Stopping
---@field requests rille.Request[]
---@field unfinished integer
---@field done? function

---@class rille.Driver
---@field scheduler rille.Scheduler
---@field counts table<string, integer>
---@field package model rille.Model
---@field package runner rille.Runner
---@field package activations? rille.Activations
---@field package calls table<rille.Call, boolean>
---@field package is_running boolean
---@field package stamp? number of the weights that filled the cache
local Driver = {}
Driver.__index = Driver

---@param model rille.Model
---@param runner rille.Runner
---@param limits rille.SchedulerLimits
---@param activations? rille.Activations
---@return rille.Driver
function Driver.new(model, runner, limits, activations)
  local fields = { model = model, runner = runner, activations = activations, calls = {}, is_running = false }
  fields.scheduler, fields.counts = Scheduler.new(limits), { tokens = 0, prefill_tokens = 0, passes = 0 }
  return setmetatable(fields, Driver)
end

---@param self rille.Driver
---@param sequence rille.Sequence
---@param id integer
---@param logprob number
---@param entropy number
local function extend(self, sequence, id, logprob, entropy)
  local call, length = sequence.request.call, #sequence.tokens + 1
  sequence.tokens[length], sequence.logprobs[length], sequence.versions[length] = id, logprob, self.model.version
  sequence.entropy = sequence.entropy + entropy
  sequence.finish = call.stopping:has_ended(sequence.tokens) and "stop"
    or length == sequence.request.max_new_tokens and "length"
    or nil
  call.unfinished = call.unfinished - (sequence.finish and 1 or 0)
  if call.unfinished == 0 then
    self.calls[call] = nil
    call.done()
  end
end

---@param self rille.Driver
---@return boolean ran whether there was a pass to run
local function advance(self)
  local scheduler, counts, stamp = self.scheduler, self.counts, self.model._lock:stamp()
  if stamp ~= self.stamp then
    scheduler:interrupt()
    self.stamp = stamp
  end
  local plan = scheduler:plan()
  if not plan then
    return false
  end
  self.runner:reserve(scheduler.pages.made * Pages.SIZE)
  local ids, logprobs, entropy = self.runner:run(plan)
  for i, sequence in ipairs(plan.sequences) do
    extend(self, sequence, ids[i], logprobs[i], entropy[i])
  end
  counts.tokens, counts.prefill_tokens = counts.tokens + #plan.sequences, counts.prefill_tokens + plan.prefilled
  counts.passes = counts.passes + 1
  scheduler:retire()
  return true
end

---@param self rille.Driver
---@param call rille.Call
local function abandon(self, call)
  self.calls[call] = nil
  for _, request in ipairs(call.requests) do
    request.abandoned = true
  end
end

--- A task of its own, so that cancelling or interrupting one caller leaves the others alone.
---@param self rille.Driver
local function drive(self)
  if self.activations and self.scheduler.pages.used == 0 then
    self.activations:clear()
  end
  local ok, err = pcall(autograd.no_grad, function()
    while self.model._lock:read(scope, advance, self) do
      async.breathe()
    end
  end)
  self.is_running = false
  if not ok then
    if self.activations then
      self.activations:clear() -- the failed pass has places that it never filled
    end
    for call in pairs(self.calls) do
      abandon(self, call)
      call.done(err)
    end
    self.scheduler:retire()
  end
end

--- Waits until the call's requests are done, and raises what a pass raised.
---@param call rille.Call
function Driver:complete(call)
  if self.model._lock:is_held() then
    errors.raise("generate cannot be called inside hold_weights: an update that waits would hold it up for ever")
  end
  local failure = async.wait(function(done)
    call.done, self.calls[call] = done, true
    for _, request in ipairs(call.requests) do
      self.scheduler:submit(request)
    end
    if not self.is_running then
      self.is_running = true
      async._spawn_apart(async._shared(), drive, self)
    end
    return function()
      abandon(self, call)
    end
  end)
  if failure then
    error(failure, 0)
  end
end

return Driver
