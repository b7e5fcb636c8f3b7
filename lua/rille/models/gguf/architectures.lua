--- For each family, llama.cpp's architecture: what it needs beyond the common keys, and what it has not. It takes no
--- notice of a setting that it lacks, so each such setting is refused here, or is worked into the weights.
local joining = require("rille.tensor.joining")
local rope = require("rille.models.gguf.rope")
local shapes = require("rille.tensor.shapes")
local tables = require("rille.base.tables")
local tensors = require("rille.tensor")

---@class rille.GgufArchitecture
---@field name string
---@field describe fun(plan: rille.GgufPlan)
---@field names? table<string, string> in place of those of names.lua
---@field biases? string a pattern for the names of those that it reads
---@field has_windows? boolean

---@type table<string, rille.GgufArchitecture> by the text model's `model_type`
local architectures = {}

local FULL, SLIDING = "full_attention", "sliding_attention"
local NORM_AFTER_ATTENTION = { post_attention_layernorm = "post_attention_norm" }

---@param plan rille.GgufPlan
---@param layer_type? string
---@return rille.RopeFacts
local function rope_of(plan, layer_type)
  return rope.of(plan, plan:attention(layer_type))
end

---@param plan rille.GgufPlan
local function need_usual_head_dim(plan)
  local size = plan:attention().head_dim * plan.network.heads
  plan:need(size == plan.network.hidden_size, "needs head_dim to be hidden_size / num_attention_heads")
end

--- For norms that scale by 1 + w.
---@param weight rille.Tensor
---@return rille.Tensor
local function plus_one(weight)
  return weight + 1
end

---@param plan rille.GgufPlan
---@param picks integer
local function set_experts(plan, picks)
  local shape = plan:find("^ffn_down_exps%.weight")[1].shape
  plan:set("expert_count", "u32", shape[1])
  plan:set("expert_used_count", "u32", picks)
  plan:set("expert_feed_forward_length", "u32", shape[3])
end

--- Sliding layers wherever the config has them, and any rope in the others.
---@param plan rille.GgufPlan
local function set_mixed_attention(plan)
  plan:set("attention.sliding_window", "u32", plan.config:size("sliding_window"))
  plan:set("attention.sliding_window_pattern", "bool", plan:layers_of(SLIDING))
  rope.of_sliding_layers(plan, rope_of(plan, SLIDING))
  plan:need(not rope_of(plan, FULL).amplitude, "has neither YaRN nor longrope")
  rope.as_divisors(plan, rope_of(plan, FULL), "rope_freqs")
end

architectures.llama = {
  name = "llama",
  biases = ".",
  describe = function(plan)
    local facts = rope_of(plan)
    if facts.parameters:get("rope_type") == "default" then
      rope.as_keys(plan, facts)
    else
      rope.as_divisors(plan, facts, "rope_freqs")
    end
    rope.interleave(plan)
  end,
}

architectures.mistral = architectures.llama

architectures.ministral3 = {
  name = "mistral3",
  describe = function(plan)
    local parameters = rope_of(plan).parameters
    rope.as_keys(plan, rope_of(plan))
    rope.interleave(plan)
    plan:set("rope.scaling.original_context_length", "u32", parameters:size("original_max_position_embeddings"))
    plan:set("attention.temperature_scale", "f32", parameters:number("llama_4_scaling_beta"))
    plan:set("rope.scaling_beta", "f32", parameters:number("llama_4_scaling_beta")) -- Ollama's spelling
  end,
}

architectures.smollm3 = {
  name = "smollm3",
  biases = "^attn_[qkv]%.",
  describe = function(plan)
    for layer, state in ipairs(plan.network.states) do
      plan:need((layer % 4 == 0) == not state.attention.rope, "needs no_rope_layers to be every fourth layer")
    end
    rope.as_keys(plan, rope_of(plan))
    rope.interleave(plan)
  end,
}

architectures.qwen2 = {
  name = "qwen2",
  biases = "^attn_[qkv]%.",
  describe = function(plan)
    need_usual_head_dim(plan)
    rope.as_keys(plan, rope_of(plan))
  end,
}

architectures.qwen3 = {
  name = "qwen3",
  describe = function(plan)
    rope.as_keys(plan, rope_of(plan))
  end,
}

architectures.qwen3_moe = {
  name = "qwen3moe",
  describe = function(plan)
    local has_dense = plan:find("^ffn_down%.")[1]
    plan:need(not has_dense, "needs experts in every layer: no mlp_only_layers, and a decoder_sparse_step of 1")
    plan:need(plan.config:flag("norm_topk_prob", false), "needs norm_topk_prob")
    rope.as_keys(plan, rope_of(plan))
    set_experts(plan, plan.config:size("num_experts_per_tok", 8))
    plan:set("feed_forward_length", "u32", plan.config:size("intermediate_size", 6144))
    for _, gate in ipairs(plan:find("^ffn_gate_up_exps")) do
      local size, up = gate.shape[2] / 2, tables.overlay({}, gate)
      table.insert(plan.tensors, up)
      for half, tensor in ipairs({ gate, up }) do
        tensor.name = half == 1 and "ffn_gate_exps.weight" or "ffn_up_exps.weight"
        tensor.shape = shapes.with(tensor.shape, 2, size)
        tensor.edits = {
          function(weight)
            return weight:narrow(2, (half - 1) * size + 1, size)
          end,
        }
      end
    end
  end,
}

--- In transformers, a key head serves neighbouring value heads. In llama.cpp, value heads take the key heads in turn.
---@param plan rille.GgufPlan
---@param key_heads integer
---@param heads integer
---@param width integer
local function reorder_value_heads(plan, key_heads, heads, width)
  local function by_rows(weight)
    return weight:reshape({ key_heads, heads / key_heads, -1 }):transpose(1, 2):reshape(weight._shape)
  end
  local function after_keys(weight)
    local keys, values = joining.split(weight, { 2 * key_heads * width, heads * width }, 1)
    return tensors.cat({ keys, by_rows(values) })
  end
  plan:edit("^attn_qkv%.", after_keys)
  plan:edit("^ssm_conv1d%.", after_keys)
  for _, pattern in ipairs({ "^attn_gate%.", "^ssm_alpha%.", "^ssm_beta%.", "^ssm_dt%.", "^ssm_a$" }) do
    plan:edit(pattern, by_rows)
  end
  plan:edit("^ssm_out%.", function(weight)
    return weight:reshape({ -1, key_heads, heads / key_heads, width }):transpose(2, 3)
  end)
end

architectures.qwen3_5_text = {
  name = "qwen35",
  names = NORM_AFTER_ATTENTION,
  describe = function(plan)
    local config, facts = plan.config, rope_of(plan)
    local key_heads, heads = config:size("linear_num_key_heads", 16), config:size("linear_num_value_heads", 32)
    local width, pairs = config:size("linear_key_head_dim", 128), #facts.frequencies
    plan:need(config:size("linear_value_head_dim", 128) == width, "needs linear_value_head_dim = linear_key_head_dim")
    rope.as_keys(plan, facts)
    -- Pairs take the three axes of position in turn, and for text those are alike.
    local sections = { math.ceil(pairs / 3), math.ceil((pairs - 1) / 3), math.floor(pairs / 3), 0 }
    plan:set("rope.dimension_sections", "i32", sections)
    plan:set("full_attention_interval", "u32", plan:full_attention_period(4))
    plan:set("ssm.conv_kernel", "u32", config:size("linear_conv_kernel_dim", 4))
    plan:set("ssm.state_size", "u32", width)
    plan:set("ssm.group_count", "u32", key_heads)
    plan:set("ssm.time_step_rank", "u32", heads)
    plan:set("ssm.inner_size", "u32", heads * width)
    for _, pattern in ipairs({ "^attn.*_norm%.", "^post_attention_norm%.", "^output_norm%." }) do
      plan:edit(pattern, plus_one)
    end
    plan:edit("^ssm_a$", function(logs)
      return tensors.tensor(tables.map(logs:totable(), math.exp), { device = "cpu" }):neg()
    end)
    reorder_value_heads(plan, key_heads, heads, width)
  end,
}

architectures.gemma3_text = {
  name = "gemma3",
  names = NORM_AFTER_ATTENTION,
  has_windows = true,
  describe = function(plan)
    local network, attention, period = plan.network, plan:attention(), plan:full_attention_period(6)
    plan:set("final_logit_softcapping", "f32", network.head.soft_cap)
    if period > 1 then
      plan:set("attention.sliding_window", "u32", plan.config:size("sliding_window"))
      rope.of_sliding_layers(plan, rope_of(plan, SLIDING))
    end
    if period ~= 6 then
      plan:set("attention.sliding_window_pattern", "u32", period)
      plan.ollama_obstacle = "layer_types"
    end
    rope.as_keys(plan, rope_of(plan, period <= #network.states and FULL or SLIDING), period > 1)
    plan:edit("norm%.weight$", plus_one)
    -- llama.cpp reads no query_pre_attn_scalar, and knows the 27B model's by its depth.
    local assumed = #network.states == 62 and math.floor(network.hidden_size / network.heads) or attention.head_dim
    plan:edit("^attn_q_norm%.", function(weight)
      return weight * (attention.scale * math.sqrt(assumed))
    end)
  end,
}

architectures.gemma4_text = {
  name = "gemma4",
  names = NORM_AFTER_ATTENTION,
  has_windows = true,
  describe = function(plan)
    local states, shared = plan.network.states, plan.config:count("num_kv_shared_layers", 0)
    for layer, layer_type in ipairs(plan.network.layer_types) do
      local own, source = assert(states[layer].attention), #states - shared - (layer_type == SLIDING and 1 or 0)
      plan:need(own.head_dim == plan:attention(layer_type).head_dim, "needs one head_dim for each type of layer")
      plan:need((own.keys_from or source) == source, "needs num_kv_shared_layers to start after a full_attention layer")
    end
    set_mixed_attention(plan)
    table.insert(plan.notes, "Ollama prompts Gemma 4 in its own way, with thinking on, whatever the Modelfile says")
    for _, key in ipairs({ "attention.key_length", "attention.value_length" }) do
      plan:set(key, "u32", plan:attention(FULL).head_dim)
      plan:set(key .. "_swa", "u32", plan:attention(SLIDING).head_dim)
    end
    plan:set("attention.shared_kv_layers", "u32", shared)
    plan:set("embedding_length_per_layer_input", "u32", plan.config:count("hidden_size_per_layer_input", 0))
    plan:set("final_logit_softcapping", "f32", plan.network.head.soft_cap or 0) -- which is otherwise 30
    local inputs = plan:find("^per_layer_token_embd")[1]
    plan:need(not inputs or inputs.shape[1] == plan.model.vocab_size, "needs vocab_size_per_layer_input = vocab_size")
    if plan:find("^ffn_down_exps")[1] then
      set_experts(plan, plan.config:size("top_k_experts"))
    end
  end,
}

architectures.lfm2 = {
  name = "lfm2",
  names = { embedding_norm = "token_embd_norm" },
  describe = function(plan)
    need_usual_head_dim(plan)
    rope.as_keys(plan, rope_of(plan))
    plan:set("shortconv.l_cache", "u32", plan.config:size("conv_L_cache"))
  end,
}

architectures.lfm3 = {
  name = "lfm3",
  has_windows = true,
  describe = function(plan)
    plan:need(plan.config:flag("use_attention_gate", true), "needs use_attention_gate")
    set_mixed_attention(plan)
    plan:set("shortconv.l_cache", "u32", plan.config:size("conv_L_cache"))
  end,
}

architectures.phi3 = {
  name = "phi3",
  describe = function(plan)
    local facts = rope_of(plan)
    need_usual_head_dim(plan)
    plan:set("attention.sliding_window", "u32", 0) -- older versions need the key, and newer ones ignore it
    if facts.parameters:get("rope_type") == "default" then
      return rope.as_keys(plan, facts)
    end
    -- llama.cpp picks a set of factors by the room that it is given, so both sets are the one that Rille uses.
    rope.as_divisors(plan, facts, "rope_factors_short", "rope_factors_long")
    if plan.context < plan.config:size("max_position_embeddings") then
      local text = "it has longrope's short factors, for %d tokens; if it was trained on more, give --max-length"
      table.insert(plan.notes, text:format(plan.context))
    end
  end,
}

architectures.gpt2 = {
  name = "gpt2",
  biases = ".",
  describe = function(plan)
    plan:set("attention.layer_norm_epsilon", "f32", plan.config:number("layer_norm_epsilon", 1e-5))
    for _, tensor in ipairs(plan:find("^position_embd")) do
      plan:need(tensor.shape[1] == plan.context, "has no sliding_window")
    end
  end,
}

return architectures
