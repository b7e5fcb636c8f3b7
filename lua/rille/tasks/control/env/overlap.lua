--- Calls a function for many items so that their waits overlap, at the cost of one task if none waits.
local async = require("rille.base.async")
local errors = require("rille.base.errors")

--- Calls `fn(item)` for each. The first failure cancels the calls that wait, and is returned with its item.
---@generic T
---@param items T[]
---@param fn fun(item: T)
---@return T? failed
---@return any err
return function(items, fn)
  local workers = {}
  local taken = 0
  local failed, failure
  local function cancel_all()
    taken = #items
    for _, worker in ipairs(workers) do
      worker:cancel()
    end
  end
  local function work()
    -- The next worker starts when this one waits or ends, so it finds work only if this one waits.
    if taken + 1 < #items then
      workers[#workers + 1] = async.spawn(work)
    end
    local item
    local ok, err = xpcall(function()
      while taken < #items do
        taken = taken + 1
        item = items[taken]
        fn(item)
      end
    end, errors.trace)
    if not ok and failed == nil then
      failed, failure = item, err
      cancel_all()
    end
  end
  workers[1] = async.spawn(work)
  for _, worker in ipairs(workers) do
    local ok, err = pcall(worker.await, worker)
    if not ok and failed == nil then
      cancel_all()
      error(err, 0)
    end
  end
  return failed, failure
end
