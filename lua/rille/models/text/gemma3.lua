--- Gemma 3: sliding windows in most layers, with a rope of their own; sandwich norms that scale by 1 + w; GELU.
local Builder = require("rille.models.text.builder")
local Config = require("rille.models.config")
local ops = require("rille.nn.ops")
local tables = require("rille.base.tables")

--- The old spelling has a key for each theta, and scales only the global layers.
---@param model rille.Builder
---@param layer_type string
---@return rille.Rope
local function rope_of(model, layer_type)
  local config, is_global = model.config, layer_type == "full_attention"
  local all, scaling = config:section("rope_parameters"), config:section("rope_scaling")
  local own = all and all:section(layer_type)
  local values = { rope_theta = config:number(is_global and "rope_theta" or "rope_local_base_freq") }
  tables.overlay(tables.overlay(values, own and own.values), is_global and scaling and scaling.values or nil)
  return (model:rope_of(Config.new(values, config.place)))
end

---@type rille.Family
return {
  model_type = "gemma3_text",
  class = "Gemma3ForCausalLM",
  classifier = "Gemma3TextForSequenceClassification",
  wrapper = { model_type = "gemma3", class = "Gemma3ForConditionalGeneration", is_tied = true, nests = true },
  -- stylua: ignore
  defaults = {
    vocab_size = 262208, hidden_size = 2304, intermediate_size = 9216, num_hidden_layers = 26, num_attention_heads = 8,
    num_key_value_heads = 4, head_dim = 256, max_position_embeddings = 131072, rms_norm_eps = 1e-6, rope_theta = 1e6,
    rope_local_base_freq = 1e4, sliding_window = 4096, query_pre_attn_scalar = 256, tie_word_embeddings = true,
  },
  build = function(source)
    local model, config = Builder.new(source, { norm_offset = 1 }), source.config
    config:expect("hidden_activation", "gelu_pytorch_tanh")
    config:expect("use_bidirectional_attention", false)
    config:expect("attn_logit_softcapping")
    local types = model:layer_types({ "full_attention", "sliding_attention" }, function(layer)
      return layer % config:size("sliding_window_pattern", 6) == 0 and "full_attention" or "sliding_attention"
    end)
    local global_rope, local_rope = rope_of(model, "full_attention"), rope_of(model, "sliding_attention")
    -- transformers' wrapper has a head of its own, with no cap.
    local cap = not source.is_wrapped and config:optional_number("final_logit_softcapping")
    return model:network(function(layer)
      local slides = types[layer.number] == "sliding_attention"
      local attention = layer:attention({
        rope = slides and local_rope or global_rope,
        window = slides and config:size("sliding_window") or nil,
        scale = config:number("query_pre_attn_scalar") ^ -0.5,
        bias = config:flag("attention_bias", false),
        norms = { "q_norm", "k_norm" },
      })
      return layer.chain(
        layer:residual("input_layernorm", attention, "post_attention_layernorm"),
        layer:residual("pre_feedforward_layernorm", layer:mlp({ activation = ops.geglu }), "post_feedforward_layernorm")
      )
    end, { embedding_scale = math.sqrt(model.hidden_size), soft_cap = cap or nil })
  end,
}
