--- An FSDP unit: the weights of one block, or those outside the blocks, which are gathered and let go of together.
local gradients = require("rille.parallel.fsdp.gradients")
local meta = require("rille.tensor.meta")
local scope = require("rille.tensor.scope")
local transfer = require("rille.tensor.transfer")

--- By block, and at 0 the weights outside the blocks.
---@alias rille.FsdpUnits table<integer, rille.FsdpUnit>

---@class rille.FsdpUnit
---@field params rille.ShardedParameter[] in order of name
---@field package gathers? rille.Work[] under way
---@field package is_unsharded boolean
local Unit = {}
Unit.__index = Unit

---@return rille.FsdpUnit
function Unit.new()
  return setmetatable({ params = {}, is_unsharded = false }, Unit)
end

--- Starts what `unshard` will wait for.
function Unit:prefetch()
  if self.gathers or self.is_unsharded then
    return
  end
  self.gathers = {}
  for i, param in ipairs(self.params) do
    self.gathers[i] = param.is_sharded
      and scope(function()
        return param.mesh.training.shards:all_gather(transfer.to(param.shard, param.working._device), { async = true })
      end)
  end
end

function Unit:unshard()
  self:prefetch()
  for i, work in ipairs(self.gathers or {}) do
    if work then
      scope(function()
        meta.fill(self.params[i].working, assert(work:await()))
      end)
    end
  end
  self.gathers = nil
  self.is_unsharded = true
end

function Unit:reshard()
  if self.gathers then
    self:unshard()
  end
  for _, param in ipairs(self.params) do
    if self.is_unsharded and param.is_sharded then
      meta.empty(param.working)
    end
  end
  self.is_unsharded = false
end

--- After the unit's backward: sends its gradients on their way.
---@param is_last boolean no more will be added before the update
function Unit:send_gradients(is_last)
  for _, param in ipairs(self.params) do
    if not (param.is_trained and param.full:requires_grad()) then
      param.working:zero_grad()
    end
    gradients.start_scatter(param)
    if is_last and not param.is_sharded then
      gradients.start_sum(param)
    end
  end
  self:reshard()
end

--- Waits for their shards, so that a rank never holds more than a few blocks' whole gradients.
---@param is_last boolean
function Unit:receive_gradients(is_last)
  for _, param in ipairs(self.params) do
    gradients.finish_scatter(param)
    if is_last then
      gradients.start_sum(param)
    end
  end
end

return Unit
