--- Searches for other options with which a run would fit.
local config = require("rille.train.run.config")
local declared = require("rille.base.options")
local tables = require("rille.base.tables")

local remedies = {}

local LORA_RANK, MOST_RANKS = 16, 1024
local FEWEST_TOKENS, AMPLE_TOKENS = 256, 2048

--- New values by their options' keys. `times` multiplies the number of ranks, on more hosts or GPUs.
---@alias rille.Change table<string, any>

--- Whether the recipe has these options, and the run may still change them.
---@param options table<string, any>
---@param change rille.Change
---@return boolean
local function is_possible(options, change)
  for key in pairs(change) do
    if key ~= "times" and (not config.declares(options, key) or options.resume and options._run.fixed[key]) then
      return false
    end
  end
  return true
end

--- Changes that cost only time, each with those before it that are possible. The first is none.
---@param options table<string, any>
---@return rille.Change[]
local function savings(options)
  local list = { {} }
  local function add(change)
    if is_possible(options, change) then
      table.insert(list, tables.overlay(tables.overlay({}, list[#list]), change))
    end
  end
  if (options.keep_activations or 0) > 0 then
    add({ keep_activations = 0 })
  end
  if options.recompute_fraction then
    add({ recompute_fraction = 1 })
  elseif not options.recompute then
    add({ recompute = true })
  end
  local tokens = options.micro_tokens or 0
  while tokens > FEWEST_TOKENS do
    tokens = math.max(FEWEST_TOKENS, math.floor(tokens / 2))
    add({ micro_tokens = tokens })
  end
  for _, slots in ipairs({ 16384, 4096, 1024 }) do
    if slots < (options.cache_tokens or math.huge) then
      add({ cache_tokens = slots })
    end
  end
  return list
end

--- Lists of changes that go deeper, of each of which the first that fits is offered.
---@param options table<string, any>
---@param ranks integer
---@return rille.Change[][]
local function approaches(options, ranks)
  local smaller, sharded, list = {}, {}, { { {} } }
  local dtype = options.dtype == "f32" and "bf16" or nil
  if dtype then
    table.insert(smaller, { dtype = dtype })
  end
  if (options.lora or math.huge) > LORA_RANK and options.micro_tokens then
    table.insert(smaller, { lora = LORA_RANK })
    table.insert(smaller, { lora = LORA_RANK, dtype = dtype })
  end
  local is_whole = (options.shard or "none") == "none" and not (options.stages or options.offload)
  if is_whole and (options.tensor_parallel or 1) == 1 and not options.quantize then
    local rank = options.micro_tokens and not options.lora and LORA_RANK or nil
    table.insert(smaller, { lora = rank, dtype = dtype, quantize = "int8" })
  end
  table.insert(list, smaller)
  if not (options.stages or options.quantize or (options.max_staleness or 0) > 0) then
    local keep = (options.keep_activations or 0) > 0 and 0 or nil
    local times = (ranks == 1 or options.shard == "full") and 2 or 1
    while ranks * times <= MOST_RANKS do
      table.insert(sharded, { shard = "full", times = times, keep_activations = keep })
      times = times * 2
    end
    if options.device == "cuda" and not options.offload then
      table.insert(list, { { offload = true, keep_activations = keep } })
    end
  end
  table.insert(list, sharded)
  return list
end

--- The base change with the fewest savings that make it fit, less those that it can do without.
---@param base rille.Change
---@param steps rille.Change[] from `savings`
---@param fits fun(change: rille.Change): boolean
---@return rille.Change?
local function with_savings(base, steps, fits)
  local function with(saving)
    return tables.overlay(tables.overlay({}, saving), base)
  end
  if not (fits(with(steps[#steps])) or fits(base)) then
    return nil
  end
  for _, saving in ipairs(steps) do
    local change = with(saving)
    if fits(change) then
      for _, key in ipairs({ "micro_tokens", "recompute", "recompute_fraction", "keep_activations" }) do
        change[key] = base[key]
        if not fits(change) then
          change[key] = with(saving)[key]
        end
      end
      return change
    end
  end
end

--- A micro-batch that is larger than a CPU's default can be halved at next to no cost.
---@param options table<string, any>
---@param fits fun(change: rille.Change): boolean
---@return rille.Change?
local function smaller_micro_batches(options, fits)
  local tokens = math.floor((options.micro_tokens or 0) / 2)
  while tokens >= AMPLE_TOKENS do
    if fits({ micro_tokens = tokens }) then
      return { micro_tokens = tokens }
    end
    tokens = math.floor(tokens / 2)
  end
end

--- Some changes that each make the run fit.
---@param options table<string, any>
---@param ranks integer
---@param fits fun(change: rille.Change): boolean
---@return rille.Change[]
function remedies.find(options, ranks, fits)
  local found = { smaller_micro_batches(options, fits) }
  if found[1] then
    return found
  end
  for _, approach in ipairs(approaches(options, ranks)) do
    local change -- the approach's mildest that fits
    for _, base in ipairs(approach) do
      if not change and is_possible(options, base) then
        change = with_savings(base, savings(options), fits)
      end
    end
    -- More machines are no advice where this one would do with the same training.
    local is_needless = change and change.times and found[1] and not found[1].lora and not found[1].offload
    if change and next(change) and not is_needless then
      table.insert(found, change)
    end
  end
  return found
end

local ORDER =
  "lora quantize dtype offload shard keep-activations recompute recompute-fraction micro-tokens cache-tokens"

--- A change as it is typed.
---@param change rille.Change
---@return string
function remedies.flags(change)
  local words = {}
  for flag in ORDER:gmatch("%S+") do
    local value = change[declared.key(flag)]
    if value then
      table.insert(words, value == true and "--" .. flag or ("--%s %s"):format(flag, value))
    end
  end
  return table.concat(words, " ")
end

return remedies
