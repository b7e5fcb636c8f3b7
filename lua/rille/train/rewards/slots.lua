--- A limit on how many tasks do something at once. A freed slot goes straight to the task that has waited longest, so
--- none is overtaken.
local async = require("rille.base.async")
local errors = require("rille.base.errors")

---@class rille.Slots
---@field package free integer
---@field package queue table<integer, { wake: function?, is_served: boolean? }>
---@field package first integer
---@field package last integer
local Slots = {}
Slots.__index = Slots

---@param count integer
---@return rille.Slots
function Slots.new(count)
  return setmetatable({ free = count, queue = {}, first = 1, last = 0 }, Slots)
end

--- Frees a slot that `acquire` gave.
function Slots:release()
  while self.first <= self.last do
    local waiter = self.queue[self.first]
    self.queue[self.first], self.first = nil, self.first + 1
    if waiter.wake then
      waiter.is_served = true
      return waiter.wake()
    end
  end
  self.free = self.free + 1
end

--- Waits for a slot.
function Slots:acquire()
  if self.free > 0 then
    self.free = self.free - 1
    return
  end
  local waiter = {}
  local ok, err = pcall(async.wait, function(done)
    waiter.wake, self.last = done, self.last + 1
    self.queue[self.last] = waiter
    return function()
      waiter.wake = nil
    end
  end)
  if not ok then
    if waiter.is_served then -- and cancelled before it could run
      self:release()
    end
    error(err, 0)
  end
end

--- Waits for a slot, and holds it while `fn(...)` runs, however that ends.
---@param fn function
---@param ... any
---@return any result the first result of `fn`
function Slots:with(fn, ...)
  self:acquire()
  return errors.finally(function()
    self:release()
  end, fn, ...)
end

return Slots
