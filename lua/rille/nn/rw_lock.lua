--- A read-write lock that keeps updates away from weights that a pass is reading. Passes give way between layers, so
--- without it another task could change the weights half-way through one.
local async = require("rille.base.async")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")

---@class rille.Tensor
---@field _lock? rille.RwLock

---@class rille.RwLock
---@field package owner { version: integer }
---@field package weights rille.Tensor[]
---@field package readers integer tasks
---@field package holders table<rille.TaskLocals, true> those tasks
---@field package writers integer that wait; they go before new readers
---@field package waiters function[]
local RwLock = {}
RwLock.__index = RwLock

---@param owner { version: integer } whose version each update raises
---@return rille.RwLock
function RwLock.new(owner)
  return setmetatable({ owner = owner, weights = {}, readers = 0, holders = {}, writers = 0, waiters = {} }, RwLock)
end

---@param weight rille.Tensor
function RwLock:guard(weight)
  weight._lock = self
  self.weights[#self.weights + 1] = weight
end

--- A number that rises with every write to a weight, by an optimizer or not, and with every new weight.
---@return number
function RwLock:stamp()
  local total = #self.weights
  for _, weight in ipairs(self.weights) do
    total = total + handle.checked(weight, "a weight of the model")._storage.version
  end
  return total
end

--- Whether the running task is inside `read`.
---@return boolean
function RwLock:is_held()
  return self.holders[async.state()] == true
end

--- Calls `fn(...)` while no update can happen. Calls may nest.
---@param fn function
---@param ... any
---@return any ...
function RwLock:read(fn, ...)
  if self:is_held() then
    return fn(...)
  end
  while self.writers > 0 do
    async._wait_in(self.waiters)
  end
  self.readers = self.readers + 1
  self.holders[async.state()] = true
  return errors.finally(function()
    self.holders[async.state()] = nil
    self.readers = self.readers - 1
    async._wake_all(self.waiters)
  end, fn, ...)
end

--- Returns when no other task reads under any of these locks, and raises their versions. The caller must write before
--- it next waits.
---@param locks rille.RwLock[]
function RwLock.begin_update(locks)
  for _, lock in ipairs(locks) do
    lock.writers = lock.writers + 1
  end
  local ok, err = pcall(function()
    for _, lock in ipairs(locks) do
      while lock.readers > (lock:is_held() and 1 or 0) do
        async._wait_in(lock.waiters)
      end
    end
  end)
  for _, lock in ipairs(locks) do
    lock.owner.version = lock.owner.version + (ok and 1 or 0)
    lock.writers = lock.writers - 1
    async._wake_all(lock.waiters)
  end
  if not ok then
    error(err, 0)
  end
end

return RwLock
