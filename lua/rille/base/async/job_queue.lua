--- A queue for jobs of which only so many can run at once, first come first served. Time in it counts for no timeout.
--- Jobs start from the loop's callbacks and not from their tasks, since a task that waits where Lua cannot yield goes
--- on only after those that began to wait later.
local async = require("rille.base.async")

---@class rille.JobQueue
---@field running integer
---@field package capacity integer
---@field package first? rille.QueuedJob
---@field package last? rille.QueuedJob
local JobQueue = {}
JobQueue.__index = JobQueue

--- Hears when a task's programs start to wait in a queue, and when they stop. It may be called outside all tasks.
---@alias rille.OnQueue fun(is_queued: boolean)

---@class rille.QueuedJob
---@field start fun(release: fun()): function?, any
---@field fail fun(err: any)
---@field listeners rille.OnQueue[]
---@field is_queued boolean
---@field stop? function
---@field next? rille.QueuedJob

--- The jobs that each listener hears of.
---@type table<rille.OnQueue, { queued: integer, running: integer, is_held_up: boolean }>
local counts = setmetatable({}, { __mode = "k" })

--- A listener is held up only while none of its jobs runs. Otherwise jobs that hang could fill the queue's places,
--- while those behind them kept their timeout from ever coming.
---@param job rille.QueuedJob
---@param queued integer the change in that count
---@param running integer
local function tell_listeners(job, queued, running)
  for _, on_queue in ipairs(job.listeners) do
    local count = counts[on_queue] or { queued = 0, running = 0, is_held_up = false }
    counts[on_queue] = count
    count.queued = count.queued + queued
    count.running = count.running + running
    local is_held_up = count.queued > 0 and count.running == 0
    if is_held_up ~= count.is_held_up then
      count.is_held_up = is_held_up
      on_queue(is_held_up)
    end
  end
end

---@param capacity integer
---@return rille.JobQueue
function JobQueue.new(capacity)
  return setmetatable({ capacity = capacity, running = 0 }, JobQueue)
end

--- Whether the job has left the queue, by starting or by failing.
---@param job rille.QueuedJob
---@return boolean
---@package
function JobQueue:try(job)
  if self.running >= self.capacity then
    return false
  end
  local stop, err = job.start(function()
    self.running = self.running - 1
    tell_listeners(job, 0, -1)
    self:advance()
  end)
  if not stop and not err then
    return false
  end
  local started = stop and 1 or 0
  self.running = self.running + started
  tell_listeners(job, job.is_queued and -1 or 0, started)
  job.is_queued = false
  job.stop = stop
  if err then
    job.fail(err)
  end
  return true
end

---@package
function JobQueue:advance()
  while self.first and (not self.first.is_queued or self:try(self.first)) do
    self.first = self.first.next
  end
  if not self.first then
    self.last = nil
  end
end

--- Calls `start` now or in its turn. That gives a function which stops the job, and later calls `release`; or gives nil
--- and an error, which goes to `fail`; or, while other jobs run, may give nothing, to be tried again after one of them.
---@param start fun(release: fun()): function?, any
---@param fail fun(err: any)
---@return fun() abandon takes the job out of the queue, or stops it
function JobQueue:submit(start, fail)
  local job = { start = start, fail = fail, listeners = async.state().queue_listeners or {}, is_queued = false }
  if self.first or not self:try(job) then
    if self.last then
      self.last.next = job
    end
    self.first = self.first or job
    self.last = job
    job.is_queued = true
    tell_listeners(job, 1, 0)
  end
  return function()
    if job.is_queued then
      job.is_queued = false
      tell_listeners(job, -1, 0)
    elseif job.stop then
      job.stop()
    end
  end
end

return JobQueue
