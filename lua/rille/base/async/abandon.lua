--- Work that is given up after Ctrl-C if it only waits, since what it waits for may never come.
local async = require("rille.base.async")
local errors = require("rille.base.errors")
local scheduler = require("rille.base.async.scheduler")
local uv = require("luv")

local IDLE_SECONDS, LOOK_MILLISECONDS = 1, 100

--- Gives the results of `fn(...)`. Once Ctrl-C is pending and no task has had work for a second in all, it cancels
--- the call and raises the interrupt. Work that is costly to drop restarts that second by changing `state.progress`.
---@param fn function
---@param ... any
---@return any ...
return function(fn, ...)
  local task = async.spawn(fn, ...)
  task.state = async.state() -- it stands in for the caller, whose scope and no-grad flag hold on
  local idle_before, progress, is_abandoned
  local timer = assert(uv.new_timer())
  timer:start(LOOK_MILLISECONDS, LOOK_MILLISECONDS, function()
    if task._group:interrupt_pending() then
      if not idle_before or progress ~= task.state.progress then
        idle_before, progress = scheduler.idle_seconds(), task.state.progress
      end
      if scheduler.idle_seconds() - idle_before > IDLE_SECONDS then
        is_abandoned = true
        task:cancel()
      end
    end
  end)
  timer:unref() -- or it would hide a deadlock
  local outcome = scheduler.pack(pcall(task.await, task))
  timer:close()
  task:cancel()
  if outcome[1] then
    return unpack(outcome, 2, outcome.n)
  elseif is_abandoned and not async.is_cancelled() then
    errors.interrupted("interrupted while the step was only waiting")
  end
  error(outcome[2], 0)
end
