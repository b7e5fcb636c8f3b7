--- Mistral: Llama with a sliding window.
local Builder = require("rille.models.text.builder")

---@type rille.Family
return {
  model_type = "mistral",
  class = "MistralForCausalLM",
  wrapper = {
    model_type = "mistral3",
    class = "Mistral3ForConditionalGeneration",
    is_tied = true,
    nests = true,
    may_hold = "ministral3",
  },
  defaults = { max_position_embeddings = 131072, num_key_value_heads = 8, rms_norm_eps = 1e-6, sliding_window = 4096 },
  build = function(source)
    local model, config = Builder.new(source), source.config
    config:expect("hidden_act", "silu")
    local rope = model:rope()
    local window = config:get("sliding_window") and config:size("sliding_window")
    local types = model:layer_types({ "full_attention", "sliding_attention" }, function()
      return "sliding_attention"
    end)
    return model:network(function(layer)
      local own_window = types[layer.number] == "sliding_attention" and window or nil
      return layer:block(layer:attention({ rope = rope, window = own_window }), layer:mlp())
    end)
  end,
}
