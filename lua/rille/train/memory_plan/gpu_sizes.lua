--- Sizes the KV cache and micro-batches from a GPU's memory, where the user has left them open. The cache comes first,
--- since a rollout in two waves takes twice as long.
local Cache = require("rille.models.kv_cache")
local demand = require("rille.train.memory_plan.demand")
local gpu = require("rille.tensor.gpu")
local tables = require("rille.base.tables")

local gpu_sizes = {}

--- Sizes are chosen for at most this share of the GPU, and in coarse steps. So what else lies on it seldom changes
--- them, and with them a run's rounding.
local SHARE = 0.95

local CACHE_STEPS = 16
local MICRO_TOKENS = { 65536, 49152, 32768, 24576, 16384, 12288, 8192, 6144, 4096, 3072 }

--- Whether the run fits after a change to its options, even if it fills its cache and its micro-batches.
---@param plan rille.MemoryPlan
---@param change rille.Change
---@return boolean
local function fits(plan, change)
  local need = demand.needs_of(plan, change, true)[1]
  return need.most * (1 + demand.HEADROOM) <= math.min(need.limit.bytes, SHARE * gpu.bytes())
end

--- The least that holds what the run wants, or else the most that fits; nil if the engine's default is no smaller.
---@param plan rille.MemoryPlan
---@return integer?
local function cache_tokens(plan)
  local network, dtype = plan.models.policy._network, plan.options.dtype or "bf16"
  local wanted = demand.most_work(plan).cache_wanted
  if not wanted or plan.options.cache_tokens then
    return nil
  end
  local default, chosen = Cache.default_tokens(network, dtype, "cuda"), nil
  for step = 1, CACHE_STEPS do
    local tokens = math.floor(gpu.bytes() * step / CACHE_STEPS / Cache.bytes_per_token(network, dtype))
    if tokens > default and (chosen or default) < wanted and fits(plan, { cache_tokens = tokens }) then
      chosen = tokens
    end
  end
  return chosen
end

--- For this rank's GPU.
---@param plan rille.MemoryPlan
---@return rille.Change
function gpu_sizes.choose(plan)
  local options, sizes = plan.options, { cache_tokens = cache_tokens(plan) }
  -- A pipeline needs several micro-batches to keep its stages busy.
  local default = not options.stages and options._open and options._open.micro_tokens
  if not default or options.micro_tokens ~= default then
    return sizes
  end
  for _, tokens in ipairs(MICRO_TOKENS) do
    if tokens > default and fits(plan, tables.overlay({ micro_tokens = tokens }, sizes)) then
      sizes.micro_tokens = tokens
      break
    end
  end
  return sizes
end

--- Takes what all ranks have room for. config.json records the micro-batches' size, so a resumed run rounds alike.
---@param plan rille.MemoryPlan
---@param all_sizes rille.Change[] of each rank
function gpu_sizes.adopt(plan, all_sizes)
  local function smallest(key)
    local least = math.huge
    for _, sizes in ipairs(all_sizes) do
      least = math.min(least, sizes[key] or 0)
    end
    return least > 0 and least or nil
  end
  plan.cache_tokens = smallest("cache_tokens")
  plan.options.micro_tokens = smallest("micro_tokens") or plan.options.micro_tokens
end

return gpu_sizes
