--- The weights of one block, or those outside the blocks: what sharding gathers and lets go of together.
local gradients = require("rille.parallel.fsdp.gradients")
local meta = require("rille.tensor.meta")
local scope = require("rille.tensor.scope")
local transfer = require("rille.tensor.transfer")

---@class rille.Unit
---@field parts rille.Part[] in order of name
---@field package gathers? rille.Work[] under way
---@field package is_filled boolean
local Unit = {}
Unit.__index = Unit

---@return rille.Unit
function Unit.new()
  return setmetatable({ parts = {}, is_filled = false }, Unit)
end

--- Starts what `fill` will wait for.
function Unit:fetch()
  if self.gathers or self.is_filled then
    return
  end
  self.gathers = {}
  for i, part in ipairs(self.parts) do
    self.gathers[i] = part.is_sharded
      and scope(function()
        return part.mesh.training.shards:all_gather(transfer.to(part.stored, part.working._device), { async = true })
      end)
  end
end

function Unit:fill()
  self:fetch()
  for i, work in ipairs(self.gathers or {}) do
    if work then
      scope(function()
        meta.fill(self.parts[i].working, assert(work:await()))
      end)
    end
  end
  self.gathers, self.is_filled = nil, true
end

function Unit:empty()
  if self.gathers then
    self:fill()
  end
  for _, part in ipairs(self.is_filled and self.parts or {}) do
    if part.is_sharded then
      meta.empty(part.working)
    end
  end
  self.is_filled = false
end

--- After the unit's backward: sends its gradients on their way.
---@param is_last boolean no more will be added before the update
function Unit:send_gradients(is_last)
  for _, part in ipairs(self.parts) do
    if not (part.is_trained and part.whole:requires_grad()) then
      part.working:zero_grad()
    end
    gradients.start_scatter(part)
    if is_last and not part.is_sharded then
      gradients.start_sum(part)
    end
  end
  self:empty()
end

--- Waits for their shards, so that a rank never holds more than a few blocks' whole gradients.
---@param is_last boolean
function Unit:receive_gradients(is_last)
  for _, part in ipairs(self.parts) do
    gradients.finish_scatter(part)
    if is_last then
      gradients.start_sum(part)
    end
  end
end

return Unit
