--- The bytes of tensors that one rank holds at a run's peak, from the models' shapes and the tokens of a step.
local Cache = require("rille.models.kv_cache")
local Scheduler = require("rille.engine.scheduler")
local WindowPages = require("rille.engine.window_pages")
local blocks = require("rille.models.blocks")
local dtypes = require("rille.tensor.dtypes")
local head = require("rille.nn.ops.head")
local lora = require("rille.models.lora")
local tables = require("rille.base.tables")

local estimate = {}

local F32 = 4
--- A product on the CPU packs at most so many elements of its weight, and about so many bytes of its rows.
local PACKED_ELEMENTS, PACKED_ROWS = 2 ^ 22, 2 ^ 19

--- The most tokens that a rank works on at once.
---@class rille.Workload
---@field first number rows of an update's first micro-batch; 0 if nothing is trained
---@field later number rows of any other, beside which all gradients exist
---@field scored number tokens of a micro-batch that go through the head
---@field sampled number rows of a rollout's pass; 0 if there are no rollouts
---@field sequences number that it decodes at once
---@field cached number slots of the KV cache
---@field cache_limit? number --cache-tokens, or its default
---@field fills_cache? boolean
---@field cache_wanted? number a limit with which no sequence would wait
---@field rolled_out? number tokens that go through the model in a step's rollout

--- How the ranks divide a model.
---@class rille.Division
---@field shards integer ranks that share one copy, as in FSDP
---@field tensor integer ranks of tensor parallelism
---@field context integer ranks of context parallelism
---@field blocks number the share of the blocks that this pipeline stage has

---@type rille.Division
local WHOLE = { shards = 1, tensor = 1, context = 1, blocks = 1 }

--- Models of meta tensors, which have shapes and no storage.
--- The critic trains every weight, the reference and the decoder none.
---@alias rille.Outlines { policy: any, critic: any?, reference: any?, decoder: any?, frozen: rille.FrozenModel[]? }

--- A model that every rank holds whole.
---@alias rille.FrozenModel { use: "teacher"|"reward model", model: any, quantize: string? }

--- Bytes by their use.
---@alias rille.MemoryUses table<string, number>

--- Counts of a model's elements.
---@class rille.ModelSizes
---@field blocks number in the blocks' linear layers
---@field experts number
---@field ends number all others
---@field outputs number of all linear layers
---@field adapted number in adapters of rank 1
---@field layers integer linear ones
---@field largest number of one linear layer

---@param model any
---@return rille.ModelSizes
local function sizes_of(model)
  local sizes = { blocks = 0, experts = 0, outputs = 0, adapted = 0, layers = 0, largest = 0 }
  for _, layer in pairs(model._linears) do
    local inputs, outputs = lora.sizes(layer)
    if layer.experts then
      sizes.experts = sizes.experts + layer.weight._count
    else
      sizes.blocks = sizes.blocks + layer.weight._count
      sizes.outputs = sizes.outputs + outputs
    end
    sizes.adapted = sizes.adapted + (layer.is_left_alone and 0 or layer.experts or 1) * (inputs + outputs)
    sizes.largest = math.max(sizes.largest, layer.weight._count)
    sizes.layers = sizes.layers + 1
  end
  local all = 0
  for _, weight in pairs(model._weights) do
    all = all + weight._count
  end
  sizes.ends = all - sizes.blocks - sizes.experts
  return sizes
end

--- The elements that a token leaves on the tape in all blocks together.
---@param network any
---@param recompute? boolean|number
---@param adapters number the outputs of LoRA's A matrices in a block
---@return number
local function saved_per_token(network, recompute, adapters)
  local saved, most, block = 0, 0, network.saved_per_token + adapters
  for layer = 1, #network.blocks do
    local is_recomputed = blocks.is_recomputed(recompute, layer)
    saved = saved + (is_recomputed and network.hidden_size or block)
    -- Backward's temporaries are about as large as a block's activations, which it may first have to make again.
    most = math.max(most, saved + (is_recomputed and 2 or 1) * block)
  end
  return most
end

--- What a model holds. `stored`, `state` and `gradients` are the rank's own shards; the others are on the device.
---@param model any
---@param options table<string, any>
---@param division rille.Division
---@param rank? integer of its adapters
---@return table<string, any>
local function footprint(model, options, division, rank)
  local sizes, network, size = sizes_of(model), model._network, dtypes.INFO[options.dtype].size
  local adapters = (rank or 0) * sizes.adapted
  local in_blocks = ((sizes.blocks + adapters) / division.tensor + sizes.experts) * division.blocks
  local own = in_blocks + sizes.ends
  local trained = rank and adapters * division.blocks / division.tensor or own
  local bytes = { stored = size * own, gathered = 0, gathered_gradients = 0, whole = 0, sizes = sizes }
  if options.quantize then
    bytes.stored = sizes.blocks + sizes.experts + sizes.ends + size * adapters
  end
  for _, constant in pairs(model._stored.constants) do -- which the CPU maps from a file
    bytes.stored = bytes.stored + (options.device == "cuda" and size * constant._count or 0)
  end
  -- Adam's moments, the EMA, and what a bf16 weight lacks of its master.
  bytes.state = (F32 * (options.ema and 3 or 2) + F32 - size) * trained / division.shards
  bytes.gradients = F32 * trained / division.shards
  -- The head's comes first. Adapters' are small tensors, which have a heap of their own.
  bytes.early_gradients = rank and bytes.gradients or network.head and F32 * network.head.weight._count or 0
  if division.shards > 1 or options.offload then
    -- The ends, and the blocks that run, are fetched and are being let go of. Two blocks' gradients are on their way.
    local block = in_blocks / #network.blocks
    bytes.stored = size * own / division.shards
    bytes.gathered = size * (options.shard == "hybrid_zero2" and own or math.min(own, sizes.ends + 3 * block))
    bytes.gathered_gradients = F32 * (rank and 2 * trained / #network.blocks or sizes.ends + 2 * block)
    bytes.early_gradients = 0
  end
  if bytes.gathered > 0 or division.tensor > 1 then
    bytes.whole = size * (sizes.blocks + sizes.experts + adapters + sizes.ends)
  end
  local recompute = options.recompute_fraction or options.recompute
  local saved = saved_per_token(network, recompute, (rank or 0) * sizes.layers / #network.blocks)
  bytes.per_token = size * saved * division.blocks / (division.tensor * division.context)
  return bytes
end

--- The head makes f32 logits for a chunk of the tokens at a time.
---@param network any
---@param tokens number
---@param device rille.Device
---@return number
local function logits(network, tokens, device)
  return network.head and F32 * math.min(tokens * network.head.weight:size(1), head.LIMITS[device].chunk) or 0
end

--- What the engine holds from the first rollout on.
---@param network any
---@param sizes rille.ModelSizes
---@param options table<string, any>
---@param work rille.Workload
---@return rille.MemoryUses
local function engine_uses(network, sizes, options, work)
  local size = dtypes.INFO[options.dtype].size
  local slot = Cache.slot_bytes(network, options.dtype)
  local in_windows = work.sampled + work.sequences * WindowPages.most_tokens(network.window or 0)
  local states = work.sequences > 0 and work.sequences + 1 or 0
  local limit = (work.cache_limit or math.huge) * Cache.bytes_per_token(network, options.dtype)
  local pools = { full = work.cached * slot.full, state = states * slot.state }
  pools.window = math.min(math.min(work.cached, in_windows) * slot.window, limit)
  -- A pool never shrinks, so in time each may reach the limit.
  if work.fills_cache and work.cache_limit then
    pools.full = slot.full > 0 and math.max(pools.full, limit) or 0
    pools.window = slot.window > 0 and limit or 0
    pools.state = math.min(Scheduler.MAX_SEQUENCES * slot.state, math.max(pools.state, limit))
  end
  return {
    ["KV cache"] = estimate.total(pools),
    ["kept activations"] = size * sizes.outputs * (options.keep_activations or 0),
    logits = logits(network, work.sequences, options.device), -- in the pool of the decode steps' graphs
  }
end

---@param uses rille.MemoryUses
---@return number
function estimate.total(uses)
  local total = 0
  for _, bytes in pairs(uses) do
    total = total + bytes
  end
  return total
end

---@param uses rille.MemoryUses
---@param more rille.MemoryUses
---@return rille.MemoryUses uses
function estimate.add(uses, more)
  for name, bytes in pairs(more) do
    uses[name] = (uses[name] or 0) + bytes
  end
  return uses
end
local add = estimate.add

--- The fullest of a step's phases, on the device, and what --offload keeps in the host's memory meanwhile.
---@param models rille.Outlines
---@param options table<string, any>
---@param division rille.Division
---@param work rille.Workload
---@return rille.MemoryUses device
---@return rille.MemoryUses offloaded
function estimate.peak(models, options, division, work)
  local network, size = models.policy._network, dtypes.INFO[options.dtype].size
  local policy = footprint(models.policy, options, division, options.lora)
  local lasting = network.head and engine_uses(network, policy.sizes, options, work) or {}
  local offloaded = {}
  local shards = options.offload and offloaded or lasting
  local first, later, update = {}, {}, {}
  local rollout = {
    weights = work.sampled > 0 and policy.whole or policy.gathered,
    activations = size * work.sampled * network.saved_per_token,
    logits = logits(network, work.sequences, options.device),
  }

  ---@param bytes table<string, any> a footprint
  ---@param name string
  local function add_training(bytes, name)
    local gradients = options.offload and 0 or bytes.gradients
    local passing = { [name] = bytes.gathered, gradients = bytes.gathered_gradients }
    add(shards, { optimizer = bytes.state, gradients = bytes.gradients - gradients })
    -- Gradients appear as the first micro-batch's activations go, so most take their place.
    add(add(first, passing), { activations = bytes.per_token * work.first, gradients = bytes.early_gradients })
    add(add(later, passing), { activations = bytes.per_token * work.later, gradients = gradients })
    add(add(update, passing), { gradients = gradients })
  end

  shards.weights = policy.stored
  if options.device == "cpu" then
    lasting.workspace = F32 * math.min(policy.sizes.largest, PACKED_ELEMENTS) + PACKED_ROWS
  end
  if work.first > 0 then
    add_training(policy, "weights")
    first.logits = logits(network, math.min(work.scored, work.first), options.device)
    later.logits = logits(network, math.min(work.scored, work.later), options.device)
  end
  if work.first > 0 and models.critic then
    local critic = footprint(models.critic, tables.overlay(tables.overlay({}, options), { quantize = false }), division)
    shards.critic = critic.stored
    add_training(critic, "critic")
  end
  if work.first > 0 and models.reference then
    shards["reference model"] = footprint(models.reference, options, division).stored
  end
  local teaching = {}
  for _, frozen in ipairs(models.frozen or {}) do
    local own = { dtype = options.dtype, device = options.device, quantize = frozen.quantize }
    add(lasting, { [frozen.use] = footprint(frozen.model, own, WHOLE).stored })
    if frozen.use == "teacher" then -- whose logits stand beside the student's
      add(first, { logits = first.logits })
      add(later, { logits = later.logits })
      -- Its pass comes before the student's, and holds one block's tensors at a time.
      teaching.activations = 2 * size * frozen.model._network.saved_per_token * math.max(work.first, work.later)
      teaching.gradients = work.later > 0 and later.gradients or nil
    end
  end
  if models.decoder then
    local sizes = sizes_of(models.decoder)
    lasting.decoder = F32 * (sizes.blocks + sizes.ends)
  end
  -- Merging an adapter holds the weight, the change and their sum in f32.
  local saving = { saving = work.first > 0 and options.lora and 3 * F32 * policy.sizes.largest or 0 }
  if work.first > 0 and options.quantize then -- each original is read again
    saving.saving = math.max(saving.saving, size * network.embedding._count)
  end

  local fullest = rollout
  for _, phase in ipairs({ first, later, teaching, update, saving }) do
    fullest = estimate.total(phase) > estimate.total(fullest) and phase or fullest
  end
  return add(lasting, fullest), offloaded
end

return estimate
