--- Qwen2 and Qwen2.5: Llama with biases on q, k and v, and perhaps a sliding window in the later layers.
local Builder = require("rille.models.text.builder")

local qwen2 = {
  model_type = "qwen2",
  class = "Qwen2ForCausalLM",
  defaults = { max_position_embeddings = 32768, rms_norm_eps = 1e-6, sliding_window = 4096 },
}

---@param source rille.NetworkSource
---@param attention rille.AttentionParts what differs from Llama's
---@return rille.Network
function qwen2.build_with(source, attention)
  local model, config = Builder.new(source), source.config
  config:expect("hidden_act", "silu")
  local slides = config:flag("use_sliding_window", false) and config:get("sliding_window") ~= nil
  local types = model:layer_types({ "full_attention", "sliding_attention" }, function(layer)
    return slides and layer > config:count("max_window_layers", 28) and "sliding_attention" or "full_attention"
  end)
  attention.rope = model:rope()
  return model:network(function(layer)
    attention.window = slides and types[layer.number] == "sliding_attention" and config:size("sliding_window") or nil
    return layer:block(layer:attention(attention), layer:mlp())
  end)
end

function qwen2.build(source)
  return qwen2.build_with(source, { qkv_bias = true })
end

return qwen2
