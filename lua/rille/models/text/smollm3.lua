--- SmolLM3: Llama with no rotary positions in some layers.
local Builder = require("rille.models.text.builder")
local check = require("rille.base.check")

---@type rille.Family
return {
  model_type = "smollm3",
  class = "SmolLM3ForCausalLM",
  defaults = {
    max_position_embeddings = 32768,
    num_key_value_heads = 4,
    rms_norm_eps = 1e-6,
    rope_theta = 2e6,
    tie_word_embeddings = true,
  },
  build = function(source)
    local model, config = Builder.new(source), source.config
    config:expect("hidden_act", "silu")
    local rope = model:rope()
    local listed = config:list("no_rope_layers", nil, check.integer, 0, 1) or {} -- despite its name, 1 means rope
    local interval = config:size("no_rope_layer_interval", 4)
    local function has_rope(layer)
      return (listed[layer] or layer % interval) ~= 0
    end
    local slides = config:flag("use_sliding_window", false) and config:get("sliding_window") ~= nil
    local types = model:layer_types({ "full_attention", slides and "sliding_attention" or nil }, function(layer)
      return slides and not has_rope(layer) and "sliding_attention" or "full_attention"
    end)
    return model:network(function(layer)
      local attention = layer:attention({
        rope = has_rope(layer.number) and rope or nil,
        window = types[layer.number] == "sliding_attention" and config:size("sliding_window") or nil,
        bias = config:flag("attention_bias", false),
      })
      return layer:block(attention, layer:mlp({ bias = config:flag("mlp_bias", false) }))
    end)
  end,
}
