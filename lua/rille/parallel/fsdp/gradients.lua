--- A gradient's way from the backward pass to the optimizer: FSDP's reduce-scatter to the rank that stores its shard,
--- and DDP's all-reduce over the replicas of that. Each step takes the gradient away from where backward adds to it, so
--- none counts twice.
local Parameter = require("rille.parallel.fsdp.parameter")
local raw = require("rille.tensor.raw")
local transfer = require("rille.tensor.transfer")

---@class rille.ShardedParameter
---@field package scatter? rille.Work
---@field package sums? { grad: rille.Tensor, work: rille.Work }[]

local gradients = {}

local ASYNC = { async = true }

---@param weight rille.Tensor
---@return rille.Tensor?
local function take(weight)
  local edge = weight._edge
  if edge and edge.grad then
    local grad = edge.grad
    edge.grad = nil
    return grad
  end
end

---@param weight rille.Tensor
---@param grad rille.Tensor which is used up
local function add(weight, grad)
  local edge = weight._edge --[[@as rille.Edge]]
  if edge.grad then
    raw.add(edge.grad, edge.grad, grad)
    grad:free()
  else
    edge.grad = grad:keep()
  end
end

--- Waits for what `start_scatter` began, and adds it to the shard's gradient.
---@param param rille.ShardedParameter
function gradients.finish_scatter(param)
  local work = param.scatter
  param.scatter = nil
  if work then
    add(param.shard, transfer.to(assert(work:await()), param.shard._device))
  end
end

---@param param rille.ShardedParameter
function gradients.start_scatter(param)
  local grad = param.is_sharded and take(param.working)
  if grad then
    local shards = param.mesh.training.shards
    gradients.finish_scatter(param)
    param.scatter = shards:reduce_scatter(Parameter.padded(grad, param.shard._count * shards.size), ASYNC)
    grad:free()
  end
end

---@param param rille.ShardedParameter
function gradients.start_sum(param)
  local grad = param.replicas.size > 1 and take(param.shard)
  if grad then
    param.sums = param.sums or {}
    table.insert(param.sums, { grad = grad, work = param.replicas:all_reduce(grad, ASYNC) })
  end
end

---@param param rille.ShardedParameter
local function finish_sums(param)
  for _, sum in ipairs(param.sums or {}) do
    sum.work:await()
    add(param.shard, sum.grad)
  end
  param.sums = nil
end

--- A weight that this rank's data did not reach must still take part in the others' sum.
---@param params rille.ShardedParameter[]
---@param team rille.ProcessGroup
local function fill_gaps(params, team)
  local has = raw.full(0, { #params }, "i32", "cpu")
  for i, param in ipairs(params) do
    has[i] = param.shard:grad() and 1 or 0
  end
  for i, any_has in ipairs(team:all_reduce(has, "max"):totable()) do
    local shard = params[i].shard --[[@as rille.Tensor]]
    if any_has == 1 and not shard:grad() then
      add(shard, raw.full(0, shard._shape, "f32", shard._device))
    end
  end
end

--- Leaves each shard with the sum of all ranks' gradients. Every rank must call it.
---@param params rille.ShardedParameter[] that this rank stores
---@param team rille.ProcessGroup
function gradients.complete(params, team)
  for _, param in ipairs(params) do
    gradients.start_scatter(param)
    gradients.finish_scatter(param)
  end
  if team.size > 1 then
    fill_gaps(params, team)
  end
  for _, param in ipairs(params) do
    gradients.start_sum(param)
  end
  for _, param in ipairs(params) do
    finish_sums(param)
    local grad = param.shard:grad()
    if param.tensor_peers and grad then
      param.tensor_peers:all_reduce(grad)
    end
  end
end

--- Drops the gradient, wherever it is on its way.
---@param param rille.ShardedParameter
function gradients.drop(param)
  gradients.finish_scatter(param)
  finish_sums(param)
  param.working:zero_grad()
  param.shard:zero_grad()
end

return gradients
