-- Reading `rille.memory()` without racing the collector. A cycle that runs meanwhile frees tensors at moments of its
-- own, and takes them off their scope's weak list some time before it does.
local rille = require("rille")

local memory = {}

-- The bytes of the tensors that can still be reached.
function memory.live(device)
  collectgarbage()
  collectgarbage() -- for what only the first cycle's finalizers held
  return rille.memory(device).live
end

local function resume(ok, ...)
  collectgarbage("restart")
  if not ok then
    error((...), 0)
  end
  return ...
end

-- Calls `fn(before)` with the collector stopped, where `before` is `memory.live(device)`, and gives its results.
function memory.uncollected(fn, device)
  local before = memory.live(device)
  collectgarbage("stop")
  return resume(pcall(fn, before))
end

-- The bytes of tensors that `fn()` leaves behind with no help from the collector, and then its result.
function memory.added_by(fn)
  return memory.uncollected(function(before)
    local result = fn()
    return rille.memory().live - before, result
  end)
end

return memory
