--- LFM3: LFM2 with sliding windows, sandwich norms, and a gate for each head of attention.
local Builder = require("rille.models.text.builder")
local lfm2 = require("rille.models.text.lfm2")

---@param layer rille.Parts
---@param attention rille.Sublayer
---@return rille.Sublayer
local function gated(layer, attention)
  local gates = layer:heads({ { name = "g_proj", count = layer.model.heads, width = 1 } })
  layer.saved = layer.saved + layer.model.heads * layer.model.head_dim
  local function body(x, mixer)
    local heads = attention.body(x, mixer):reshape({ x:size(1), -1, layer.model.head_dim })
    return (heads * gates(x):sigmoid()):reshape({ x:size(1), -1 })
  end
  return { body = body, output = attention.output }
end

---@type rille.Family
return {
  model_type = "lfm3",
  class = "Lfm3ForCausalLM",
  respelled = { [".self_attn.g_proj."] = ".self_attn.gate_proj." },
  -- stylua: ignore
  defaults = {
    conv_L_cache = 7, head_dim = 128, max_position_embeddings = 128000, norm_eps = 1e-5, num_key_value_heads = 4,
    rope_theta = 1e6, sliding_window = 256, tie_word_embeddings = true,
    rope_parameters = {
      sliding_attention = { rope_type = "default", rope_theta = 1e4 },
      full_attention = { rope_type = "proportional", rope_theta = 1e6, partial_rotary_factor = 0.5 },
    },
  },
  build = function(source)
    local config = source.config
    local model = Builder.new(source, { eps_key = config:get("rms_norm_eps") and "rms_norm_eps" or "norm_eps" })
    local types = model:layer_types({ "full_attention", "sliding_attention", "conv" }, function(layer)
      return layer % 4 == 3 and "full_attention" or layer % 4 == 1 and layer > 1 and "sliding_attention" or "conv"
    end)
    local ropes, is_sandwich = {}, config:flag("use_sandwich_norm", true)
    local function attention(layer, kind)
      ropes[kind] = ropes[kind] or model:rope_of_type(kind)
      local plain = layer:attention({
        rope = ropes[kind],
        window = kind == "sliding_attention" and config:size("sliding_window") or nil,
        bias = config:flag("attention_bias", false),
        norms = { "q_norm", "k_norm" },
      })
      return config:flag("use_attention_gate", true) and gated(layer, plain) or plain
    end
    return model:network(function(layer)
      local kind = types[layer.number]
      local operator = kind == "conv" and lfm2.convolution(layer) or attention(layer, kind)
      return layer.chain(
        layer:residual("operator_norm", operator, is_sandwich and "post_operator_norm"),
        layer:residual("ffn_norm", layer:mlp({ names = lfm2.MLP_NAMES }), is_sandwich and "post_ffn_norm")
      )
    end, { norm = "embedding_norm" })
  end,
}
