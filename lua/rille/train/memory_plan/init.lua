--- The memory plan: says what a run needs before its weights are fetched, and refuses one that cannot fit.
local config = require("rille.train.run.config")
local demand = require("rille.train.memory_plan.demand")
local errors = require("rille.base.errors")
local estimate = require("rille.train.memory_plan.estimate")
local gpu_sizes = require("rille.train.memory_plan.gpu_sizes")
local json = require("rille.base.json")
local launch = require("rille.base.launch")
local limits = require("rille.train.memory_plan.limits")
local messages = require("rille.comm.messages")
local remedies = require("rille.train.memory_plan.remedies")
local terminal = require("rille.base.terminal")

local memory_plan = {}

local all_fit, needs_of = demand.all_fit, demand.needs_of

---@type rille.Option
memory_plan.OPTION = { "memory-check", { "on", "off" }, "on", "Refuse a run that the memory plan says cannot fit" }

--- A run is refused only if it would not fit with this much less.
local DOUBT = 0.05
--- Activations that are kept unasked take at most this share of the available memory.
local KEPT_SHARE = 0.25

--- The workload under these options, where so many ranks share a step. Lengths that are not known yet, such as those of
--- replies, are the shortest or the longest that they can be.
---@alias rille.WorkloadOf fun(options: table<string, any>, shares: integer, is_upper_bound: boolean): rille.Workload

--- The engine's options of those names: as the user gave them, or else what there is room for.
---@alias rille.EngineSizes { keep_activations: integer?, cache_tokens: integer? }

---@class rille.MemoryPlan
---@field models rille.Outlines
---@field options table<string, any>
---@field workload rille.WorkloadOf
---@field ranks integer of the job
---@field in_use number
---@field kept_tokens? integer
---@field cache_tokens? integer that was chosen for a GPU
---@field limits rille.MemoryLimit[] the GPU's first, if the run is on one

--- How many of a rollout's tokens have room for their activations: 0 if those could not be reused, or memory is short.
---@param plan rille.MemoryPlan
---@return integer
local function tokens_to_keep(plan)
  local options = plan.options
  local is_saving_memory = options.recompute or options.recompute_fraction or options.offload
  -- On a GPU they would add a launch to each product of each decode step, and take the micro-batches' room.
  if plan.ranks > 1 or is_saving_memory or (options.max_staleness or 0) > 0 or options.device == "cuda" then
    return 0
  end
  local wanted = demand.most_work(plan).rolled_out or 0
  local room, with_one = math.min(wanted, 2 ^ 24), needs_of(plan, { keep_activations = 1 })
  for i, need in ipairs(needs_of(plan, {})) do
    local spare =
      math.min(KEPT_SHARE * need.limit.bytes, need.limit.bytes / (1 + demand.HEADROOM) - (need.most - need.held))
    local per_token = with_one[i].most - need.most
    if per_token > 0 then
      room = math.min(room, math.floor(spare / per_token))
    end
  end
  -- A micro-batch gains only if all its tokens were kept, though replies are often well below their limit.
  return room >= wanted / 4 and room or 0
end

--- The first need that is tight, or else that of the run's device.
---@param needs rille.MemoryNeed[]
---@return rille.MemoryNeed
local function shown_need(needs)
  for _, need in ipairs(needs) do
    if not all_fit({ need }, "most") then
      return need
    end
  end
  return needs[1]
end

---@param bytes number
---@return string
local function size_text(bytes)
  if bytes < 999.5e6 then
    return ("%.0f MB"):format(bytes / 1e6)
  end
  return (bytes < 1e10 and "%.2f GB" or "%.1f GB"):format(bytes / 1e9)
end

---@param need rille.MemoryNeed
---@return string
local function range_text(need)
  if need.most < 1.02 * need.least or size_text(need.most) == size_text(need.least) then
    return size_text(need.most)
  end
  return ("%s to %s"):format(size_text(need.least), size_text(need.most))
end

---@param need rille.MemoryNeed
---@return string
local function need_text(need)
  local whose = need.ranks > 1 and (" for %d ranks"):format(need.ranks) or ""
  local swap = need.limit.swap > 0 and not all_fit({ need }, "most") and need.limit.swap
  local more = swap and (", and %s of swap"):format(size_text(swap)) or ""
  local available = size_text(need.available)
  return ("%s%s, with %s available %s%s"):format(range_text(need), whose, available, need.limit.source, more)
end

--- The uses that take a hundredth or more, largest first.
---@param need rille.MemoryNeed
---@param bound "least"|"most"
---@return string
local function uses_text(need, bound)
  local uses = need.uses[bound]
  local names, parts = json.keys(uses), {}
  table.sort(names, function(a, b)
    return uses[a] > uses[b] or uses[a] == uses[b] and a < b
  end)
  for _, name in ipairs(names) do
    if uses[name] >= estimate.total(uses) / 100 then
      table.insert(parts, ("%s %s"):format(name, size_text(uses[name])))
    end
  end
  return (need.ranks > 1 and "On each rank: " or "Of that: ") .. table.concat(parts, ", ")
end

--- A line for each change of the options with which the run would fit.
---@param plan rille.MemoryPlan
---@param bound "least"|"most"
---@return string
local function offers(plan, bound)
  local function fits(change)
    local is_other_rank = change.lora and plan.models.policy._source.adapter
    return not is_other_rank and all_fit(needs_of(plan, change), bound)
  end
  local lines, is_gpu = {}, plan.options.device == "cuda"
  for i, change in ipairs(remedies.find(plan.options, plan.ranks, fits)) do
    local flags = remedies.flags(change)
    if (change.times or 1) > 1 then
      local count = change.times * (is_gpu and plan.ranks or math.ceil(plan.ranks / launch.local_size()))
      flags = ("%s, on %d such %s"):format(flags, count, is_gpu and "GPUs" or "hosts")
    end
    lines[i] = ("\n  %s  (%s)"):format(flags, range_text(shown_need(needs_of(plan, change))))
  end
  return table.concat(lines)
end

--- What would fit, with the longest replies if anything does.
---@param plan rille.MemoryPlan
---@param needs rille.MemoryNeed[]
---@return string
local function advice(plan, needs)
  local certain = offers(plan, "most")
  if certain ~= "" then
    return "It would fit with any of:" .. certain
  elseif all_fit(needs, "least") then
    return "It fits while replies and rows are short; lower --max-new-tokens, or leave out the longest rows."
  end
  local possible = offers(plan, "least")
  if possible ~= "" then
    return "While replies and rows are short, it would fit with any of:" .. possible
  end
  return "No option would make it fit; choose a smaller --model, or a machine with more memory."
end

--- Says what the run needs, and raises if that is clearly more than there is.
---@param plan rille.MemoryPlan
local function judge(plan)
  local needs, options = needs_of(plan, { kept_tokens = plan.kept_tokens }), plan.options
  local may_refuse = options.memory_check ~= "off" and not options.preview
  for _, need in ipairs(needs) do
    if may_refuse and (need.least - need.held) * (1 - DOUBT) > need.limit.bytes + need.limit.swap then
      local text = "not enough memory: this run needs %s.\n%s.\n%s\nTo try it all the same, add --memory-check off."
      errors.raise(text, need_text(need), uses_text(need, "least"), advice(plan, needs))
    end
  end
  local shown = shown_need(needs)
  local is_tight = not all_fit(needs, "most")
  terminal.say("Memory%s: %s", options.micro_tokens and "" or " without training", need_text(shown))
  if options.device == "cuda" and options.micro_tokens then
    terminal.say("Micro-batches have up to %d tokens (--micro-tokens)", options.micro_tokens)
  end
  if is_tight or options.preview then
    terminal.say("%s", uses_text(shown, "most"))
  end
  if is_tight then
    terminal.say("warning: this run may run out of memory. %s", advice(plan, needs))
  end
end

--- Every rank must call it, before any loads weights. If one has too little memory, all raise.
---@param job { options: table<string, any>, layout: rille.Layout }
---@param models rille.Outlines
---@param workload rille.WorkloadOf
---@return rille.EngineSizes
function memory_plan.check(job, models, workload)
  local options, team = job.options, job.layout.mesh.team
  local plan = { models = models, options = options, workload = workload, ranks = job.layout.mesh.world.size }
  local all_sizes = messages.gather_results(team, function()
    collectgarbage() -- an earlier run of this process may have left its tensors
    plan.in_use, plan.limits = limits.in_use(), limits.host()
    if options.device ~= "cuda" then
      return {}
    end
    table.insert(plan.limits, 1, limits.gpu())
    return gpu_sizes.choose(plan)
  end)
  gpu_sizes.adopt(plan, all_sizes)
  messages.gather_results(team, function()
    if config.declares(options, "keep_activations") and not options.keep_activations then
      plan.kept_tokens = tokens_to_keep(plan)
    end
    judge(plan)
  end)
  return {
    keep_activations = plan.kept_tokens or options.keep_activations,
    cache_tokens = plan.cache_tokens or options.cache_tokens,
  }
end

return memory_plan
