--- Has the groups of one step scored together, for a reward that must see the whole batch. Each prompt's task waits
--- until the others have a group too, or have finished. So under dynamic sampling, each round of redraws is a batch.
local async = require("rille.base.async")
local json = require("rille.base.json")
local tables = require("rille.base.tables")

---@class rille.ScoreBarrier
---@field members integer the tasks that may yet bring a group
---@field package job rille.Job
---@field package waiting table<integer, rille.Group> by the prompt's number
---@field package count integer of those
---@field package is_scored table<rille.Group, boolean>
---@field package waiters function[]
local Barrier = {}
Barrier.__index = Barrier

---@param job rille.Job
---@return rille.ScoreBarrier
function Barrier.new(job)
  return setmetatable({ job = job, members = 0, waiting = {}, count = 0, is_scored = {}, waiters = {} }, Barrier)
end

--- Returns when the group is scored. If that fails, the caller that gets the error must cancel the others.
---@param number integer
---@param group rille.Group
function Barrier:score(number, group)
  self.waiting[number] = group
  self.count = self.count + 1
  while not self.is_scored[group] do
    if self.waiting[number] and self.count == self.members then
      local waiting = self.waiting
      self.waiting, self.count = {}, 0
      self.job:score(tables.map(json.keys(waiting), function(key)
        return waiting[key]
      end))
      for _, scored in pairs(waiting) do
        self.is_scored[scored] = true
      end
      async._wake_all(self.waiters)
    else
      async._wait_in(self.waiters)
    end
  end
end

--- Says that a task will bring no more groups.
function Barrier:leave()
  self.members = self.members - 1
  async._wake_all(self.waiters)
end

return Barrier
