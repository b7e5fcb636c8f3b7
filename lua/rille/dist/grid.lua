--- The options of a parallel layout, and the groups of ranks that they make. Ranks count through the tensor-parallel
--- ones first, then the context-parallel ones, and then the data-parallel ones.
local Group = require("rille.dist.group")
local Mirror = require("rille.dist.mirror")
local Stages = require("rille.dist.stages")
local declared = require("rille.options")
local errors = require("rille.errors")
local messages = require("rille.dist.messages")
local uv = require("luv")

local grid = {}

local SPLIT, UNSPLIT =
  { "stages", "edge_layers" }, { "shard", "shard_size", "offload", "tensor_parallel", "ulysses", "ring" }

---@type rille.Option[]
-- stylua: ignore
grid.OPTIONS = {
  { "shard", { "none", "full", "hybrid_full", "hybrid_zero2" }, "none", "How ranks share out weights and their state",
    displaces = { "shard_size", unpack(SPLIT) } },
  { "shard-size", "integer", nil, "Ranks that share one copy in the hybrid modes [those of a host]",
    min = 1, of_ranks = true },
  { "offload", "flag", false, "Keep the shards and the optimizer in the host's memory",
    displaces = SPLIT },
  { "tensor-parallel", "integer", 1, "Ranks that share out each block's heads and MLP",
    min = 1, of_ranks = true, displaces = SPLIT },
  { "ulysses", "integer", 1, "Ranks that share out a micro-batch's tokens, and trade them for heads",
    min = 1, of_ranks = true, displaces = SPLIT },
  { "ring", "integer", 1, "Ranks that share out a micro-batch's tokens, and pass keys round",
    min = 1, of_ranks = true, displaces = SPLIT },
  { "stages", "string", nil, "Such as 1,4: the ranks of each stage of split training; the first sees the data",
    of_ranks = true, displaces = UNSPLIT },
  { "edge-layers", "integer", nil, "Blocks at each end of the model that the first stage holds [1]",
    min = 1, of_ranks = true },
}

---@param text string
---@return integer[]
local function widths_of(text)
  local widths = {}
  for word in (text .. ","):gmatch("(.-),") do
    widths[#widths + 1] = tonumber(word:match("^%s*([1-9]%d*)%s*$") or "")
      or errors.usage('--stages must be a list of widths such as 1,4; got "%s"', text)
  end
  return widths
end

---@param options table<string, any>
---@param ranks integer
local function check_stages(options, ranks)
  local widths, total = widths_of(options.stages), 0
  for _, width in ipairs(widths) do
    total = total + width
  end
  if #widths < 2 or widths[1] ~= 1 then
    errors.usage("--stages %s: the first stage must have 1 rank, and another must follow it, as in 1,4", options.stages)
  elseif total ~= ranks then
    errors.usage("--stages %s adds up to %d ranks, but the job has %d", options.stages, total, ranks)
  end
  for _, option in ipairs(grid.OPTIONS) do
    local default = option[3]
    if default ~= nil and options[declared.key(option[1])] ~= default then
      errors.usage("--stages does not go with --%s; a stage's ranks are tensor-parallel by themselves", option[1])
    end
  end
end

--- Whether each rank holds all the weights at all times.
---@param options table<string, any>
---@return boolean
local function is_replicated(options)
  return options.shard == "none" and not options.offload and options.tensor_parallel == 1 and not options.stages
end

--- Refuses what cannot work whatever the model.
---@param options table<string, any>
---@param ranks integer
local function check(options, ranks)
  local tensor, ulysses, ring = options.tensor_parallel, options.ulysses, options.ring
  if options.stages then
    check_stages(options, ranks)
  elseif options.edge_layers then
    errors.usage("--edge-layers needs --stages")
  elseif ranks % (tensor * ulysses * ring) ~= 0 then
    local text = "--tensor-parallel %d, --ulysses %d and --ring %d need a multiple of %d ranks, but the job has %d"
    errors.usage(text, tensor, ulysses, ring, tensor * ulysses * ring, ranks)
  end
  if options.shard_size and not options.shard:match("^hybrid") then
    errors.usage("--shard-size needs --shard hybrid_full or hybrid_zero2")
  elseif options.shard_size and ranks / tensor % options.shard_size ~= 0 then
    errors.usage(
      "--shard-size %d does not divide the %d ranks that hold the same weights",
      options.shard_size,
      ranks / tensor
    )
  end
  if (options.max_staleness or 0) > 0 and not is_replicated(options) and (ranks > 1 or options.offload) then
    errors.usage(
      "--max-staleness needs whole weights on each rank: no --shard, --offload, --tensor-parallel or --stages"
    )
  elseif (options.keep_activations or 0) > 0 and (ranks > 1 or options.offload) then
    errors.usage("--keep-activations needs a single rank, and no --offload")
  end
end

--- Has rank 0 resolve a recipe's options for all. The middle stages of a split model learn only where they run.
---@param world rille.ProcessGroup
---@param resolve fun(): table<string, any>
---@return table<string, any>
function grid.share_options(world, resolve)
  local values
  local function for_the_others()
    values = resolve()
    check(values, world.size)
    local few = { device = values.device, threads = values.threads }
    for _, option in ipairs(grid.OPTIONS) do
      few[declared.key(option[1])] = values[declared.key(option[1])]
    end
    return values.stages and few or values
  end
  local shared = world.size == 1 and for_the_others() or Mirror.new(world):lead(for_the_others)
  return values or shared
end

--- The groups over which the pieces of a weight are put together.
---@alias rille.Mesh { shards: rille.ProcessGroup, tensor: rille.ProcessGroup }

---@class rille.Grid
---@field world rille.ProcessGroup for checkpoints and the gradient's norm
---@field team rille.ProcessGroup the ranks that run the recipe: all, or the edge of a split model
---@field samplers rille.ProcessGroup the same, for rollouts
---@field data rille.ProcessGroup one rank of each set that shares a micro-batch
---@field context rille.ProcessGroup
---@field copies rille.ProcessGroup the ranks that store the same piece of a weight, and add up its gradient
---@field training rille.Mesh
---@field rollout rille.Mesh
---@field is_sharded boolean
---@field stage integer this rank's; 1 where the model is not split
---@field widths integer[] the tensor-parallel ranks of each stage
---@field stages? rille.Stages

--- Which copy of the model a rank's shard belongs to, and its place in that.
---@param peers rille.ProcessGroup the ranks that hold the same weights
---@param options table<string, any>
---@return integer copy
---@return integer place
local function place_of_shard(peers, options)
  local size = options.shard == "none" and 1 or options.shard == "full" and peers.size or options.shard_size
  if size then
    return math.floor(peers.rank / size), peers.rank % size
  end
  local hosts, counts, firsts, place = messages.gather(peers, uv.os_gethostname()), {}, {}, 0
  for i, host in ipairs(hosts) do
    place = i == peers.rank + 1 and (counts[host] or 0) or place
    counts[host], firsts[host] = (counts[host] or 0) + 1, firsts[host] or i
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
---@return rille.Grid
local function split_grid(world, options)
  local widths, alone = widths_of(options.stages), Group.new(0, 1)
  local stages = Stages.new(world, widths)
  local mesh = { shards = alone, tensor = world:split(stages.index) }
  -- stylua: ignore
  return {
    world = world, team = alone, samplers = alone, data = alone, context = alone, copies = alone,
    training = mesh, rollout = mesh, is_sharded = false, stage = stages.index, widths = widths, stages = stages,
  }
end

--- Every rank must call it, with options from `share_options`.
---@param world rille.ProcessGroup
---@param options table<string, any>
---@return rille.Grid
function grid.new(world, options)
  world = world:split(0) -- so that a recipe's own collectives never cross ours
  if options.stages then
    return split_grid(world, options)
  end
  local rank, tensor = world.rank, options.tensor_parallel
  local sharing = tensor * options.ulysses * options.ring
  local peers = world:split(rank % tensor)
  local copy, place = place_of_shard(peers, options)
  local function mesh()
    return { shards = peers:split(copy), tensor = world:split(math.floor(rank / tensor)) }
  end
  local made = { world = world, team = world, stage = 1, widths = { tensor } }
  made.samplers, made.data = world:split(0), world:split(rank % sharing)
  made.context, made.copies = peers:split(math.floor(rank / sharing)), peers:split(place)
  made.training, made.rollout = mesh(), mesh()
  made.is_sharded = made.training.shards.size > 1 or options.offload
  return made
end

return grid
