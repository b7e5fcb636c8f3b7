--- The clock of every timeout. It stands still while the task's programs wait in a job queue.
local async = require("rille.base.async")
local scheduler = require("rille.base.async.scheduler")
local uv = require("luv")

---@class rille.Clock
---@field seconds? number no limit if nil
---@field tick? number seconds between looks at the time; a look that comes late still counts for only one tick
---@field is_paused? fun(): boolean asked at each look

--- Runs `fn(...)` as a task, and gives true and its results. If the time runs out, it cancels the task and gives false,
--- even where `fn` catches its cancellation.
---@param clock rille.Clock
---@param fn function
---@param ... any
---@return boolean finished
---@return any ...
return function(clock, fn, ...)
  local task, timer = async.spawn(fn, ...), assert(uv.new_timer())
  local left = math.ceil(1000 * (clock.seconds or 0)) -- in milliseconds, as is the loop's time
  local tick = clock.tick and math.ceil(1000 * clock.tick) or left
  local holds = 1 -- the clock runs while there is none
  local tick_started, is_late

  local function count(milliseconds)
    if not (clock.is_paused and clock.is_paused()) then
      left = left - math.min(milliseconds, tick, left)
    end
  end
  local function start_tick()
    tick_started = uv.now()
    timer:start(math.min(tick, left), 0, function()
      count(tick)
      is_late = left == 0
      if is_late then
        scheduler.spawn(task._group, task.cancel, task) -- as a task, so that a reply that has just come goes first
      else
        start_tick()
      end
    end)
  end
  local function hold(is_held)
    holds = holds + (is_held and 1 or -1)
    uv.update_time()
    if holds == 0 then
      start_tick()
    elseif timer:is_active() then
      timer:stop()
      count(uv.now() - tick_started)
    end
  end

  if clock.seconds then
    task.state.queue_listeners = { hold, unpack(task.state.queue_listeners or {}) }
    scheduler.spawn(task._group, hold, false) -- runs once `fn` has had its first turn
  end
  local outcome = scheduler.pack(pcall(task.await, task))
  local timed_out = is_late and task._outcome and task._cancelled and not scheduler.must_stop(scheduler.current())
  hold(true)
  timer:close()
  task:cancel()
  if timed_out then
    return false
  elseif not outcome[1] then
    error(outcome[2], 0)
  end
  return unpack(outcome, 1, outcome.n)
end
