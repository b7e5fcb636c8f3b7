--- `rille.run`: what every recipe needs around its loop: options, the run folder, checkpoints and progress.
local Events = require("rille.train.run.events")
local Folder = require("rille.train.run.folder")
local Profile = require("rille.train.run.profile")
local Saver = require("rille.train.run.saver")
local async = require("rille.base.async")
local best = require("rille.train.run.best")
local check = require("rille.base.check")
local digest = require("rille.base.digest")
local errors = require("rille.base.errors")
local gpu = require("rille.tensor.gpu")
local inputs = require("rille.train.run.inputs")
local json = require("rille.base.json")
local launch = require("rille.base.launch")
local outputs = require("rille.train.run.outputs")
local progress = require("rille.train.run.progress")
local settings = require("rille.train.run.settings")
local terminal = require("rille.base.terminal")
local uv = require("luv")

local run = { options = settings.resolve }

--- A recipe's open run folder: it counts the steps, logs, and writes checkpoints.
---@class rille.Run
---@field step integer the current step; before the loop, the last one that is done
---@field options table<string, any>
---@field data_name? string for the progress line, where it is not plain which rows its figures are of
---@field _path string of its folder, whatever the working folder is by now
---@field package config rille.RunConfig
---@field package saver rille.Saver
---@field package folder? rille.RunFolder on rank 0
---@field package events? rille.Events on rank 0, from the first metrics on
---@field _layout? rille.Layout if the recipe can use several ranks
---@field _parts rille.RunParts
---@field package first_step integer where this process took over
---@field _progress? string the line of the last step
---@field package has_config boolean
---@field package step_started number
---@field package seconds_per_step? number a running mean
---@field package current_phase? string
---@field package phase_started number
---@field package phase_seconds table<string, number> of this step
---@field package profile? rille.Profile
---@field package warned table<string, boolean>
local Run = { __name = "run" }
Run.__index = Run

---@return number
local function now()
  return uv.hrtime() / 1e9
end

---@param optimizer? rille.AdamW
---@param extras? rille.RunParts
---@return rille.RunParts
local function parts_of(optimizer, extras)
  local parts = { optimizer = optimizer, unfinished = {} }
  for name, part in pairs(check.type(extras or {}, "table", "run.start: extras")) do
    if type(name) ~= "string" or not name:match("^[%w_]+$") or parts[name] then
      local text = "run.start: an extra needs a plain name other than optimizer and unfinished, got %s"
      errors.raise(text, check.describe(name))
    end
    parts[name] = check.type(part, "table", "run.start: the extra " .. name)
  end
  return parts
end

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

--- Calls `fn` on rank 0, and gives its result to every rank.
---@param layout? rille.Layout
---@param fn function
---@return any
local function on_first_rank(layout, fn)
  if layout then
    return layout:on_first_rank(fn)
  end
  return fn()
end

---@param options table<string, any>
---@param path string
---@param parts rille.RunParts
---@return rille.RunFolder
---@return integer step the last that is done
local function open_folder(options, path, parts)
  getmetatable(options).config:know_inputs(options, true)
  local folder = Folder.open(path)
  if not options.resume and Folder.holds_run(path) then
    errors.raise("%s holds an earlier run; choose another --out", options.out)
  end
  local step = options.resume and table.remove(Folder.checkpoints_in(path)) or 0
  if step > options.steps then
    errors.usage("--steps is %d, but the run in %s has done %d already", options.steps, options.out, step)
  elseif options.resume then
    folder:restore(step, parts)
    local text = step > 0 and "Resuming %s after step %d" or "%s has no checkpoint; starting at step 1"
    terminal.say(text, options.out, step)
  end
  if parts.optimizer then
    folder:pin(getmetatable(options).config.model_files)
  end
  return folder, step
end

--- Opens the run folder. With --resume, restores the optimizer, its weights and the extras from the newest checkpoint.
---@param options table<string, any> from `run.options`
---@param optimizer? rille.AdamW
---@param extras? rille.RunParts more for checkpoints to hold
---@return rille.Run
function run.start(options, optimizer, extras)
  if type(options) ~= "table" or not getmetatable(options) then
    errors.raise("run.start needs the table that rille.run.options returned")
  end
  local parts, layout = parts_of(optimizer, extras), getmetatable(options).layout
  for name, part in pairs(layout and layout.size > 1 and parts or {}) do
    if getmetatable(part) == require("rille.nn.optim")._AdamW then
      errors.raise("run.start: %s would see only this rank's gradients; make it with layout:adamw", name)
    end
  end
  local config, folder, step = getmetatable(options).config, nil, nil
  local path = inputs.within(config.working, options.out)
  local opened = on_first_rank(layout, function()
    folder, step = open_folder(options, path, parts)
    return { step = step, copies = step > 0 and layout and layout.size > 1 and Folder.copies_of(parts) or {} }
  end)
  if not folder then
    step = opened.step
    Folder.load_copies(parts, opened.copies)
  end
  ---@cast step integer
  local self = setmetatable({ options = options, config = config, folder = folder, step = step }, Run)
  self._path, self._layout, self._parts = path, layout, parts
  self.first_step, self.has_config, self.warned = step, false, {}
  self.step_started, self.phase_started, self.phase_seconds = now(), now(), {}
  self.profile = options.profile and Profile.new() or nil
  self.saver = Saver.new(self)
  if folder and step > 0 and step < options.steps then
    self:_started_folder() -- the new options hold even if this process ends before a step does
  end
  seed_lua(options, step)
  local on_start = async._shared().on_start
  if on_start then
    on_start(self, optimizer)
  end
  return self
end

--- Ends the current phase, and starts the one named, if any. A step's line in metrics.jsonl gets the seconds of each of
--- its phases as `time_NAME`, and --profile tells them apart.
---@param name? string
function Run:phase(name)
  gpu.block() -- or its time would count for a later phase
  local ended, time = self.current_phase, now()
  local seconds = time - self.phase_started
  self.current_phase, self.phase_started = name and check.type(name, "string", "phase: the name"), time
  if ended then
    self.phase_seconds[ended] = (self.phase_seconds[ended] or 0) + seconds
  end
  if self.profile then
    self.profile:add(ended or "other", seconds)
  end
end

---@param fn function
---@return any
function Run:_on_first_rank(fn)
  return on_first_rank(self._layout, fn)
end

--- config.json waits for the first result, so a run that fails at once leaves nothing in the way of the next try.
---@return rille.RunFolder folder of rank 0
function Run:_started_folder()
  local folder = assert(self.folder)
  if not self.has_config then
    folder:write_record("config.json", self.config:record(self.options))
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
  local options, saver, has_announced = self.options, self.saver, false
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
    saver:before_step(self.seconds_per_step or 0)
    async.defer_interrupts(saver.is_on and announce_stop or nil)
    async.breathe()
    self:phase(nil)
    self.step, self.step_started, self.phase_seconds = self.step + 1, now(), {}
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
  self._parts.unfinished.evaluation = not ok and self.step or nil
  if not ok then
    self.saver:rescue(self.step, result)
  end
  return result
end

--- Metrics as a line of the log: the step first, and null for a number that JSON cannot hold.
---@param step integer
---@param metrics table<string, any>
---@return table
local function line_of(step, metrics)
  local line = json.object({ step = step }, { "step" })
  for key, value in pairs(metrics) do
    line[key] = type(value) == "number" and not check.is_finite(value) and json.null or value
  end
  return line
end

--- Ends the step's work: appends its line to metrics.jsonl, with `time_step`, and shows the progress.
---@param metrics table<string, any>
function Run:log(metrics)
  self:phase(nil)
  local line, seconds = line_of(self.step, metrics), now() - self.step_started
  for _, name in ipairs(json.keys(self.phase_seconds)) do
    line["time_" .. name] = self.phase_seconds[name]
  end
  line.time_step, line.tokens_per_second = seconds, metrics.tokens and metrics.tokens / seconds
  append_metrics(self, line)

  self.seconds_per_step = 0.8 * (self.seconds_per_step or seconds) + 0.2 * seconds
  self._progress = progress(self, metrics, line, self.seconds_per_step)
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
  local line = line_of(self.step, metrics)
  append_metrics(self, line)
  if save_model and self.options.steps > 0 then
    self:phase("saving")
    self:_on_first_rank(function()
      best.consider(self, line, best.yardstick(self.options, self.config.hashes), samples or 0, function(folder)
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
  local lines = {}
  for i, record in ipairs(records) do
    lines[i] = line_of(self.step, record)
  end
  if self.folder then
    self:_started_folder():append("samples.jsonl", lines)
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
  if not check.is_finite(norm) then
    self:warn("the gradient is not finite, so the update was skipped; if this goes on, lower --lr")
  end
end

--- A table that checkpoints hold, for what the run has yet to make good.
---@return table
function Run:_unfinished()
  return self._parts.unfinished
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
  for _, line in ipairs(self.profile and self.profile:lines() or {}) do
    terminal.print("%s", line)
  end
  async.defer_interrupts(nil)
  if best_line then
    terminal.print("%s", best_line)
  end
  terminal.print(fill and "The run is in %s, and the model in %s/final" or "The run is in %s", out, out)
end

return run
