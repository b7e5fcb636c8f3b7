--- Keeps updates away from weights that a pass is reading. Passes give way between layers, so without this another
--- task could change the weights half-way through one.
local async = require("rille.base.async")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")

---@class rille.Tensor
---@field _lease? rille.Lease

---@class rille.Lease
---@field package owner { version: integer }
---@field package weights rille.Tensor[]
---@field package readers integer tasks
---@field package holders table<rille.TaskLocals, true> those tasks
---@field package writers integer that wait; they go before new readers
---@field package waiters function[]
local Lease = {}
Lease.__index = Lease

---@param owner { version: integer } whose version each update raises
---@return rille.Lease
function Lease.new(owner)
  return setmetatable({ owner = owner, weights = {}, readers = 0, holders = {}, writers = 0, waiters = {} }, Lease)
end

---@param weight rille.Tensor
function Lease:guard(weight)
  weight._lease, self.weights[#self.weights + 1] = self, weight
end

--- A number that rises with every write to a weight, by an optimizer or not, and with every new weight.
---@return number
function Lease:stamp()
  local total = #self.weights
  for _, weight in ipairs(self.weights) do
    total = total + handle.checked(weight, "a weight of the model")._storage.version
  end
  return total
end

--- Whether the running task is inside `read`.
---@return boolean
function Lease:is_held()
  return self.holders[async.state()] == true
end

---@param self rille.Lease
local function wait_for_change(self)
  async.wait(function(done)
    table.insert(self.waiters, done)
  end)
end

---@param self rille.Lease
---@param role "readers"|"writers"
local function leave(self, role)
  local waiters = self.waiters
  self[role], self.waiters = self[role] - 1, {}
  for _, wake in ipairs(waiters) do
    wake()
  end
end

---@param self rille.Lease
---@param ok boolean
---@param ... any
---@return any ...
local function end_reading(self, ok, ...)
  self.holders[async.state()] = nil
  leave(self, "readers")
  if not ok then
    error((...), 0)
  end
  return ...
end

--- Calls `fn(...)` while no update can happen. Calls may nest.
---@param fn function
---@param ... any
---@return any ...
function Lease:read(fn, ...)
  if self:is_held() then
    return fn(...)
  end
  while self.writers > 0 do
    wait_for_change(self)
  end
  self.readers = self.readers + 1
  self.holders[async.state()] = true
  return end_reading(self, xpcall(fn, errors.trace, ...))
end

--- Returns when no other task reads under any of these leases, and raises their versions. The caller must write before
--- it next waits.
---@param leases rille.Lease[]
function Lease.begin_update(leases)
  for _, lease in ipairs(leases) do
    lease.writers = lease.writers + 1
  end
  local ok, err = pcall(function()
    for _, lease in ipairs(leases) do
      while lease.readers > (lease:is_held() and 1 or 0) do
        wait_for_change(lease)
      end
    end
  end)
  for _, lease in ipairs(leases) do
    lease.owner.version = lease.owner.version + (ok and 1 or 0)
    leave(lease, "writers")
  end
  if not ok then
    error(err, 0)
  end
end

return Lease
