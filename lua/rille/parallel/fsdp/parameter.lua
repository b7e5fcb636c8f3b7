--- One weight, as it lies across the ranks. Tensor parallelism splits it into pieces, and FSDP cuts a piece's elements
--- into equal shards, the last filled up with zeros.
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local meta = require("rille.tensor.meta")
local raw = require("rille.tensor.raw")
local rounding = require("rille.tensor.rounding")
local shapes = require("rille.tensor.shapes")
local tables = require("rille.base.tables")
local transfer = require("rille.tensor.transfer")

---@class rille.Tensor
---@field _sharded? rille.ShardedParameter

--- Where a weight is neither split nor sharded, its three tensors are one.
---@class rille.ShardedParameter
---@field full rille.Tensor as the model names it, and as rollouts use it
---@field working rille.Tensor this rank's piece, as training uses it
---@field shard? rille.Tensor what the optimizer updates; nil where another stage has the weight
---@field split rille.TensorSplit
---@field stage integer
---@field is_sharded boolean
---@field replicas rille.ProcessGroup the ranks that store the same, and have other data
---@field tensor_peers? rille.ProcessGroup the tensor-parallel ranks that have other terms of its gradient
---@field is_counted boolean this rank's gradient goes into the norm, and no other replica's
---@field is_trained? boolean an optimizer has it
---@field mesh rille.DeviceMesh
---@field address? { model: integer, name: string } by which other ranks find theirs
local Parameter = {}
Parameter.__index = Parameter

--- A vector of exactly `count` elements, which starts with the tensor's.
---@param tensor rille.Tensor
---@param count integer
---@return rille.Tensor
function Parameter.padded(tensor, count)
  local flat = raw.reshaped(tensor, { tensor._count })
  if flat._count == count then
    return flat
  end
  local longer = raw.full(0, { count }, flat._dtype, flat._device)
  kernels.get("copy")(raw.narrowed(longer, 1, 1, flat._count), flat)
  return longer
end

--- Where this rank's shard lies in its piece.
---@param self rille.ShardedParameter
---@return { skipped: integer, count: integer }
---@return integer size with the zeros
local function shard_range(self)
  local shards = self.mesh.training.shards
  local total = self.working._count
  local size = math.ceil(total / shards.size)
  local skipped = math.min(shards.rank * size, total)
  return { skipped = skipped, count = math.min(size, total - skipped) }, size
end

--- The full weight's elements as [all before the split, with its sections; pieces; all after].
---@param self rille.ShardedParameter
---@return integer[]
local function folded(self)
  local before = shapes.count(self.full._shape, 1, self.split.dim - 1) * self.split.sections
  return { before, self.split.pieces, self.working._count / before }
end

--- Which piece this rank has, from 0.
---@param self rille.ShardedParameter
---@return integer
local function own_piece(self)
  local group = self.mesh.training.tensor
  return math.floor(group.rank * self.split.pieces / group.size)
end

--- What makes the stored elements round as they would in the full weight.
---@param name string the optimizer's, for a weight that is no model's
---@return rille.RoundingKeys
function Parameter:rounding_keys(name)
  local keys = rounding.keys(self.full._parameter_name or name, self.is_sharded and shard_range(self).skipped or 0)
  if self.split.pieces > 1 then
    keys.run = folded(self)[3]
    keys.gap = (self.split.pieces - 1) * keys.run
    keys.key = keys.key + own_piece(self) * keys.run
  end
  return keys
end

--- This rank's tensor-parallel piece of a tensor of the full weight's shape.
---@param tensor rille.Tensor contiguous
---@return rille.Tensor
function Parameter:piece_of(tensor)
  if self.split.pieces > 1 then
    local piece = raw.narrowed(handle.view(tensor, folded(self)), 2, own_piece(self) + 1, 1)
    tensor = handle.view(kernels.copy_of(piece), self.working._shape)
  end
  return tensor
end

--- What this rank stores of a tensor of the full weight's shape.
---@param tensor rille.Tensor contiguous
---@return rille.Tensor
function Parameter:shard_of(tensor)
  tensor = self:piece_of(tensor)
  if not self.is_sharded then
    return tensor
  end
  local range, size = shard_range(self)
  local flat = handle.view(tensor, { tensor._count })
  return kernels.copy_of(Parameter.padded(raw.narrowed(flat, 1, range.skipped + 1, range.count), size))
end

--- The inverse, on every rank of the weight's stage, which must all call it.
---@param own rille.Tensor
---@param groups rille.WeightGroups
---@return rille.Tensor
function Parameter:full_of(own, groups)
  if self.is_sharded then
    own = handle.view(groups.shards:all_gather(own), self.working._shape)
  end
  if self.split.pieces == 1 then
    return handle.view(own)
  end
  local shape = folded(self)
  local piece_stride = own._count * groups.tensor.size / self.split.pieces
  local pieces = handle.view(groups.tensor:all_gather(own), shape, { shape[3], piece_stride, 1 })
  return handle.view(kernels.copy_of(pieces), self.full._shape)
end

--- Whether rank 0 needs no other rank for the full weight.
---@return boolean
function Parameter:is_full_on_first_rank()
  return self.stage == 1 and self.shard == self.full
end

--- As `full_of`, for rank 0, whichever stage has the weight. Every rank must call it.
---@param own? rille.Tensor
---@param dtype rille.Dtype
---@return rille.Tensor? full on rank 0
function Parameter:collect(own, dtype)
  local mesh = self.mesh
  local full = own and self:full_of(own, mesh.training)
  local leader = tables.sum({ unpack(mesh.widths, 1, self.stage - 1) })
  if leader > 0 and mesh.world.rank == leader then
    mesh.world:send(transfer.to(assert(full), "cpu"), 0)
  elseif leader > 0 and mesh.world.rank == 0 then
    full = mesh.world:recv(handle.empty(self.full._shape, dtype, "cpu"), leader)
  end
  return full
end

--- A weight that every rank has whole, and uses on whole micro-batches, such as a value head.
---@param mesh rille.DeviceMesh
---@param weight rille.Tensor
---@return rille.ShardedParameter
function Parameter.replicated(mesh, weight)
  local self = { mesh = mesh, full = weight, working = weight, shard = weight, split = { pieces = 1 }, stage = 1 }
  self.is_sharded = false
  self.replicas = mesh.data
  self.is_counted = mesh.world.rank == 0
  return setmetatable(self, Parameter)
end

--- A model's weight, which has no shard until it is loaded.
---@param mesh rille.DeviceMesh
---@param weight rille.Tensor
---@param split rille.TensorSplit
---@param stage integer
---@param address { model: integer, name: string }
---@return rille.ShardedParameter
function Parameter.new(mesh, weight, split, stage, address)
  local group = mesh.training.tensor
  local self = { mesh = mesh, full = weight, working = weight, split = split, stage = stage, address = address }
  self.is_sharded = mesh.is_sharded
  self.replicas = mesh.replicas
  self.is_counted = mesh.replicas.rank == 0 and group.rank % (group.size / split.pieces) == 0
  weight._sharded = setmetatable(self, Parameter)
  return self
end

--- Reads a weight's elements, or a range of them.
---@alias rille.WeightReader fun(range?: { skipped: integer, count: integer }): rille.Tensor

--- Reads this rank's shard. The full weight is a meta tensor.
---@param read rille.WeightReader
---@param place rille.Device of the shards
function Parameter:load(read, place)
  local full, split = self.full, self.split
  if split.pieces > 1 then
    local shape = shapes.with(full._shape, split.dim, full._shape[split.dim] / split.pieces)
    self.working = meta.new(shape, full._dtype, full._device):requires_grad(full:requires_grad())
  end
  if not self.is_sharded then
    meta.settle(self.working, self:shard_of(read()))
    self.shard = self.working
    return
  end
  local range, size = shard_range(self)
  local own = split.pieces > 1 and self:shard_of(read()) or Parameter.padded(read(range), size)
  self.shard = transfer.to(own, place):requires_grad(full:requires_grad()):keep()
end

return Parameter
