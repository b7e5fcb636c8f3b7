--- Waiting for work on another thread or device, which wakes the host's loop when it is done.
local async = require("rille.base.async")
local uv = require("luv")

--- Work that fails may wake nobody, so a wait also looks this often.
local MILLISECONDS = 200

--- Suspends the task until `look` gives anything but nil, and returns that. `look` must not raise.
---@param look fun(): any
---@return any
return function(look)
  return async.wait(function(done)
    -- A loop that is woken runs its check handles.
    local timer, after_waking = assert(uv.new_timer()), assert(uv.new_check())
    local function close()
      timer:close()
      after_waking:close()
    end
    local function try()
      local outcome = look()
      if outcome ~= nil then
        close()
        done(outcome)
      end
    end
    timer:start(MILLISECONDS, MILLISECONDS, try)
    after_waking:start(try)
    return close
  end)
end
