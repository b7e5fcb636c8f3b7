--- Lets rank 0 work alone, as when it writes a checkpoint or is the edge of a split model, and still use methods that
--- every rank must call: it names each such call, and the others make it too, as in an RPC.
local async = require("rille.base.async")
local errors = require("rille.base.errors")
local messages = require("rille.comm.messages")
local scope = require("rille.tensor.scope")

---@class rille.Mirror
---@field is_leading boolean
---@field objects table[] what calls can name; every rank adds its own in the same order
---@field package numbers table<table, integer>
---@field package group rille.ProcessGroup of all ranks, and for nothing else
local Mirror = {}
Mirror.__index = Mirror

---@param group rille.ProcessGroup
---@return rille.Mirror
function Mirror.new(group)
  return setmetatable({ group = group, objects = {}, numbers = {}, is_leading = false }, Mirror)
end

---@param object table
---@return integer number
function Mirror:add(object)
  table.insert(self.objects, object)
  self.numbers[object] = #self.objects
  return #self.objects
end

--- Has the ranks that follow, if any, call `object:method(argument)`.
---@param object table
---@param method string
---@param argument? any
function Mirror:tell(object, method, argument)
  if self.is_leading and self.group.size > 1 then
    messages.announce(self.group, { object = self.numbers[object], method = method, argument = argument })
  end
end

--- As `tell`, and calls it here too. The method must not itself tell.
---@param object table
---@param method string
---@param argument? any
---@return any ...
function Mirror:call(object, method, argument)
  self:tell(object, method, argument)
  return object[method](object, argument)
end

--- Ends the others' `follow`. A script that stops with a message under way must abort the job, so this waits; but not
--- after a failure, which may be that a rank has stalled.
---@param outcome rille.Outcome
function Mirror:dismiss(outcome)
  self.is_leading = false
  if self.group.size > 1 then
    messages.announce(self.group, { outcome = outcome }, not outcome.failure)
  end
end

--- An object's `expect` gets each call for it as soon as that arrives, while the one before may still be running.
---@param self rille.Mirror
---@return table
local function next_call(self)
  local call = messages.hear(self.group)
  local object = self.objects[call.object]
  if object and object.expect then
    object:expect(call.method, call.argument)
  end
  return call
end

--- Makes rank 0's calls until it is done.
---@return rille.Outcome
function Mirror:follow()
  local call = next_call(self)
  while not call.outcome do
    local ahead = async.spawn(next_call, self)
    local object = self.objects[call.object]
    scope(function()
      object[call.method](object, call.argument)
    end)
    call = ahead:await()
  end
  return call.outcome
end

--- Calls `fn` on rank 0 alone. Every rank gets its first result, or raises its error.
---@param fn function
---@return any
function Mirror:lead(fn)
  if self.is_leading then
    return (fn())
  end
  local outcome
  if self.group.rank == 0 then
    self.is_leading = true
    outcome = messages.attempt(fn)
    self:dismiss(outcome)
  else
    outcome = self:follow()
  end
  if outcome.failure then
    errors.repeat_here(outcome.failure, outcome.status)
  end
  return outcome.value
end

return Mirror
