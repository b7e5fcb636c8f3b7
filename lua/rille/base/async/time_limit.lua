--- A limit on the time that users' code, such as a reward or an episode, may wait.
local async = require("rille.base.async")
local errors = require("rille.base.errors")
local timeout = require("rille.base.async.timeout")

--- The limit passes in ticks. While the process computes or saves, no reply can be heard; however long that takes, it
--- uses up one tick.
local FEWEST_TICKS, LONGEST_TICK = 10, 1

--- Runs `fn(argument)` as a task, and gives what `pcall` does, in a list; nil if the time ran out.
---@param seconds number 0 for no limit
---@param fn function
---@param argument any
---@param is_paused? fun(): boolean
---@return any[]?
return function(seconds, fn, argument, is_paused)
  local clock = {}
  if seconds > 0 then
    clock = { seconds = seconds, tick = math.min(seconds / FEWEST_TICKS, LONGEST_TICK), is_paused = is_paused }
  end
  local _, results = timeout(clock, function()
    async.state().user_call = true
    return { xpcall(fn, errors.trace, argument) }
  end)
  return results
end
