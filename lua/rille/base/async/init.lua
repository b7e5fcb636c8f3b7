--- `rille.async`: tasks, and the things that they can wait for.
local Family = require("rille.base.async.task_group")
local check = require("rille.base.check")
local scheduler = require("rille.base.async.scheduler")
local uv = require("luv")

local async = { wait = scheduler.wait, run = scheduler.run }

local current, pack = scheduler.current, scheduler.pack

--- Whether Ctrl-C was pressed and has not been raised yet.
---@return boolean
function async.interrupt_pending()
  return current()._family:interrupt_pending()
end

--- Raises a pending Ctrl-C. Kernels and waits call this.
function async.check_interrupt()
  current()._family:check_interrupt()
end

--- With a function, Ctrl-C calls that once and raises nothing: the caller polls `interrupt_pending`, and stops at a
--- point of its choice. With nil, it raises again.
---@param notice? function
function async.defer_interrupts(notice)
  current()._family.deferral = notice and { notice = notice }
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

--- Lets other tasks, timers and sockets run if they have not for a while. Long computations call this often.
function async.breathe()
  if scheduler.is_slice_over() and not current().state.graph then
    async.sleep(0)
  end
end

--- The running task's own values.
---@return table
function async.state()
  return current().state
end

--- The values that the running task shares with the rest of its script.
---@return rille.Shared
function async._shared()
  return current()._family.shared
end

--- Whether the running task has been cancelled.
---@return boolean
function async.is_cancelled()
  return current()._cancelled == true
end

--- Hears when a task's programs start to wait in a queue, and when they stop. It may be called outside all tasks.
---@alias rille.OnQueue fun(is_queued: boolean)

--- The running task's `state.on_queue`, after those that its ancestors had when they spawned it.
---@return rille.OnQueue[]
function async._queue_listeners()
  local state = current().state
  local listeners = { unpack(state.outer_on_queue or {}) }
  if state.on_queue then
    table.insert(listeners, state.on_queue)
  end
  return listeners
end

--- Starts `fn(...)` as a task. It first runs when the caller next waits.
---@param fn function
---@param ... any
---@return rille.Task
function async.spawn(fn, ...)
  local task = scheduler.spawn(current()._family, check.type(fn, "function", "spawn: the task"), ...)
  task.state.user_call = current().state.user_call
  task.state.outer_on_queue = async._queue_listeners()
  return task
end

--- As `spawn`, in a family of its own: what stops the caller's tasks leaves this one alone.
---@param shared rille.Shared
---@param fn function
---@param ... any
---@return rille.Task
function async._spawn_apart(shared, fn, ...)
  return scheduler.spawn(Family.new(shared), fn, ...)
end

--- Calls `fn(...)`, which may wait even if the running task is cancelled: to clean up. It must bound its own time.
---@param fn function
---@param ... any
---@return any result the first result of `fn`
function async._shielded(fn, ...)
  local task = current()
  task._is_shielded = true
  local ok, result = pcall(fn, ...)
  task._is_shielded = false
  if not ok then
    error(result, 0)
  end
  return result
end

--- Waits for the tasks of the running task's family that are cleaning up.
function async._await_clean_ups()
  repeat
    async.sleep(0.001) -- the first time, for them to begin
    local is_any_left = false
    for task in pairs(current()._family.tasks) do
      is_any_left = is_any_left or task._is_shielded == true
    end
  until not is_any_left
end

--- Whether Ctrl-C is meant for the running task.
---@return boolean
function async._is_foreground()
  return current()._family == Family.foreground
end

--- Runs `fn(...)` as a task, and gives true and its results; or cancels it after that long, and gives false. The time
--- that its programs wait for their turn does not count.
---@param seconds number
---@param fn function
---@param ... any
---@return boolean finished
---@return any ...
function async.timeout(seconds, fn, ...)
  check.number(seconds, "timeout: seconds", 0)
  local task = async.spawn(check.type(fn, "function", "timeout: the task"), ...)
  local family, deadline, is_over = current()._family, nil, false
  local function ring()
    deadline = uv.hrtime() / 1e9 + seconds
    async.sleep(seconds)
    task:cancel()
  end
  local alarm = scheduler.spawn(family, ring)
  function task.state.on_queue(is_queued)
    if is_queued then
      alarm:cancel()
      seconds = deadline and math.max(0, deadline - uv.hrtime() / 1e9) or seconds
      deadline = nil
    elseif not is_over then
      alarm = scheduler.spawn(family, ring)
    end
  end
  local outcome = pack(pcall(task.await, task))
  local timed_out = task._outcome and task._cancelled and not async.is_cancelled()
  is_over = true
  alarm:cancel()
  task:cancel()
  if timed_out then
    return false -- also if `fn` caught its cancellation, and made a result of that
  elseif not outcome[1] then
    error(outcome[2], 0)
  end
  return unpack(outcome, 1, outcome.n)
end

-- These four are built on this module, so they load on first use.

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

--- Runs a program, with no shell, and waits for it to end, whatever its status. Cancelling the task kills it and its
--- children.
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
