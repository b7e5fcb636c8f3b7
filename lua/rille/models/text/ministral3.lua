--- Ministral 3: Mistral with YaRN, and with queries that grow past the original context.
local Builder = require("rille.models.text.builder")

local YARN = {
  rope_type = "yarn",
  rope_theta = 1e6,
  factor = 16,
  original_max_position_embeddings = 16384,
  mscale = 1,
  mscale_all_dim = 1,
  llama_4_scaling_beta = 0.1,
}

---@type rille.Family
return {
  model_type = "ministral3",
  class = "Ministral3ForCausalLM",
  defaults = {
    head_dim = 128,
    max_position_embeddings = 262144,
    num_key_value_heads = 8,
    rms_norm_eps = 1e-5,
    rope_parameters = YARN,
  },
  build = function(source)
    local model = Builder.new(source)
    source.config:expect("hidden_act", "silu")
    local rope, parameters = model:rope()
    local beta = parameters:number("llama_4_scaling_beta")
    local context = parameters:size("original_max_position_embeddings")
    local function scale_by_position(q, mixer)
      local scale = (mixer.rows.positions / context):floor():log1p() * beta + 1
      return q * scale:to(q:dtype()):reshape({ -1, 1, 1 })
    end
    local attention = { rope = rope, window = model:common_window(), adjust_queries = scale_by_position }
    return model:network(function(layer)
      return layer:block(layer:attention(attention), layer:mlp())
    end)
  end,
}
