--- A limit on the time that users' code, such as a reward or an episode, may wait.
local async = require("rille.base.async")
local errors = require("rille.base.errors")
local uv = require("luv")

--- The limit passes in ticks. While the process computes or saves, no reply can be heard; however long that takes, it
--- uses up one tick.
local FEWEST_TICKS, LONGEST_TICK = 10, 1

--- Runs `fn(argument)` as a task, and gives what `pcall` does, in a list; nil if the time ran out, even where `fn`
--- catches its cancellation. The time that its programs wait for their turn does not count.
---@param seconds number 0 for no limit
---@param fn function
---@param argument any
---@param is_paused? fun(): boolean
---@return any[]?
return function(seconds, fn, argument, is_paused)
  local results, is_late, is_queued, was_queued = nil, false, false, false
  local task = async.spawn(function()
    local outcome = { xpcall(fn, errors.trace, argument) }
    results = not is_late and outcome or nil
  end)
  task.state.user_call = true
  function task.state.on_queue(queued)
    is_queued, was_queued = queued, true
  end
  local timer = assert(uv.new_timer())
  if seconds > 0 then
    local ticks = math.max(FEWEST_TICKS, math.ceil(seconds / LONGEST_TICK))
    local milliseconds = math.ceil(1000 * seconds / ticks)
    uv.update_time()
    timer:start(milliseconds, milliseconds, function()
      if not (was_queued or is_paused and is_paused()) then
        ticks = ticks - 1
      end
      was_queued = is_queued
      if ticks == 0 then
        is_late = true
        task:cancel()
      end
    end)
  end
  local ok, err = pcall(task.await, task)
  timer:close()
  task:cancel()
  if not (ok or is_late and task._outcome) then
    error(err, 0)
  end
  return results
end
