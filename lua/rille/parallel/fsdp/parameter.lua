--- One weight, as it lies across the ranks. Tensor parallelism cuts it into pieces, and sharding cuts a piece's
--- elements into equal stretches, the last filled up with zeros.
local handle = require("rille.tensor.handle")
local meta = require("rille.tensor.meta")
local kernels = require("rille.tensor.kernels")
local raw = require("rille.tensor.raw")
local rounding = require("rille.tensor.rounding")
local shapes = require("rille.tensor.shapes")
local transfer = require("rille.tensor.transfer")

---@class rille.Tensor
---@field _part? rille.Part

--- Where the layout does not cut a weight, these three tensors are one.
---@class rille.Part
---@field whole rille.Tensor as the model names it, and as rollouts use it
---@field working rille.Tensor this rank's piece, as training uses it
---@field stored? rille.Tensor what the optimizer updates; nil where another stage has the weight
---@field cut rille.Cut
---@field stage integer
---@field is_sharded boolean
---@field copies rille.ProcessGroup the ranks that store the same, and have other data
---@field twins? rille.ProcessGroup the tensor-parallel ranks that have other terms of its gradient
---@field is_counted boolean this rank's gradient goes into the norm, and no other copy's
---@field is_trained? boolean an optimizer has it
---@field mesh rille.DeviceMesh
---@field address? { model: integer, name: string } by which other ranks find theirs
local Part = {}
Part.__index = Part

--- A vector of exactly `count` elements, which starts with the tensor's.
---@param tensor rille.Tensor
---@param count integer
---@return rille.Tensor
function Part.padded(tensor, count)
  local flat = raw.reshaped(tensor, { tensor._count })
  if flat._count == count then
    return flat
  end
  local longer = raw.full(0, { count }, flat._dtype, flat._device)
  kernels.get("copy")(raw.narrowed(longer, 1, 1, flat._count), flat)
  return longer
end

--- This rank's stretch of a piece.
---@param self rille.Part
---@return { skipped: integer, count: integer }
---@return integer size with the zeros
local function stretch(self)
  local shards, total = self.mesh.training.shards, self.working._count
  local size = math.ceil(total / shards.size)
  local skipped = math.min(shards.rank * size, total)
  return { skipped = skipped, count = math.min(size, total - skipped) }, size
end

--- The whole's elements as [all before the cut, with its sections; pieces; all after].
---@param self rille.Part
---@return integer[]
local function folded(self)
  local before = shapes.count(self.whole._shape, 1, self.cut.dim - 1) * self.cut.sections
  return { before, self.cut.pieces, self.working._count / before }
end

--- Which piece this rank has, from 0.
---@param self rille.Part
---@return integer
local function own_piece(self)
  local group = self.mesh.training.tensor
  return math.floor(group.rank * self.cut.pieces / group.size)
end

--- What makes the stored elements round as they would in the whole weight.
---@param name string the optimizer's, for a weight that is no model's
---@return rille.RoundingKeys
function Part:rounding_keys(name)
  local keys = rounding.keys(self.whole._parameter_name or name, self.is_sharded and stretch(self).skipped or 0)
  if self.cut.pieces > 1 then
    keys.run = folded(self)[3]
    keys.gap = (self.cut.pieces - 1) * keys.run
    keys.key = keys.key + own_piece(self) * keys.run
  end
  return keys
end

--- This rank's tensor-parallel piece of a tensor of the whole weight's shape.
---@param tensor rille.Tensor contiguous
---@return rille.Tensor
function Part:piece_of(tensor)
  if self.cut.pieces > 1 then
    local piece = raw.narrowed(handle.view(tensor, folded(self)), 2, own_piece(self) + 1, 1)
    tensor = handle.view(kernels.copy_of(piece), self.working._shape)
  end
  return tensor
end

--- What this rank stores of a tensor of the whole weight's shape.
---@param tensor rille.Tensor contiguous
---@return rille.Tensor
function Part:own_of(tensor)
  tensor = self:piece_of(tensor)
  if not self.is_sharded then
    return tensor
  end
  local range, size = stretch(self)
  return kernels.copy_of(
    Part.padded(raw.narrowed(handle.view(tensor, { tensor._count }), 1, range.skipped + 1, range.count), size)
  )
end

--- The inverse, on every rank of the weight's stage, which must all call it.
---@param own rille.Tensor
---@param groups rille.WeightGroups
---@return rille.Tensor
function Part:whole_of(own, groups)
  if self.is_sharded then
    own = handle.view(groups.shards:all_gather(own), self.working._shape)
  end
  if self.cut.pieces == 1 then
    return handle.view(own)
  end
  local shape, piece_stride = folded(self), own._count * groups.tensor.size / self.cut.pieces
  local pieces = handle.view(groups.tensor:all_gather(own), shape, { shape[3], piece_stride, 1 })
  return handle.view(kernels.copy_of(pieces), self.whole._shape)
end

--- Whether rank 0 needs no other rank for the whole.
---@return boolean
function Part:is_whole_on_first_rank()
  return self.stage == 1 and self.stored == self.whole
end

--- As `whole_of`, for rank 0, whichever stage has the weight. Every rank must call it.
---@param own? rille.Tensor
---@param dtype rille.Dtype
---@return rille.Tensor? whole on rank 0
function Part:collect(own, dtype)
  local mesh = self.mesh
  local whole = own and self:whole_of(own, mesh.training)
  local leader = 0
  for stage = 1, self.stage - 1 do
    leader = leader + mesh.widths[stage]
  end
  if leader > 0 and mesh.world.rank == leader then
    mesh.world:send(transfer.to(assert(whole), "cpu"), 0)
  elseif leader > 0 and mesh.world.rank == 0 then
    whole = mesh.world:recv(handle.empty(self.whole._shape, dtype, "cpu"), leader)
  end
  return whole
end

--- A weight that every rank has whole, and uses on whole micro-batches, such as a value head.
---@param mesh rille.DeviceMesh
---@param weight rille.Tensor
---@return rille.Part
function Part.loose(mesh, weight)
  local fields = { mesh = mesh, whole = weight, working = weight, stored = weight, cut = { pieces = 1 }, stage = 1 }
  fields.is_sharded, fields.copies, fields.is_counted = false, mesh.data, mesh.world.rank == 0
  return setmetatable(fields, Part)
end

--- Reads a weight's elements, or a stretch of them.
---@alias rille.WeightReader fun(range?: { skipped: integer, count: integer }): rille.Tensor

---@param self rille.Part
---@param read rille.WeightReader
---@param place rille.Device of the shards
local function load(self, read, place)
  local whole, cut = self.whole, self.cut
  if cut.pieces > 1 then
    local shape = shapes.with(whole._shape, cut.dim, whole._shape[cut.dim] / cut.pieces)
    self.working = meta.new(shape, whole._dtype, whole._device):requires_grad(whole:requires_grad())
  end
  if not self.is_sharded then
    meta.settle(self.working, self:own_of(read()))
    self.stored = self.working
    return
  end
  local range, size = stretch(self)
  local own = cut.pieces > 1 and self:own_of(read()) or Part.padded(read(range), size)
  self.stored = transfer.to(own, place):requires_grad(whole:requires_grad()):keep()
end

--- Reads this rank's part of a model's weight, if its stage has one.
---@param mesh rille.DeviceMesh
---@param whole rille.Tensor hollow
---@param fields { cut: rille.Cut, stage: integer, twins: rille.ProcessGroup?, address: table }
---@param read rille.WeightReader
---@param place rille.Device of the shards
---@return rille.Part
function Part.new(mesh, whole, fields, read, place)
  local self, group = setmetatable(fields, Part), mesh.training.tensor ---@cast self rille.Part
  self.mesh, self.whole, self.working, self.copies, self.is_sharded = mesh, whole, whole, mesh.copies, mesh.is_sharded
  self.is_counted = mesh.copies.rank == 0 and group.rank % (group.size / self.cut.pieces) == 0
  whole._part = self
  if self.stage == mesh.stage then
    load(self, read, place)
  end
  return self
end

return Part
