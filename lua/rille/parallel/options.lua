--- The options of a parallel layout, and which of them go together.
local Mirror = require("rille.parallel.mirror")
local declared = require("rille.base.options")
local errors = require("rille.base.errors")
local tables = require("rille.base.tables")

local flags = {}

local SPLIT = { "stages", "edge_layers" }
local UNSPLIT = { "shard", "shard_size", "offload", "tensor_parallel", "ulysses", "ring" }

---@type rille.Option[]
-- stylua: ignore
flags.OPTIONS = {
  { "shard", { "none", "full", "hybrid_full", "hybrid_zero2" }, "none", "How ranks share out weights: DDP, or FSDP",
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
for _, option in ipairs(flags.OPTIONS) do
  option.of_layout = true
end
local SET = declared.declare(flags.OPTIONS)

--- Those of the options that a recipe can follow, where that is not all. The others keep their defaults.
---@param names string[]
---@return rille.Option[]
function flags.only(names)
  return tables.map(names, function(name)
    return SET.by_key[declared.key(name)]
  end)
end

---@param text string the value of --stages
---@return integer[]
function flags.widths(text)
  local widths = {}
  for word in (text .. ","):gmatch("(.-),") do
    if not word:find("^%s*[1-9]%d*%s*$") then
      errors.usage('--stages must be a list of widths such as 1,4; got "%s"', text)
    end
    table.insert(widths, tonumber(word))
  end
  return widths
end

---@param options table<string, any>
---@param ranks integer
local function check_stages(options, ranks)
  local widths = flags.widths(options.stages)
  local total = tables.sum(widths)
  if #widths < 2 or widths[1] ~= 1 then
    errors.usage("--stages %s: the first stage must have 1 rank, and another must follow it, as in 1,4", options.stages)
  elseif total ~= ranks then
    errors.usage("--stages %s adds up to %d ranks, but the job has %d", options.stages, total, ranks)
  end
  for _, option in ipairs(flags.OPTIONS) do
    local default = option[3]
    if default ~= nil and options[declared.key(option[1])] ~= default then
      errors.usage("--stages does not go with --%s; a stage's ranks are tensor-parallel by themselves", option[1])
    end
  end
end

--- Refuses what cannot work whatever the model.
---@param options table<string, any>
---@param ranks integer
local function check_layout(options, ranks)
  local tensor, ulysses, ring = options.tensor_parallel, options.ulysses, options.ring
  if options.stages then
    check_stages(options, ranks)
  elseif options.edge_layers then
    errors.usage("--edge-layers needs --stages")
  elseif ranks % (tensor * ulysses * ring) ~= 0 then
    if tensor * ring == 1 then
      errors.usage("--ulysses %d needs a multiple of that many ranks, but the job has %d", ulysses, ranks)
    end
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
  local is_sharded = ranks > 1 and (options.shard ~= "none" or tensor > 1 or options.stages)
  if (options.max_staleness or 0) > 0 and (is_sharded or options.offload) then
    errors.usage(
      "--max-staleness needs whole weights on each rank: no --shard, --offload, --tensor-parallel or --stages"
    )
  elseif (options.keep_activations or 0) > 0 and (ranks > 1 or options.offload) then
    errors.usage("--keep-activations needs a single rank, and no --offload")
  end
end

--- Has rank 0 resolve a recipe's options for all, and copies those of the layout into their field `_layout`.
---@param world rille.ProcessGroup
---@param resolve fun(): table<string, any>
---@return table<string, any>
function flags.share(world, resolve)
  local values
  local function for_the_others()
    values = tables.overlay(SET:defaults(), resolve())
    check_layout(values, world.size)
    values._layout = {}
    for key in pairs(SET.by_key) do
      values._layout[key] = values[key]
    end
    if values.stages then -- the middle stages of a split model learn only where they run
      return { device = values.device, threads = values.threads, _layout = values._layout }
    end
    return values
  end
  local shared = world.size == 1 and for_the_others() or Mirror.new(world):lead(for_the_others)
  return values or shared
end

return flags
