--- Sizes the KV cache and micro-batches from a GPU's memory, where the user has left them open. The cache comes first,
--- since a rollout in two waves takes twice as long.
local Cache = require("rille.models.kv_cache")
local gpu = require("rille.tensor.gpu")
local tables = require("rille.base.tables")

local gpu_sizes = {}

--- Sizes are chosen for at most this share of the GPU, and in coarse steps. So what else lies on it seldom changes
--- them, and with them a run's rounding.
gpu_sizes.SHARE = 0.95

local CACHE_STEPS = 16
local MICRO_TOKENS = { 65536, 49152, 32768, 24576, 16384, 12288, 8192, 6144, 4096, 3072 }

--- Whether the run fits after a change to its options, even if it fills its cache and its micro-batches.
---@alias rille.FitsWhenFull fun(change: rille.Change): boolean

--- The least that holds what the run wants, or else the most that fits; nil if the engine's default is no smaller.
---@param network rille.Network
---@param dtype rille.Dtype
---@param wanted number tokens
---@param fits rille.FitsWhenFull
---@return integer?
local function cache_tokens(network, dtype, wanted, fits)
  local default, chosen = Cache.default_tokens(network, dtype, "cuda"), nil
  for step = 1, CACHE_STEPS do
    local tokens = math.floor(gpu.bytes() * step / CACHE_STEPS / Cache.bytes_per_token(network, dtype))
    if tokens > default and (chosen or default) < wanted and fits({ cache_tokens = tokens }) then
      chosen = tokens
    end
  end
  return chosen
end

---@param options table<string, any>
---@param network any
---@param wanted_cache number tokens, with which no sequence would wait
---@param fits rille.FitsWhenFull
---@return rille.Change
function gpu_sizes.choose(options, network, wanted_cache, fits)
  local sizes = {}
  if wanted_cache > 0 and not options.cache_tokens then
    sizes.cache_tokens = cache_tokens(network, options.dtype or "bf16", wanted_cache, fits)
  end
  -- A pipeline needs several micro-batches to keep its stages busy.
  local default = not options.stages and options._open and options._open.micro_tokens
  if not default or options.micro_tokens ~= default then
    return sizes
  end
  for _, tokens in ipairs(MICRO_TOKENS) do
    if tokens > default and fits(tables.overlay({ micro_tokens = tokens }, sizes)) then
      sizes.micro_tokens = tokens
      break
    end
  end
  return sizes
end

return gpu_sizes
