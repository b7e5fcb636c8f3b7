--- `rille.async`: tasks, and the things that they can wait for.
local TaskGroup = require("rille.base.async.task_group")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local scheduler = require("rille.base.async.scheduler")
local uv = require("luv")

local async = { wait = scheduler.wait, run = scheduler.run }

local current = scheduler.current

--- Whether Ctrl-C was pressed and has not been raised yet.
---@return boolean
function async.interrupt_pending()
  return current()._group:interrupt_pending()
end

--- Raises a pending Ctrl-C. Kernels and waits call this.
function async.check_interrupt()
  current()._group:check_interrupt()
end

--- With a function, Ctrl-C calls that once and raises nothing: the caller polls `interrupt_pending`, and stops at a
--- point of its choice. With nil, it raises again.
---@param notice? function
function async.defer_interrupts(notice)
  current()._group.deferral = notice and { notice = notice }
end

--- Waits for that long, while other tasks run.
---@param seconds number
function async.sleep(seconds)
  check.number(seconds, "sleep: seconds", 0)
  async.wait(function(done)
    local timer = assert(uv.new_timer())
    uv.update_time() -- the loop's clock stands still while Lua computes
    timer:start(math.ceil(seconds * 1000), 0, function()
      timer:close()
      done()
    end)
    return function()
      timer:close()
    end
  end)
end

--- Waits in a list, until that is given to `_wake_all`. A waiter is only told to look again.
---@param waiters function[]
function async._wait_in(waiters)
  async.wait(function(done)
    table.insert(waiters, done)
  end)
end

--- In the order in which they came, which is then the order in which they look.
---@param waiters function[]
function async._wake_all(waiters)
  for i = 1, #waiters do
    waiters[i]()
    waiters[i] = nil
  end
end

--- Lets other tasks, timers and sockets run if they have not for a while. Long computations call this often.
function async.breathe()
  if scheduler.is_slice_over() and not current().state.graph then
    async.sleep(0)
  end
end

--- The running task's own values, which base/task_local.lua declares.
---@return rille.TaskLocals
function async.state()
  return current().state
end

--- The values that the running task shares with the rest of its task group.
---@return rille.Shared
function async._shared()
  return current()._group.shared
end

--- Whether the running task has been cancelled.
---@return boolean
function async.is_cancelled()
  return current()._cancelled == true
end

--- Starts `fn(...)` as a task. It first runs when the caller next waits.
---@param fn function
---@param ... any
---@return rille.Task
function async.spawn(fn, ...)
  local task = scheduler.spawn(current()._group, check.type(fn, "function", "spawn: the task"), ...)
  local inherited = current().state
  task.state.user_call = inherited.user_call
  task.state.queue_listeners = inherited.queue_listeners
  return task
end

--- As `spawn`, in a task group of its own: what stops the caller's tasks leaves this one alone.
---@param shared rille.Shared
---@param fn function
---@param ... any
---@return rille.Task
function async._spawn_apart(shared, fn, ...)
  return scheduler.spawn(TaskGroup.new(shared), fn, ...)
end

--- Calls `fn(...)`, which may wait even if the running task is cancelled: to clean up. It must bound its own time.
---@param fn function
---@param ... any
---@return any result the first result of `fn`
function async._shielded(fn, ...)
  local task = current()
  task._is_shielded = true
  return errors.finally(function()
    task._is_shielded = false
  end, fn, ...)
end

--- Waits for the tasks of this task group that are cleaning up.
function async._await_clean_ups()
  repeat
    async.sleep(0.001) -- the first time, for them to begin
    local is_any_left = false
    for task in pairs(current()._group.tasks) do
      is_any_left = is_any_left or task._is_shielded == true
    end
  until not is_any_left
end

--- Whether Ctrl-C is meant for the running task.
---@return boolean
function async._is_foreground()
  return current()._group == TaskGroup.foreground
end

-- The rest are built on this module, so they load on first use.

--- Runs `fn(...)` as a task, and gives true and its results; or cancels it after that long, and gives false. The time
--- that its programs wait for their turn does not count.
---@param seconds number
---@param fn function
---@param ... any
---@return boolean finished
---@return any ...
function async.timeout(seconds, fn, ...)
  local clock = { seconds = check.number(seconds, "timeout: seconds", 0) }
  return require("rille.base.async.timeout")(clock, check.type(fn, "function", "timeout: the task"), ...)
end

--- Runs `fn(item, index)` as a task for each item, and gives their first results in order. The first error cancels the
--- other tasks and is raised.
---@param list any[]
---@param fn fun(item: any, index: integer): any
---@return any[]
function async.map(list, fn)
  return require("rille.base.async.map")(list, fn)
end

--- A queue between tasks that holds at most so many values.
---@param capacity integer
---@return rille.Channel
function async.channel(capacity)
  return require("rille.base.async.channel").new(capacity)
end

--- Runs a program, with no shell, and waits for it to end, whatever its status. It raises if the program cannot
--- start, or fails after Ctrl-C. Cancelling the task kills it and its children, except those that left its process
--- group. A child that holds none of its outputs may outlive a program that has ended, as a daemon does.
---@param command string[] the program, which is looked up in PATH, and its arguments
---@param options? rille.ExecOptions
---@return rille.ExecResult
function async.exec(command, options)
  return require("rille.base.async.process").exec(command, options)
end

--- Makes an HTTP request, and gives the reply whatever its status; or nil and why no whole reply came.
---@param url string
---@param options? rille.http.Options
---@return rille.http.Reply?
---@return rille.http.Failure?
function async.request(url, options)
  return require("rille.base.http").request(url, options)
end

return async
