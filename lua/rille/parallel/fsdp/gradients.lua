--- A gradient's way from the backward pass to the optimizer: to the rank that stores its shard, and then summed over
--- the copies of that. Each step takes the gradient away from where backward adds to it, so none counts twice.
local Part = require("rille.parallel.fsdp.parameter")
local raw = require("rille.tensor.raw")
local transfer = require("rille.tensor.transfer")

---@class rille.Part
---@field package scatter? rille.Work
---@field package sums? { grad: rille.Tensor, work: rille.Work }[]

local gradients = {}

local ASYNC = { async = true }

---@param weight rille.Tensor
---@return rille.Tensor?
local function take(weight)
  local edge = weight._edge
  local grad = edge and edge.grad
  if edge then
    edge.grad = nil
  end
  return grad or nil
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
---@param part rille.Part
function gradients.finish_scatter(part)
  local work = part.scatter
  part.scatter = nil
  if work then
    add(part.stored, transfer.to(assert(work:await()), part.stored._device))
  end
end

---@param part rille.Part
function gradients.start_scatter(part)
  local grad, shards = part.is_sharded and take(part.working), part.mesh.training.shards
  if grad then
    gradients.finish_scatter(part)
    part.scatter = shards:reduce_scatter(Part.padded(grad, part.stored._count * shards.size), ASYNC)
    grad:free()
  end
end

---@param part rille.Part
function gradients.start_sum(part)
  local grad = part.copies.size > 1 and take(part.stored)
  if grad then
    part.sums = part.sums or {}
    table.insert(part.sums, { grad = grad, work = part.copies:all_reduce(grad, ASYNC) })
  end
end

---@param part rille.Part
local function finish_sums(part)
  for _, sum in ipairs(part.sums or {}) do
    sum.work:await()
    add(part.stored, sum.grad)
  end
  part.sums = nil
end

--- A weight that this rank's data did not reach must still take part in the others' sum.
---@param parts rille.Part[]
---@param team rille.ProcessGroup
local function fill_gaps(parts, team)
  local has = raw.full(0, { #parts }, "i32", "cpu")
  for i, part in ipairs(parts) do
    has[i] = part.stored:grad() and 1 or 0
  end
  for i, any_has in ipairs(team:all_reduce(has, "max"):totable()) do
    local stored = parts[i].stored --[[@as rille.Tensor]]
    if any_has == 1 and not stored:grad() then
      add(stored, raw.full(0, stored._shape, "f32", stored._device))
    end
  end
end

--- Leaves each stored weight with the sum of all ranks' gradients. Every rank must call it.
---@param parts rille.Part[] that this rank stores
---@param team rille.ProcessGroup
function gradients.complete(parts, team)
  for _, part in ipairs(parts) do
    gradients.start_scatter(part)
    gradients.finish_scatter(part)
  end
  if team.size > 1 then
    fill_gaps(parts, team)
  end
  for _, part in ipairs(parts) do
    gradients.start_sum(part)
  end
  for _, part in ipairs(parts) do
    finish_sums(part)
    local grad = part.stored:grad()
    if part.twins and grad then
      part.twins:all_reduce(grad)
    end
  end
end

--- Drops the gradient, wherever it is on its way.
---@param part rille.Part
function gradients.drop(part)
  gradients.finish_scatter(part)
  finish_sums(part)
  part.working:zero_grad()
  part.stored:zero_grad()
end

return gradients
