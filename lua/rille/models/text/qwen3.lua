--- Dense Qwen3: Qwen2 with a norm on each head of q and k, in place of the biases.
local qwen2 = require("rille.models.text.qwen2")

---@type rille.Family
return {
  model_type = "qwen3",
  class = "Qwen3ForCausalLM",
  defaults = { max_position_embeddings = 32768, rms_norm_eps = 1e-6, sliding_window = 4096, head_dim = 128 },
  build = function(source)
    local bias = source.config:flag("attention_bias", false)
    return qwen2.build_with(source, { bias = bias, norms = { "q_norm", "k_norm" } })
  end,
}
