--- Tasks: coroutines on the host's libuv loop. Loop callbacks only mark tasks as ready, and tasks resume outside
--- `uv.run`. So where a yield is impossible (inside `require`, a sort, or a user's own coroutine), a wait can turn
--- the loop itself.
local TaskGroup = require("rille.base.async.task_group")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local host = require("rille.host")
local uv = require("luv")

local scheduler = {}

--- A function that runs while the others wait.
---@class rille.Task
---@field state rille.TaskLocals
---@field _group rille.TaskGroup
---@field _outcome? table what xpcall returned, with its count in `n`
---@field _cancelled? boolean
---@field _is_shielded? boolean it goes on waiting although it is cancelled
---@field package refusals? integer waits that it has begun since it was cancelled
---@field package thread? thread
---@field package watchers function[]
---@field package give_up? function abandons the wait that the task is in
local Task = { __name = "task" }
Task.__index = Task

local CANCELLED = "task cancelled"
local BREATH_NANOSECONDS = 20e6
--- A wait that cannot yield stays on the C stack while other tasks run. One inside `gsub` takes about 9 KB of it.
local MOST_NESTED_WAITS = 400
--- A cancelled task that begins more waits than this is in a loop that catches its cancellation.
local MOST_REFUSALS = 1000

--- Outside all tasks, this stands for the host's own caller.
---@type rille.Task
local current = setmetatable({ state = {}, watchers = {}, _group = TaskGroup.foreground }, Task)
---@type rille.Task[]
local ready = {}
local next_ready, last_ready = 1, 0
--- Failed tasks that nobody has awaited yet.
---@type rille.Task[]
local unobserved = {}
--- Each task gets a whole slice, or of two that compute the second would starve.
local slice_started = uv.hrtime()
--- When the application wants its thread back.
local deadline = math.huge
--- Whether the loop is in a turn that may sleep.
local is_idling = false
local nested_waits = 0
--- Spent in tasks.
local busy_nanoseconds = 0

---@param ... any
---@return table
local function pack(...)
  return { n = select("#", ...), ... }
end
scheduler.pack = pack

---@param task rille.Task
local function make_ready(task)
  last_ready = last_ready + 1
  ready[last_ready] = task
end

---@param task rille.Task
local function resume(task)
  local previous, started = current, uv.hrtime()
  current, slice_started = task, started
  assert(coroutine.resume(task.thread))
  current = previous
  busy_nanoseconds = busy_nanoseconds + (uv.hrtime() - started)
  if coroutine.status(task.thread) == "suspended" and not (task.give_up or task._outcome) then
    make_ready(task) -- a bare coroutine.yield gives way to other tasks
  end
end

--- Resumes the tasks that are ready now, but not those that they make ready. The first runs however late it is.
local function run_ready()
  local round_end = last_ready
  while next_ready <= round_end do
    local task = ready[next_ready]
    ready[next_ready] = nil
    next_ready = next_ready + 1
    resume(task)
    if uv.hrtime() >= deadline then
      return
    end
  end
end

---@generic T
---@param list T[]
---@param is_meant fun(item: T): boolean
local function remove_from(list, is_meant)
  for i = #list, 1, -1 do
    if is_meant(list[i]) then
      table.remove(list, i)
    end
  end
end

local function raise_unobserved()
  if unobserved[1] then
    unobserved[1]:await()
  end
end

---@param may_sleep boolean
local function turn_loop(may_sleep)
  is_idling = may_sleep
  uv.run(may_sleep and "once" or "nowait")
  is_idling = false
  slice_started = uv.hrtime()
  local err = host.callback_error
  if err ~= nil then
    host.callback_error = nil
    error(err, 0)
  end
end

--- Runs tasks and the loop until `is_done()`.
---@param is_done fun(): any
local function turn_until(is_done)
  while not is_done() do
    run_ready()
    current._group:check_interrupt()
    local idle = next_ready > last_ready and not is_done()
    if idle and not uv.loop_alive() then
      raise_unobserved() -- the likelier cause
      errors.raise("deadlock: every task waits, and nothing is left that could wake one")
    end
    turn_loop(idle)
  end
end

---@param task rille.Task
---@param outcome table
local function finish(task, outcome)
  task._outcome = outcome
  task._group.tasks[task] = nil
  if not outcome[1] and not task._cancelled then
    unobserved[#unobserved + 1] = task
  end
  for _, done in ipairs(task.watchers) do
    done()
  end
end

---@param task rille.Task the running one
---@return boolean
local function can_yield(task)
  ---@diagnostic disable-next-line: deprecated
  return coroutine.running() == task.thread and coroutine.isyieldable()
end

---@param task rille.Task
---@return boolean
local function must_stop(task)
  return task._cancelled == true and not task._is_shielded
end

--- Raises the running task's cancellation. A loop that retries until it succeeds would hold the process for ever, so
--- such a task ends where it is, and is never resumed.
---@param task rille.Task
local function refuse(task)
  task.refusals = (task.refusals or 0) + 1
  if task.refusals > MOST_REFUSALS and can_yield(task) then
    finish(task, pack(false, CANCELLED))
    coroutine.yield()
  end
  error(CANCELLED, 0)
end

--- Suspends the calling task until `done` is called, and returns the values given to it. `start` begins the work. It
--- may return a function that abandons the work, which is called if the task is cancelled first.
--- Loop callbacks should do no more than call `done`: an error inside one belongs to no task, and fails the command.
---@param start fun(done: fun(...)): function?
---@return any ...
function scheduler.wait(start)
  local task = current
  if must_stop(task) then
    refuse(task)
  elseif task.state.graph then
    errors.raise("a task cannot wait while it records a graph")
  end
  local results, woken, suspended
  local function wake()
    if suspended and not woken then
      make_ready(task)
    end
    woken = true
    if is_idling then
      uv.stop() -- after a timer's callback, the loop would otherwise sleep until some other event
    end
  end
  local abandon = start(function(...)
    results = results or pack(...)
    wake()
  end)
  local function give_up()
    if abandon and not results then
      abandon()
    end
    abandon = nil
    wake()
  end
  local ok, err = true, nil
  task.give_up = give_up
  if can_yield(task) then
    suspended = true
    if not woken then
      coroutine.yield()
    end
  elseif nested_waits == MOST_NESTED_WAITS then
    ok, err = pcall(errors.raise, "too many tasks wait inside gsub, sort or a coroutine at once; wait outside it")
  else
    nested_waits = nested_waits + 1
    ok, err = pcall(turn_until, function()
      return woken
    end)
    nested_waits = nested_waits - 1
  end
  task.give_up = nil
  if results and ok and not must_stop(task) then
    return unpack(results, 1, results.n)
  end
  give_up()
  error(err or CANCELLED, 0)
end

--- The running task.
---@return rille.Task
function scheduler.current()
  return current
end

--- A clock that stands still while any task runs.
---@return number
function scheduler.idle_seconds()
  return (uv.hrtime() - busy_nanoseconds) / 1e9
end

--- Whether the running task should give way.
---@return boolean
function scheduler.is_slice_over()
  local now = uv.hrtime()
  return now - slice_started > BREATH_NANOSECONDS or now > deadline
end

---@param group rille.TaskGroup
---@param fn function
---@param ... any
---@return rille.Task
local function new_task(group, fn, ...)
  local arguments = pack(...)
  local task = setmetatable({ state = {}, watchers = {}, _group = group }, Task)
  group.tasks[task] = true
  task.thread = coroutine.create(function()
    if task._cancelled then
      return finish(task, pack(false, CANCELLED))
    end
    finish(task, pack(xpcall(fn, errors.trace, unpack(arguments, 1, arguments.n))))
  end)
  return task
end

---@param group rille.TaskGroup
---@param fn function
---@param ... any
---@return rille.Task
function scheduler.spawn(group, fn, ...)
  local task = new_task(group, fn, ...)
  make_ready(task)
  return task
end

--- Waits for the task, and returns its results or raises its error.
---@return any ...
function Task:await()
  check.self(self, Task, "await")
  if not self._outcome then
    scheduler.wait(function(done)
      self.watchers[#self.watchers + 1] = done
      return function()
        remove_from(self.watchers, function(other)
          return other == done
        end)
      end
    end)
  end
  local outcome = assert(self._outcome)
  if outcome[1] then
    return unpack(outcome, 2, outcome.n)
  end
  remove_from(unobserved, function(failed)
    return failed == self
  end)
  error(self._cancelled and CANCELLED or outcome[2], 0)
end

--- Makes the task's current wait, and any later one, raise "task cancelled". Does nothing to a finished task.
function Task:cancel()
  check.self(self, Task, "cancel")
  if not self._outcome then
    self._cancelled = true
    if self.give_up and not self._is_shielded then
      self.give_up()
    end
  end
end

--- Runs `fn` as a task to its end. Tasks that it spawned last still get to start, and an error in a task that nobody
--- awaited is raised here, so none is lost.
---@param fn function
---@param ... any
---@return any ...
function scheduler.run(fn, ...)
  local task = scheduler.spawn(current._group, fn, ...)
  local ok, err = pcall(turn_until, function()
    return task._outcome
  end)
  if not ok then
    task:cancel()
    error(err, 0)
  end
  local results = pack(task:await())
  run_ready()
  raise_unobserved()
  return unpack(results, 1, results.n)
end

--- From outside all tasks: runs `fn(...)` at once, as a new task group in the foreground, and other tasks only while it
--- waits. The tasks that it starts outlive it, unless Ctrl-C ends it.
---@param fn function
---@param ... any
---@return any ...
function scheduler.call(fn, ...)
  local caller, outer = current, current._group
  local group = TaskGroup.new(outer.shared)
  local task = new_task(group, fn, ...)
  TaskGroup.foreground, caller._group = group, group
  resume(task)
  local ok, err = pcall(turn_until, function()
    return task._outcome or group.was_interrupted
  end)
  TaskGroup.foreground, caller._group = outer, outer
  if group.was_interrupted then
    group:cancel()
    remove_from(unobserved, function(failed)
      return failed._group == group and errors.status(failed._outcome[2]) == 130
    end)
  end
  if not ok then
    task:cancel()
    error(err, 0)
  elseif not task._outcome then
    task:cancel()
    errors.interrupted()
  end
  return task:await()
end

--- From outside all tasks: runs those that can run, for about so long, and never sleeps.
---@param seconds number
---@return boolean is_ready whether one could go on at once
function scheduler.poll(seconds)
  deadline = uv.hrtime() + seconds * 1e9
  local ok, err = pcall(function()
    turn_loop(false)
    repeat
      run_ready()
      turn_loop(false)
    until next_ready > last_ready or uv.hrtime() > deadline
  end)
  deadline = math.huge
  if not ok then
    error(err, 0)
  end
  return next_ready <= last_ready
end

--- Raises the error of a task that has failed with nobody waiting for it, if there is one.
---@param group? rille.TaskGroup to which it must belong
function scheduler.raise_unwatched(group)
  for _, task in ipairs(unobserved) do
    if not task.watchers[1] and (not group or group == task._group) then
      task:await()
    end
  end
end

scheduler.must_stop, scheduler.run_ready, scheduler.turn_until = must_stop, run_ready, turn_until

return scheduler
