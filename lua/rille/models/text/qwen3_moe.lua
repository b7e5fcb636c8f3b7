--- Qwen3 with experts.
local Builder = require("rille.models.text.builder")
local check = require("rille.base.check")
local experts_of = require("rille.models.text.experts")
local route = require("rille.nn.ops.experts").route
local tables = require("rille.base.tables")

---@param layer rille.Parts
---@param count integer
---@return rille.Sublayer
local function mixture(layer, count)
  local config = layer.model.config
  local picks, normalize = config:size("num_experts_per_tok", 8), config:flag("norm_topk_prob", false)
  local router = layer:linear("mlp.gate", layer.model.hidden_size, count, { is_left_alone = true, is_bare = true })
  local size = config:size("moe_intermediate_size", 768)
  local experts =
    experts_of(layer, "mlp.experts", { count = count, picks = picks, size = size, are_stored_apart = true })
  return {
    body = function(x)
      return experts(x, route(router(x), picks, normalize))
    end,
  }
end

---@type rille.Family
return {
  model_type = "qwen3_moe",
  class = "Qwen3MoeForCausalLM",
  defaults = { max_position_embeddings = 32768, rms_norm_eps = 1e-6, sliding_window = 4096, num_key_value_heads = 4 },
  build = function(source)
    local model, config = Builder.new(source), source.config
    config:expect("hidden_act", "silu")
    local count = config:count("num_local_experts", config:count("num_experts", 128))
    local dense_layers = config:list("mlp_only_layers", nil, check.integer, 0) or {}
    local step = config:size("decoder_sparse_step", 1)
    local attention = { rope = model:rope(), bias = config:flag("attention_bias", false) }
    attention.norms = { "q_norm", "k_norm" }
    attention.window = model:common_window(config:flag("use_sliding_window", false))
    return model:network(function(layer)
      local is_sparse = count > 0 and layer.number % step == 0 and not tables.contains(dense_layers, layer.number - 1)
      return layer:block(layer:attention(attention), is_sparse and mixture(layer, count) or layer:mlp())
    end)
  end,
}
