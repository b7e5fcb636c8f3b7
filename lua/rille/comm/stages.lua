--- Sending between the stages of pipeline parallelism, which may be of unequal width. Leaders send to each other, and
--- a stage learns what its leader received by a broadcast.
local check = require("rille.base.check")
local create = require("rille.tensor.create")
local errors = require("rille.base.errors")

--- A ring of pipeline stages: forward from the last is the first. A stage's first rank leads it.
---@class rille.Stages
---@field index integer the number of this rank's stage, from 1
---@field count integer the number of stages
---@field group rille.ProcessGroup the ranks of this stage
---@field package leaders table<integer, rille.ProcessGroup> by direction, so that the two never share an order
local Stages = { __name = "stages" }
Stages.__index = Stages

local FORWARD, BACKWARD = 1, -1

--- The dtype is f32 by default. With `async` a receive returns at once, and its tensor is filled when it is awaited.
---@alias rille.StageOptions { dtype: rille.Dtype?, async: boolean? }

---@param world rille.ProcessGroup
---@param widths integer[]
---@return rille.Stages
function Stages.new(world, widths)
  local total, index = 0, 0
  for i, width in ipairs(check.list(widths, "stages: the widths")) do
    if world.rank >= total then
      index = i
    end
    total = total + check.integer(width, "stages: width " .. i, 1)
  end
  if #widths < 2 then
    errors.raise("stages: a pipeline needs at least two stages, got %d", #widths)
  elseif total ~= world.size then
    local text = "stages: the widths %s add up to %d, but there are %d ranks"
    errors.raise(text, table.concat(widths, ", "), total, world.size)
  end
  local group = world:split(index)
  local leaders = {}
  for _, direction in ipairs({ FORWARD, BACKWARD }) do
    leaders[direction] = world:split(group.rank == 0 and -1 or world.rank)
  end
  return setmetatable({ index = index, count = #widths, group = group, leaders = leaders }, Stages)
end

---@param self rille.Stages
---@param name string
---@param direction integer
---@param tensor rille.Tensor
---@return rille.Work?
local function send(self, name, direction, tensor)
  check.self(self, Stages, name)
  if self.group.rank == 0 then
    return self.leaders[direction]:send(tensor, (self.index - 1 + direction) % self.count, { async = true })
  end
end

--- A receive that was posted, and the broadcast that is to follow it.
---@class rille.StageReceipt
---@field package group rille.ProcessGroup
---@field package tensor rille.Tensor
---@field package receive? rille.Work the leader's
---@field package broadcast? rille.Work
local Receipt = { __name = "handle of a receive" }
Receipt.__index = Receipt

--- Waits for the tensor. The ranks of a stage must await their receives in the same order. Awaiting twice is harmless.
---@return rille.Tensor
function Receipt:await()
  check.self(self, Receipt, "await")
  if self.receive then
    self.receive:await()
  end
  self.broadcast = self.broadcast or self.group:broadcast(self.tensor, 0, { async = true })
  self.broadcast:await()
  return self.tensor
end

---@param self rille.Stages
---@param name string
---@param direction integer
---@param shape integer[]
---@param options? rille.StageOptions
---@return rille.Tensor
---@return rille.StageReceipt?
local function receive(self, name, direction, shape, options)
  check.self(self, Stages, name)
  options = check.options(options, { "dtype", "async" }, name)
  local tensor = errors.at(name, create.zeros, shape, { dtype = options.dtype })
  local receipt = setmetatable({ group = self.group, tensor = tensor }, Receipt)
  if self.group.rank == 0 then
    receipt.receive = self.leaders[direction]:recv(tensor, (self.index - 1 - direction) % self.count, { async = true })
  end
  if options.async then
    return tensor, receipt
  end
  return receipt:await()
end

--- On a stage's leader, starts sending the tensor to the next stage. Does nothing on its other ranks.
---@param tensor rille.Tensor
---@return rille.Work? work on the leader
function Stages:send_forward(tensor)
  return send(self, "send_forward", FORWARD, tensor)
end

--- As `send_forward`, to the stage before.
---@param tensor rille.Tensor
---@return rille.Work? work on the leader
function Stages:send_backward(tensor)
  return send(self, "send_backward", BACKWARD, tensor)
end

--- Receives what the stage before has sent forward. Every rank of this stage must call it, and gets the tensor.
---@param shape integer[]
---@param options? rille.StageOptions
---@return rille.Tensor tensor
---@return rille.StageReceipt? receipt with `async`
function Stages:recv_forward(shape, options)
  return receive(self, "recv_forward", FORWARD, shape, options)
end

--- As `recv_forward`, for what the next stage has sent backward.
---@param shape integer[]
---@param options? rille.StageOptions
---@return rille.Tensor tensor
---@return rille.StageReceipt? receipt with `async`
function Stages:recv_backward(shape, options)
  return receive(self, "recv_backward", BACKWARD, shape, options)
end

return Stages
