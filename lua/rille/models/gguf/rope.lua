--- Rotary positions as llama.cpp takes them. All its architectures have linear scaling and YaRN. Some also take a
--- tensor that divides each frequency, which can stand for any scaling.
local rotary = require("rille.models.rotary")

local rope = {}

local ORIGINAL = "original_max_position_embeddings"

--- What a frequency of 0 is divided by.
local STILL = 1e30

--- Of the architectures with YaRN. For the others, Ollama has code of its own, which reads no attention factor.
local OLLAMA_USES_LLAMA_CPP = { qwen2 = true, smollm3 = true }

---@param plan rille.GgufPlan
---@param attention rille.AttentionState
---@return rille.RopeFacts
function rope.of(plan, attention)
  plan:need(attention.rope, "needs rope in its first layer")
  return rotary.facts[attention.rope]
end

--- Sets the keys of a rope that is not scaled.
---@param plan rille.GgufPlan
---@param facts rille.RopeFacts
---@param suffix? string of the keys
local function set_base(plan, facts, suffix)
  plan:set("rope.freq_base" .. (suffix or ""), "f32", facts.parameters:number("rope_theta"))
  plan:set("rope.dimension_count" .. (suffix or ""), "u32", 2 * #facts.frequencies)
end

--- Any rope, for an architecture that reads such tensors.
---@param plan rille.GgufPlan
---@param facts rille.RopeFacts
---@param ... string their names
function rope.as_divisors(plan, facts, ...)
  set_base(plan, facts)
  local theta, divisors = facts.parameters:number("rope_theta"), {}
  for i, frequency in ipairs(facts.frequencies) do
    divisors[i] = frequency == 0 and STILL or theta ^ (-(i - 1) / #facts.frequencies) / frequency
  end
  for _, name in ipairs({ ... }) do
    plan:add(name .. ".weight", divisors)
  end
  plan:set("rope.scaling.attn_factor", "f32", facts.amplitude)
end

---@param plan rille.GgufPlan
---@param facts rille.RopeFacts
local function set_yarn(plan, facts)
  local is_mistral3 = plan.architecture == "mistral3" -- the only one that reads more than the factor and the context
  local parameters = facts.parameters
  local original = parameters:size(ORIGINAL)
  local factor = parameters:number("factor", plan.config:size("max_position_embeddings") / original)
  plan:need(
    parameters:flag("truncate", true) and factor >= 1,
    "has YaRN only with truncate, and a factor of at least 1"
  )
  for key, usual in pairs({ beta_fast = 32, beta_slow = 1 }) do
    local beta = parameters:number(key, 0) > 0 and parameters:number(key) or usual
    plan:need(is_mistral3 or beta == usual, ("has YaRN only with %s = %d"):format(key, usual))
    plan:set("rope.scaling.yarn_" .. key, "f32", beta)
    plan:set("rope.scaling." .. key, "f32", beta) -- Ollama's spelling
  end
  plan:set("rope.scaling.factor", "f32", factor)
  plan:set("rope.scaling.original_context_length", "u32", original)
  local usual = 1 + 0.1 * math.log(factor) -- by which llama.cpp scales the cos and sin anyway
  plan:set("rope.scaling.attn_factor", "f32", facts.amplitude / usual)
  if is_mistral3 and facts.amplitude == 1 then -- Ollama's code for it takes these as a switch
    plan:set("rope.scaling.mscale", "f32", 1)
    plan:set("rope.scaling.mscale_all_dim", "f32", 1)
  elseif not OLLAMA_USES_LLAMA_CPP[plan.architecture] then
    plan.ollama_obstacle = "YaRN"
  end
end

--- A rope that the keys alone describe.
---@param plan rille.GgufPlan
---@param facts rille.RopeFacts
---@param has_windows? boolean whose layers would get a part of YaRN too
function rope.as_keys(plan, facts, has_windows)
  set_base(plan, facts)
  local kind = facts.parameters:get("rope_type")
  if kind == "linear" then
    plan:set("rope.scaling.factor", "f32", facts.parameters:number("factor"))
  elseif kind == "yarn" and not has_windows then
    set_yarn(plan, facts)
  else
    plan:need(kind == "default", "has no rope_type " .. kind)
  end
  plan:set("rope.scaling.type", "string", kind ~= "default" and kind or nil)
end

--- The rope of sliding layers, where that is another.
---@param plan rille.GgufPlan
---@param facts rille.RopeFacts
function rope.of_sliding_layers(plan, facts)
  plan:need(facts.parameters:get("rope_type") == "default", "has no rope scaling in sliding layers")
  set_base(plan, facts, "_swa")
  plan:set("rope.local.freq_base", "f32", facts.parameters:number("rope_theta")) -- Ollama's spelling
end

--- Has the rows of each head of q and k alternate between its halves. llama.cpp's Llama turns neighbours, and
--- transformers' turns an element of the first half with one of the second.
---@param plan rille.GgufPlan
function rope.interleave(plan)
  local half = plan:attention().head_dim / 2
  plan:edit("^attn_[qk]%.", function(weight)
    return weight:reshape({ weight:size(1) / (2 * half), 2, half, -1 }):transpose(2, 3)
  end)
end

return rope
