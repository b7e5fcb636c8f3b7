--- The device mesh: the process groups that a layout needs. Ranks count through the tensor-parallel ones first, then
--- the context-parallel ones, and then the data-parallel ones (DDP, FSDP, or HSDP, which is both).
local Group = require("rille.comm.group")
local Stages = require("rille.comm.stages")
local errors = require("rille.base.errors")
local flags = require("rille.parallel.options")
local messages = require("rille.comm.messages")
local uv = require("luv")

local device_mesh = {}

--- The groups over which the pieces of a weight are put together.
---@alias rille.WeightGroups { shards: rille.ProcessGroup, tensor: rille.ProcessGroup }

---@class rille.DeviceMesh
---@field world rille.ProcessGroup for checkpoints and the gradient's norm
---@field team rille.ProcessGroup the ranks that run the recipe: all, or the edge of a split model
---@field samplers rille.ProcessGroup the same, for rollouts
---@field data rille.ProcessGroup one rank of each set that shares a micro-batch
---@field context rille.ProcessGroup
---@field replicas rille.ProcessGroup the ranks that store the same piece of a weight, and add up its gradient
---@field training rille.WeightGroups
---@field rollout rille.WeightGroups
---@field is_sharded boolean
---@field stage integer this rank's; 1 where the model is not split
---@field widths integer[] the tensor-parallel ranks of each stage
---@field stages? rille.Stages

--- Which replica of the model a rank's shard belongs to, and its place in that.
---@param peers rille.ProcessGroup the ranks that hold the same weights
---@param options table<string, any>
---@return integer replica
---@return integer place
local function place_of_shard(peers, options)
  local size = options.shard == "none" and 1 or options.shard == "full" and peers.size or options.shard_size
  if size then
    return math.floor(peers.rank / size), peers.rank % size
  end
  local hosts = messages.gather(peers, uv.os_gethostname())
  local counts, firsts = {}, {}
  local place = 0
  for i, host in ipairs(hosts) do
    if i == peers.rank + 1 then
      place = counts[host] or 0
    end
    counts[host] = (counts[host] or 0) + 1
    firsts[host] = firsts[host] or i
  end
  for _, host in ipairs(hosts) do
    if counts[host] ~= counts[hosts[1]] then
      local text = "--shard %s needs as many ranks on each host, but %s has %d and %s has %d; or give --shard-size"
      errors.usage(text, options.shard, hosts[1], counts[hosts[1]], host, counts[host])
    end
  end
  return firsts[hosts[peers.rank + 1]], place
end

---@param world rille.ProcessGroup
---@param options table<string, any>
---@return rille.DeviceMesh
local function pipeline_mesh(world, options)
  local widths = flags.widths(options.stages)
  local alone = Group.new(0, 1)
  local stages = Stages.new(world, widths)
  local groups = { shards = alone, tensor = world:split(stages.index) }
  -- stylua: ignore
  return {
    world = world, team = alone, samplers = alone, data = alone, context = alone, replicas = alone,
    training = groups, rollout = groups, is_sharded = false, stage = stages.index, widths = widths, stages = stages,
  }
end

--- Every rank must call it, with options from `flags.share`.
---@param world rille.ProcessGroup
---@param options table<string, any>
---@return rille.DeviceMesh
function device_mesh.new(world, options)
  world = world:split(0) -- so that a recipe's own collectives never cross ours
  if options.stages then
    return pipeline_mesh(world, options)
  end
  local rank, tensor = world.rank, options.tensor_parallel
  local sharing = tensor * options.ulysses * options.ring
  local peers = world:split(rank % tensor)
  local replica, place = place_of_shard(peers, options)
  local function groups()
    return { shards = peers:split(replica), tensor = world:split(math.floor(rank / tensor)) }
  end
  local mesh = { world = world, team = world, stage = 1, widths = { tensor } }
  mesh.samplers = world:split(0)
  mesh.data = world:split(rank % sharing)
  mesh.context = peers:split(math.floor(rank / sharing))
  mesh.replicas = peers:split(place)
  mesh.training, mesh.rollout = groups(), groups()
  mesh.is_sharded = mesh.training.shards.size > 1 or options.offload
  return mesh
end

return device_mesh
