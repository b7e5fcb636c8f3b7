--- Llama, SmolLM2 and TinyLlama.
local Builder = require("rille.models.text.builder")
local cache_window = require("rille.models.text.cache_window")

---@type rille.Family
return {
  model_type = "llama",
  class = "LlamaForCausalLM",
  defaults = { max_position_embeddings = 2048, rms_norm_eps = 1e-6 },
  build = function(source)
    local model, config = Builder.new(source), source.config
    config:expect("hidden_act", "silu")
    model.max_length = cache_window(config, model.max_length)
    local attention = { rope = model:rope(), bias = config:flag("attention_bias", false) }
    return model:network(function(layer)
      return layer:block(layer:attention(attention), layer:mlp({ bias = config:flag("mlp_bias", false) }))
    end)
  end,
}
