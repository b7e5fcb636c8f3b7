--- The object that a recipe's loop is written around.
local Events = require("rille.train.run.events")
local Folder = require("rille.train.run.folder")
local Saver = require("rille.train.run.saver")
local Timer = require("rille.train.run.timer")
local async = require("rille.base.async")
local best = require("rille.train.run.best")
local check = require("rille.base.check")
local config = require("rille.train.run.config")
local digest = require("rille.base.digest")
local is_nan_or_infinite = require("rille.train.run.health").is_nan_or_infinite
local json = require("rille.base.json")
local launch = require("rille.base.launch")
local outputs = require("rille.train.run.outputs")
local progress = require("rille.train.run.progress")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")

--- A recipe's open run folder: it counts the steps, logs, and writes checkpoints.
---@class rille.Run
---@field step integer the current step; before the loop, the last one that is done
---@field options table<string, any>
---@field data_name? string for the progress line, where it is not plain which rows its figures are of
---@field _path string of its folder, whatever the working folder is by now
---@field package hashes table<string, rille.Hashes> of its inputs, on rank 0
---@field package saver rille.Saver
---@field package folder? rille.RunFolder on rank 0
---@field package events? rille.Events on rank 0, from the first metrics on
---@field _layout? rille.Layout if the recipe can use several ranks
---@field _parts rille.RunParts
---@field package first_step integer where this process took over
---@field _progress? string the line of the last step
---@field package has_config? boolean
---@field package timer rille.Timer
---@field package warned table<string, boolean>
local Run = { __name = "run" }
Run.__index = Run

--- Rewards that call math.random then draw other numbers under another seed, and the same ones after resuming. A run
--- in the background shares the generator with its caller, and leaves it alone.
---@param options table<string, any>
---@param step integer
local function seed_lua(options, step)
  if async._is_foreground() then
    local hash = digest.of("sha256", ("%d %d %d"):format(options.seed, step, launch.rank()))
    math.randomseed(tonumber("0x" .. hash:sub(1, 12)) --[[@as integer]])
  end
end

---@param self rille.Run with its options, parts and layout, and what opening its folder gave
---@return rille.Run
function Run._new(self)
  setmetatable(self, Run)
  self.first_step = self.step
  self.warned = {}
  async._shared().steps_done = self.step
  self.timer = Timer.new(self.options.profile)
  self.saver = Saver.new(self)
  if self.folder and self.step > 0 and self.step < self.options.steps then
    self:_started_folder() -- the new options hold even if this process ends before a step does
  end
  seed_lua(self.options, self.step)
  return self
end

--- Ends the current phase, and starts the one named, if any. A step's line in metrics.jsonl gets the seconds of each of
--- its phases as `time_NAME`, and --profile tells them apart.
---@param name? string
function Run:phase(name)
  self.timer:phase(name and check.type(name, "string", "phase: the name"))
end

--- Calls `fn` on rank 0, and gives its result to every rank.
---@param fn function
---@return any
function Run:_on_first_rank(fn)
  if self._layout then
    return self._layout:on_first_rank(fn)
  end
  return fn()
end

--- config.json waits for the first result, so a run that fails at once leaves nothing in the way of the next try.
---@return rille.RunFolder folder of rank 0
function Run:_started_folder()
  local folder = assert(self.folder)
  if not self.has_config then
    Folder.write_record(self._path .. "/config.json", config.record(self.options, self.hashes))
    self.has_config = true
  end
  return folder
end

---@param self rille.Run
---@param line table
local function append_metrics(self, line)
  if self.folder then
    self:_started_folder():append("metrics.jsonl", { line })
    self.events = self.events or Events.open(self._path, self.first_step > 0 and self.first_step + 1 or 0)
    self.events:add(line)
  end
  local on_metrics = async._shared().on_metrics
  if on_metrics then
    on_metrics(line)
  end
end

---@param self rille.Run
---@param every integer
---@return boolean
local function is_due(self, every)
  return every > 0 and (self.step % every == 0 or self.step == self.options.steps)
end

--- Whether to evaluate now: before the first step, every --eval-every steps, and after the last. What a checkpoint
--- holds already is not evaluated again.
---@return boolean
function Run:evaluation_due()
  local is_new = self.step == 0 or self.step > self.first_step or self.step == self._parts.unfinished.evaluation
  return is_due(self, self.options.eval_every) and is_new
end

--- Iterates over the steps that are left, and writes checkpoints between them. After Ctrl-C or SIGTERM the step under
--- way is finished and saved, and then the run stops.
---@return fun(): integer?
function Run:steps()
  local options, saver = self.options, self.saver
  local has_announced = false
  local function announce_stop()
    if not has_announced then
      has_announced = true
      local advice = async._is_foreground() and "; press Ctrl-C again to quit now" or ""
      terminal.say("Stopping after this step, with a checkpoint%s", advice)
    end
  end
  return function()
    local is_last = self.step == options.steps
    -- A run that has checkpoints always ends on one, or a later --resume would replace final/ with an older model.
    if is_due(self, options.save_every) or is_last and (saver.saved_step > 0 or saver.is_on) then
      saver:save(self.step)
    end
    if is_last then
      return nil
    end
    saver:before_step(self.timer.seconds_per_step or 0)
    async.defer_interrupts(saver.is_on and announce_stop or nil)
    async.breathe()
    self.timer:start_step()
    self.step = self.step + 1
    seed_lua(options, self.step)
    terminal.status("%s", self._progress or ("step %d/%d is under way"):format(self.step, options.steps))
    return self.step
  end
end

--- Calls `fn(...)`, and if that fails, saves the steps before this one. For work that can fail through no fault of the
--- run, such as a reward. Call it before the step has logged or updated anything. After Ctrl-C, a call that only waits
--- fails too.
---@param fn function
---@param ... any
---@return any ... the results of `fn`
function Run:protect(fn, ...)
  local outcome = self.saver:attempt(fn, ...)
  if not outcome[1] then
    self.saver:rescue(self.step - 1, outcome[2])
  end
  return unpack(outcome, 2, outcome.n)
end

--- As `protect`, for an evaluation after the step has logged: this step is saved too, and a resumed run starts with
--- the evaluation.
---@param fn function
---@param ... any
---@return any result the first result of `fn`
function Run:protect_evaluation(fn, ...)
  local ok, result = unpack(self.saver:attempt(fn, ...), 1, 2)
  if not ok then
    self._parts.unfinished.evaluation = self.step
    self.saver:rescue(self.step, result)
  end
  self._parts.unfinished.evaluation = nil
  return result
end

--- Metrics as a line of the log: the step first, and null for a number that JSON cannot hold.
---@param metrics table<string, any>
---@param step integer
---@return table
local function line_of(metrics, step)
  local line = json.object({ step = step }, { "step" })
  for key, value in pairs(metrics) do
    line[key] = is_nan_or_infinite(value) and json.null or value
  end
  return line
end

--- Ends the step's work: appends its line to metrics.jsonl, with `time_step`, and shows the progress.
---@param metrics table<string, any>
function Run:log(metrics)
  local line = tables.overlay(line_of(metrics, self.step), self.timer:end_step())
  line.tokens_per_second = metrics.tokens and metrics.tokens / line.time_step
  append_metrics(self, line)
  async._shared().steps_done = self.step
  self._progress = progress(self, metrics, line, self.timer.seconds_per_step)
  local show = terminal.is_live() and terminal.status or terminal.print
  show("%s", self._progress)
  self.saver:observe(metrics)
end

--- Appends an evaluation's own line to metrics.jsonl. If its `eval_reward`, or else its `eval_loss`, is the best so
--- far, `save_model` writes the folder that becomes best/, on rank 0 alone.
---@param metrics table<string, any>
---@param save_model? fun(folder: string)
---@param samples? integer of the evaluation, if `eval_unscored` counts some of them
function Run:log_evaluation(metrics, save_model, samples)
  local line = line_of(metrics, self.step)
  append_metrics(self, line)
  if save_model and self.options.steps > 0 then
    self:phase("saving")
    self:_on_first_rank(function()
      local yardstick = best.yardstick(self.options, self.hashes, line.eval_reward == nil)
      best.consider(self, line, yardstick, samples or 0, function(folder)
        self.saver:check_weights(self.step)
        save_model(folder)
      end)
    end)
    self:phase(nil)
  end
end

--- Appends records to samples.jsonl.
---@param records table[]
function Run:log_samples(records)
  if self.folder then
    self:_started_folder():append("samples.jsonl", tables.map(records, line_of, self.step))
  end
end

--- Shows a warning; one that names a `kind` is shown only the first time.
---@param message string
---@param kind? string
function Run:warn(message, kind)
  if not self.warned[kind] then
    terminal.say("warning: step %d: %s", self.step, message)
  end
  if kind then
    self.warned[kind] = true
  end
end

--- Warns that an update was skipped, if that is what this norm of its gradient means.
---@param norm number
function Run:warn_unless_finite(norm)
  if is_nan_or_infinite(norm) then
    local text = "the gradient is not finite, so the update was skipped; if this goes on, lower --lr"
    self:warn(text, "not finite in step " .. self.step) -- a trainer and a report may both notice it
  end
end

--- Lets go of the folder of a run that has ended without `finish`.
function Run:_close()
  if self.folder then
    self.folder:close()
  end
end

--- Has `fill` write the folder that becomes final/, on rank 0 alone, and closes the run. A resumed run that had no step
--- to do leaves its folder as it is.
---@param fill? fun(folder: string)
function Run:finish(fill)
  local out, final = self.options.out, self._path .. "/final"
  self:phase(fill and "saving")
  local best_line = self:_on_first_rank(function()
    local is_idle = self.step > 0 and self.step == self.first_step
    if fill and not (is_idle and self.folder:has_final_of(self.step)) then
      self.saver:check_weights(self.step)
      if not is_idle then
        self:_started_folder()
      end
      outputs.replace(final, { step = self.step }, fill)
    elseif is_idle then
      terminal.say("All %d steps were done already; raise --steps to go further", self.step)
    else
      self:_started_folder()
    end
    self:_close()
    return best.describe(self._path, out)
  end)
  self:phase(nil)
  if self.timer.profile then
    self.timer.profile:print()
  end
  local worker = async._shared().python
  if worker then
    worker:stop_if_idle()
  end
  async.defer_interrupts(nil)
  if best_line then
    terminal.print("%s", best_line)
  end
  terminal.print(fill and "The run is in %s, and the model in %s/final" or "The run is in %s", out, out)
end

return Run
