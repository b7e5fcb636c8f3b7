--- Pipeline parallelism, as U-shaped split training. The edge stage has the embedding, the first and last blocks and
--- the head; the middle stages have the other blocks. The edge names each task, and they get its activations, gradients
--- and lengths.
local Cache = require("rille.models.kv_cache")
local autograd = require("rille.tensor.autograd")
local blocks = require("rille.models.blocks")
local create = require("rille.tensor.create")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local schedule = require("rille.parallel.pipeline_schedule")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")
local transfer = require("rille.tensor.transfer")

--- One model's link between the stages.
---@class rille.PipelineLink
---@field stage_of table<integer, integer> by block
---@field package sharded rille.ShardedModel
---@field package stages rille.Stages
---@field package passes integer so far
---@field package waiting table<integer, { input: rille.Tensor, output: rille.Tensor }> for their backward, by pass
---@field package caches table<integer, rille.KvCache> by the number of the edge's
local Link = {}
Link.__index = Link

--- All that a middle stage is told of a pass. It holds no token id.
---@class rille.StageTask
---@field shape integer[] of the activations
---@field pass? integer by which backward will name it
---@field rows? table the `rille.BatchTensors`, without the ids
---@field recompute? boolean|number
---@field adapter? rille.AdapterChoice
---@field cache? { number: integer, capacity: rille.ByPool }
---@field receipt? rille.StageReceipt of the receive that is posted for it

--- The stage of each block. The middle ones share theirs evenly, whatever their widths.
---@param model rille.BaseModel
---@param stages integer
---@param edge_layers? integer
---@return table<integer, integer>
local function deal_blocks(model, stages, edge_layers)
  local count = #model._network.blocks
  local first = edge_layers or 1
  local last = edge_layers or count > stages and 1 or 0
  local middle = count - first - last
  if middle < stages - 1 then
    local text = "--stages: the edge takes %d of the %d blocks of %s, which leaves too few for %d more stages"
    errors.usage(text, first + last, count, model._name, stages - 1)
  elseif last == 0 then
    terminal.say("note: %s has only %d blocks, so its last is not on the edge", model._name, count)
  end
  local stage_of = {}
  for layer = 1, count do
    local place = layer - first - 1
    stage_of[layer] = (place < 0 or place >= middle) and 1 or 2 + math.floor(place * (stages - 1) / middle)
  end
  return stage_of
end

---@param sharded rille.ShardedModel
---@return rille.PipelineLink
function Link.new(sharded)
  local layout = sharded.layout
  local stages = assert(layout.mesh.stages)
  local self = setmetatable({ sharded = sharded, stages = stages, passes = 0, waiting = {}, caches = {} }, Link)
  self.stage_of = deal_blocks(sharded.model, stages.count, layout.options.edge_layers)
  layout.mirror:add(self)
  return self
end

---@param layer integer
---@return integer?
function Link:sampling_ranks(layer)
  if self.stage_of[layer] == self.stages.index then
    return self.stages.group.size
  end
end

--- Posts the receive of what a task needs or gives.
---@param self rille.PipelineLink
---@param direction "forward"|"backward"
---@param task rille.StageTask
---@return rille.StageReceipt
local function post_receive(self, direction, task)
  local options = { dtype = self.sharded.model.dtype, async = true }
  return (select(2, self.stages["recv_" .. direction](self.stages, task.shape, options)))
end

--- On the edge: sends a tensor round the ring of stages. Other micro-batches use the time until it is back.
---@param self rille.PipelineLink
---@param direction "forward"|"backward"
---@param task rille.StageTask
---@param tensor rille.Tensor
---@return rille.Tensor
local function send_round(self, direction, task, tensor)
  self.sharded.layout.mirror:tell(self, direction, task)
  self.stages["send_" .. direction](self.stages, tensor)
  local receipt = post_receive(self, direction, task)
  schedule.give_way()
  return receipt:await()
end

local crossing = autograd.op({
  name = "middle_stages",
  forward = function(context, x, self, task)
    self.passes = self.passes + 1
    task.pass = context:needs(1) and self.passes or nil
    context.link = self
    context.task = { shape = task.shape, pass = task.pass }
    return send_round(self, "forward", task, x)
  end,
  backward = function(context, grad)
    return send_round(context.link, "backward", context.task, grad)
  end,
})

--- On the edge: `run_block` for a model whose middle blocks run elsewhere. The first of those stands for them all.
---@param run_block fun(layer: integer, x: rille.Tensor): rille.Tensor
---@param rows rille.BatchTensors
---@param options rille.PassOptions
---@return fun(layer: integer, x: rille.Tensor): rille.Tensor
function Link:through_stages(run_block, rows, options)
  return function(layer, x)
    if self.stage_of[layer] == 1 then
      return run_block(layer, x)
    elseif self.stage_of[layer - 1] ~= 1 then
      return x
    end
    local cache, without_ids = options.cache, tables.overlay({}, rows)
    without_ids.ids = nil
    local result = crossing(x, self, {
      shape = x._shape,
      rows = without_ids,
      recompute = options.recompute,
      adapter = options.adapter,
      cache = cache and { number = cache.number, capacity = cache.capacity },
    })
    x:free()
    return result
  end
end

--- In the middle: called for a task while the one before it may still be running.
---@param direction "forward"|"backward"
---@param task rille.StageTask
function Link:expect(direction, task)
  task.receipt = post_receive(self, direction, task)
end

---@param self rille.PipelineLink
---@param task rille.StageTask
---@param x rille.Tensor
---@return rille.Tensor
local function run_blocks(self, task, x)
  local model = self.sharded.model
  local options = { recompute = task.recompute, adapter = task.adapter }
  local rows = {}
  for name, value in pairs(task.rows) do
    rows[name] = handle.is_tensor(value) and create.indices(transfer.to(value, model.device), model.device, name)
      or value
  end
  if task.cache then
    self.caches[task.cache.number] = self.caches[task.cache.number] or Cache.new(model --[[@as rille.Model]])
    options.cache = self.caches[task.cache.number]
    for pool, capacity in pairs(task.cache.capacity) do
      options.cache:grow(pool, capacity)
    end
  end
  local run_block = blocks.runner(self.sharded.network, rows, options, {})
  for layer, stage in ipairs(self.stage_of) do
    if stage == self.stages.index then
      x = run_block(layer, x)
    end
  end
  return x
end

---@param task rille.StageTask
function Link:forward(task)
  local input = task.receipt:await()
  if not task.pass then
    self.stages:send_forward(autograd.no_grad(run_blocks, self, task, input))
    return
  end
  local output = run_blocks(self, task, input:requires_grad(true):contiguous())
  self.waiting[task.pass] = { input = input, output = output:keep() }
  self.stages:send_forward(handle.view(output))
end

---@param task rille.StageTask
function Link:backward(task)
  local pass = self.waiting[task.pass]
  local grad = task.receipt:await()
  if not pass then
    errors.raise("backward through a split model must come before the update that follows its forward pass")
  end
  self.waiting[task.pass] = nil
  pass.output:backward(grad)
  self.stages:send_backward(pass.input:grad():to(grad._dtype))
  pass.input:zero_grad()
  handle.free_all({ grad, pass.input, pass.output })
end

--- After an update, no backward can follow the passes so far.
function Link:forget_passes()
  self.waiting = {}
end

return Link
