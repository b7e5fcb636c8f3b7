--- A recipe that trains while its caller does other things: at the REPL, in a script or in an application.
local async = require("rille.base.async")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local recipe = require("rille.tools.recipe")
local scheduler = require("rille.base.async.scheduler")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")

--- A recipe that runs in the background. Looking at it and sampling from it do not change its results.
---@class rille.BackgroundRun
---@field status "running"|"finished"|"stopped"|"failed"
---@field message? string why it has stopped or failed
---@field step integer the last one that is done
---@field metrics table[] the latest 10,000 lines of metrics.jsonl
---@field log string[] the latest 10,000 lines that the command would have shown
---@field options table<string, any> as resolved; `options.out` is the run folder
---@field model any the live model, or a control task's policy
---@field tokenizer? rille.Tokenizer
---@field optimizer? rille.AdamW
---@field _name? string that an application gave it
---@field package recipe string
---@field package task rille.Task
---@field package run? rille.Run
---@field package engine? rille.Engine its own, since the recipe's may keep activations
---@field package draws integer calls of `sample`
---@field package waiters function[]
local BackgroundRun = { __name = "background run" }
BackgroundRun.__index = BackgroundRun

local MOST_LINES = 10000

---@type table<rille.BackgroundRun, boolean>
local running = {}

---@param list any[]
---@param line any
local function keep(list, line)
  table.insert(list, line)
  if #list > MOST_LINES then
    table.remove(list, 1)
  end
end

--- Waits until `is_reached()` or the run's end, and raises what the run raised.
---@param self rille.BackgroundRun
---@param is_reached fun(): any
local function wait_until(self, is_reached)
  while self.status == "running" and not is_reached() do
    async._wait_in(self.waiters)
  end
  if self.status == "failed" then
    self.task:await()
  end
end

--- The values that the recipe's tasks share: the caller's, with this run listening in.
---@param self rille.BackgroundRun
---@param outer rille.Shared
---@return rille.Shared
local function listen(self, outer)
  local shared = { threads = outer.threads, device = outer.device, on_line = outer.on_line }
  shared.has_chosen_threads = outer.has_chosen_threads
  shared.folder = fs.working_folder()
  function shared.on_job(job)
    self.model, self.tokenizer = job.model, job.tokenizer
  end
  function shared.on_metrics(line)
    keep(self.metrics, line)
    self.step = line.step
    async._wake_all(self.waiters)
    if outer.on_metrics then
      outer.on_metrics(line, self)
    end
  end
  function shared.on_start(run, optimizer)
    tables.overlay(self, { run = run, options = run.options, optimizer = optimizer, step = run.step })
    function shared.on_line(line)
      keep(self.log, line)
      if self._name or line:find("^warning") then
        terminal._relay(outer, line)
      end
    end
    async._wake_all(self.waiters)
    async.sleep(0) -- so that the starter sees the model before its first step
  end
  return shared
end

---@param self rille.BackgroundRun
---@param main function the recipe
---@param outer rille.Shared
local function run_to_end(self, main, outer)
  running[self] = true
  local ok, err = xpcall(function()
    main()
    async.sleep(0) -- as at a command's end, its last tasks get to start, and their errors count
    scheduler.raise_unwatched(self.task._group)
  end, errors.trace)
  local is_stopped = errors.status(err) == 130 or async.is_cancelled()
  self.status = (ok or errors.status(err) == 0) and "finished" or is_stopped and "stopped" or "failed"
  self.message = not ok and (async.is_cancelled() and "cancelled" or tostring(err)) or nil
  running[self], self.task._group.tasks[self.task] = nil, nil
  self.task._group:cancel()
  if self.run then
    self.run:_close()
  end
  async._wake_all(self.waiters)
  if self.status == "failed" then
    error(err, 0)
  elseif self.message ~= "" and (self.message or not self._name) then
    terminal._relay(outer, ("%s: %s"):format(self.recipe, self.message or self.log[#self.log] or "finished"))
  end
end

--- As `wait_until`, and a Ctrl-C meanwhile reaches the run too.
---@param self rille.BackgroundRun
---@param is_reached fun(): any
local function attend(self, is_reached)
  local group = scheduler.current()._group
  group.proxy = self.task._group
  errors.finally(function()
    group.proxy = nil
  end, wait_until, self, is_reached)
end

--- Waits for the run's end, as if the caller ran it.
function BackgroundRun:_attend()
  attend(self, function() end)
end

--- Returns once the recipe has called `rille.run.start`, or has ended.
---@param name string of a built-in recipe or a file
---@param arguments string[]
---@param given_name? string an application's, which also hears every line
---@return rille.BackgroundRun
function BackgroundRun.start(name, arguments, given_name)
  local main = recipe.load(name, arguments, setmetatable({ arg = arguments }, { __index = _G, __newindex = _G }))
  local self = { recipe = name, _name = given_name, status = "running", step = 0, draws = 0 }
  self.metrics, self.log, self.waiters = {}, {}, {}
  setmetatable(self, BackgroundRun)
  local outer = async._shared()
  outer = given_name and tables.overlay({}, outer) or outer -- an application keeps its lines while it runs the command
  self.task = async._spawn_apart(listen(self, outer), run_to_end, self, main, outer)
  local ok, err = pcall(attend, self, function()
    return self.run
  end)
  if not ok then
    self:cancel()
    error(err, 0)
  elseif self.status == "stopped" and not self.run then
    errors.interrupted()
  end
  return self
end

--- Options by key as the command's arguments.
---@param options table
---@return string[]
function BackgroundRun.arguments_of(options)
  local arguments = {}
  for _, key in ipairs(json.keys(options)) do
    local flag = "--" .. check.type(key, "string", "spawn: an option's name"):gsub("_", "-")
    local values = type(options[key]) == "table" and options[key] or { options[key] }
    if next(values) and not values[1] and type(options[key]) == "table" then
      values = { json.encode(values) }
    end
    for _, value in ipairs(values) do
      if type(value) == "string" or type(value) == "number" then
        table.insert(arguments, flag)
        table.insert(arguments, type(value) == "number" and json.encode(value) or value)
      elseif type(value) ~= "boolean" then
        errors.raise("spawn: %s is %s; put that in rille.app, and give its name", key, check.describe(value))
      elseif value then
        table.insert(arguments, flag)
      end
    end
  end
  return arguments
end

--- The runs that have not ended.
---@return table<rille.BackgroundRun, boolean>
function BackgroundRun._running()
  return tables.overlay({}, running)
end

--- Asks every run to stop.
function BackgroundRun.stop_all()
  for run in pairs(running) do
    run:stop()
  end
end

--- Asks the run to stop, and returns at once. If it writes checkpoints, it first finishes and saves its step.
function BackgroundRun:stop()
  check.self(self, BackgroundRun, "stop")
  local group = self.task._group
  group.is_stopping = true
  if not group.deferral then
    group:cancel()
  end
end

--- Drops the step under way. The run can be resumed from its last checkpoint.
function BackgroundRun:cancel()
  check.self(self, BackgroundRun, "cancel")
  self.task._group:cancel()
end

--- Waits for the run to end, or until it has done that step. Raises its error if it has failed.
---@param step? integer
---@return string status
function BackgroundRun:await(step)
  check.self(self, BackgroundRun, "await")
  local last = step == nil and math.huge or check.integer(step, "await: the step", 0)
  wait_until(self, function()
    return self.step >= last
  end)
  return self.status
end

--- The newest value of each metric.
---@return table<string, any>
function BackgroundRun:latest()
  check.self(self, BackgroundRun, "latest")
  local latest = {}
  for _, line in ipairs(self.metrics) do
    tables.overlay(latest, line)
  end
  return json.object(latest, { "step" })
end

--- Holds the learning rate at this value from the next update on; nil gives it back to the schedule. The metric `lr`
--- shows it, but checkpoints do not hold it.
---@param lr? number
function BackgroundRun:set_lr(lr)
  check.self(self, BackgroundRun, "set_lr")
  local optimizer = self.optimizer or errors.raise("set_lr: %s has no optimizer", self.recipe)
  optimizer._held_lr = lr ~= nil and check.number(lr, "set_lr: the rate", 0) or nil
end

--- Samples from the language model as it is now, with the run's chat template and sampling options, and a new seed.
---@param prompt string|table[] a text, or a list of messages
---@param options? rille.GenerateOptions
---@return string ... the text of each sample
function BackgroundRun:sample(prompt, options)
  check.self(self, BackgroundRun, "sample")
  local tokenizer = self.tokenizer --[[@as rille.Tokenizer]]
  if not tokenizer then
    errors.raise("sample: %s has no language model; use its `model`", self.recipe)
  elseif type(prompt) ~= "string" then
    check.list(prompt, "sample: the prompt, if no string,")
  end
  local settings = { seed = self.draws }
  for _, key in ipairs({ "max_new_tokens", "temperature", "top_p", "top_k", "min_p", "stop" }) do
    settings[key] = self.options[key]
  end
  tables.overlay(settings, check.type(options or {}, "table", "sample: the options"))
  self.engine = self.engine or require("rille.engine").new(self.model, tokenizer)
  self.draws = self.draws + 1
  local ids = require("rille.tasks.text.data.prompts").encode_one(prompt, self.engine.format, self.options)
  return unpack(tables.pluck(self.engine:generate({ ids }, settings), "text"))
end

---@return string
function BackgroundRun:__tostring()
  local progress = self.run and self.run._progress or "no step yet"
  return ("%s, %s: %s"):format(self.recipe, self.status, self.message or progress)
end

return BackgroundRun
