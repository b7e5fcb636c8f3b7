--- The pipeline schedule: several micro-batches are under way, of which only one runs at a time. One gives way only
--- where it says so, so the order of their work, and with it every sum, is the same in each run.
local async = require("rille.base.async")

local schedule = {}

---@alias rille.Worker { wake: function? }

---@param queue rille.Worker[] the first is running
---@param worker rille.Worker
local function wait_for_turn(queue, worker)
  if queue[1] ~= worker then
    async.wait(function(done)
      worker.wake = done
    end)
  end
end

---@param queue rille.Worker[]
---@return rille.Worker
local function leave(queue)
  local worker = table.remove(queue, 1)
  if queue[1] and queue[1].wake then
    queue[1].wake()
  end
  return worker
end

--- Lets each of the others run until it gives way too. Does nothing outside `each`.
function schedule.give_way()
  local queue = async.state().pipeline_queue
  if queue then
    local worker = leave(queue)
    table.insert(queue, worker)
    wait_for_turn(queue, worker)
  end
end

--- Calls `fn` for each item, starting them in order, with up to `width` under way.
---@param items any[]
---@param width integer
---@param fn fun(item: any)
function schedule.each(items, width, fn)
  local queue, started = {}, 0
  local no_grad = async.state().no_grad
  for i = 1, width do
    queue[i] = {}
  end
  async.map({ unpack(queue) }, function(worker)
    async.state().pipeline_queue = queue
    async.state().no_grad = no_grad
    wait_for_turn(queue, worker)
    while started < #items do
      started = started + 1
      fn(items[started])
    end
    leave(queue)
  end)
end

return schedule
