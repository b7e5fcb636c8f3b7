--- What a plan's run needs of each kind of memory, as it is or after a change to its options.
local estimate = require("rille.train.memory_plan.estimate")
local launch = require("rille.base.launch")
local tables = require("rille.base.tables")

local demand = {}

--- A run is said to fit with this much to spare, since the plan leaves out the gaps between tensors.
demand.HEADROOM = 0.1

--- What a run needs under one limit. The next three figures include what is `held`.
---@class rille.MemoryNeed
---@field least number
---@field most number
---@field available number
---@field held number by its processes already
---@field limit rille.MemoryLimit
---@field ranks integer that they are of
---@field uses { least: rille.MemoryUses, most: rille.MemoryUses } of one rank

--- How the ranks divide the work, and how many of them hold that much in this host's memory.
---@param plan rille.MemoryPlan
---@param options table<string, any>
---@param ranks integer
---@return rille.Division
---@return integer here
local function divide(plan, options, ranks)
  local here, tensor = launch.local_size(), options.tensor_parallel or 1
  local division = { shards = 1, tensor = tensor, context = (options.ulysses or 1) * (options.ring or 1), blocks = 1 }
  if options.stages then
    -- Only the edge runs the recipe. Where all stages share its memory, they hold one model between them.
    if options.device == "cuda" or here < ranks then
      division.blocks = math.min(1, 2 * (options.edge_layers or 1) / #plan.models.policy._network.blocks)
    end
    return division, 1
  elseif options.shard == "full" then
    division.shards = ranks / tensor
  elseif (options.shard or "none") ~= "none" then
    division.shards = options.shard_size or math.max(1, here / tensor)
  end
  return division, here
end

---@param plan rille.MemoryPlan
---@param change rille.Change
---@return table<string, any> options after that change
---@return fun(is_upper_bound: boolean): rille.Workload
local function options_of(plan, change)
  local options = tables.overlay({ dtype = "bf16", device = "cpu", cache_tokens = plan.cache_tokens }, plan.options)
  tables.overlay(options, change)
  local ranks = plan.ranks * (change.times or 1)
  local division = divide(plan, options, ranks)
  local shares = options.stages and 1 or ranks / (division.tensor * division.context)
  return options, function(is_upper_bound)
    return plan.workload(options, shares, is_upper_bound)
  end
end

--- What the run would need under each limit, after a change to its options.
---@param plan rille.MemoryPlan
---@param change rille.Change
---@param is_full? boolean count the cache and micro-batches at their limits, as later steps and episodes may fill them
---@return rille.MemoryNeed[]
function demand.needs_of(plan, change, is_full)
  local options, work_of = options_of(plan, change)
  local division, here = divide(plan, options, plan.ranks * (change.times or 1))
  local models = tables.overlay({}, plan.models)
  if options.lora then
    models.reference = nil -- it is the policy without its adapters
  end
  local needs = {}
  for _, bound in ipairs({ "most", "least" }) do
    local work = work_of(bound == "most")
    if is_full then
      work.fills_cache = true
      work.later = work.first > 0 and math.max(work.later, options.micro_tokens) or 0
      work.scored = math.max(work.scored, work.later)
    end
    if change.kept_tokens and options.device == "cpu" then -- the room that short replies leave unused takes no memory
      options.keep_activations = math.min(change.kept_tokens, work.rolled_out or math.huge)
    end
    local tensors, offloaded = estimate.peak(models, options, division, work)
    local host = estimate.add({ ["program and data"] = plan.in_use }, offloaded)
    if options.device ~= "cuda" then
      estimate.add(host, tensors)
    end
    for i, limit in ipairs(plan.limits) do
      local need = needs[i] or { limit = limit, ranks = limit.is_shared and here or 1, uses = {} }
      need.uses[bound] = options.device == "cuda" and i == 1 and tensors or host
      need.held = need.uses[bound] == host and need.ranks * plan.in_use or 0
      need.available = limit.bytes + need.held
      need[bound] = need.ranks * estimate.total(need.uses[bound])
      needs[i] = need
    end
  end
  return needs
end

---@param needs rille.MemoryNeed[]
---@param bound "least"|"most"
---@return boolean
function demand.all_fit(needs, bound)
  for _, need in ipairs(needs) do
    if (need[bound] - need.held) * (1 + demand.HEADROOM) > need.limit.bytes then
      return false
    end
  end
  return true
end

--- The workload with the longest replies.
---@param plan rille.MemoryPlan
---@return rille.Workload
function demand.most_work(plan)
  local _, work_of = options_of(plan, {})
  return work_of(true)
end

return demand
