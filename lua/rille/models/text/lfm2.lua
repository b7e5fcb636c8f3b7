--- LFM2 and LFM2.5: a gated short convolution in most layers, and attention in the others.
local Builder = require("rille.models.text.builder")
local check = require("rille.base.check")
local split = require("rille.tensor.joining").split
local tables = require("rille.base.tables")

local lfm2 = {
  model_type = "lfm2",
  class = "Lfm2ForCausalLM",
  defaults = {
    block_ffn_dim_multiplier = 1,
    conv_L_cache = 3,
    max_position_embeddings = 128000,
    norm_eps = 1e-5,
    num_key_value_heads = 8,
    rope_theta = 1e6,
    tie_word_embeddings = true,
  },
  tie_key = "tie_embedding",
}

lfm2.MLP_NAMES = { "feed_forward.w1", "feed_forward.w3", "feed_forward.w2" }

--- One projection gives the convolution's input and the gates before and after it.
---@param layer rille.Parts
---@return rille.Sublayer
function lfm2.convolution(layer)
  local config, size = layer.model.config, layer.model.hidden_size
  local taps, has_bias = config:size("conv_L_cache"), config:flag("conv_bias", false)
  local project = layer:linear("conv.in_proj", size, 3 * size, { bias = has_bias })
  local weight = layer:weight("conv.conv.weight", { size, 1, taps })
  local bias = has_bias and layer:weight("conv.conv.bias", { size }) or nil
  layer.state.tail = { taps - 1, size }
  layer.saved = layer.saved + 6 * size
  local function body(x, mixer)
    local before, after, input = split(project(x), { size, size, size }, 2)
    return after * mixer:convolve(before * input, weight, bias)
  end
  return { body = body, output = layer:linear("conv.out_proj", size, size, { bias = has_bias }) }
end

---@param config rille.ModelConfig
---@return integer
local function mlp_size(config)
  local size = config:size(config:get("block_ff_dim") and "block_ff_dim" or "intermediate_size")
  if not config:flag("block_auto_adjust_ff_dim", true) then
    return size
  end
  size = math.floor(2 * size / 3)
  local factor, multiple = config:optional_number("block_ffn_dim_multiplier"), config:size("block_multiple_of", 256)
  return factor and math.ceil(math.floor(factor * size) / multiple) * multiple or size
end

function lfm2.build(source)
  local model, config = Builder.new(source, { eps_key = "norm_eps" }), source.config
  config:expect("sliding_window")
  local attending = config:list("full_attn_idxs", nil, check.integer, 0)
  local types = model:layer_types({ "full_attention", "conv" }, function(layer)
    return attending and not tables.contains(attending, layer - 1) and "conv" or "full_attention"
  end)
  local attention = { rope = model:rope(), norms = { "q_layernorm", "k_layernorm" }, output = "out_proj" }
  return model:network(function(layer)
    local operator = types[layer.number] == "conv" and lfm2.convolution(layer) or layer:attention(attention)
    local mlp = layer:mlp({ size = mlp_size(config), names = lfm2.MLP_NAMES })
    return layer.chain(layer:residual("operator_norm", operator), layer:residual("ffn_norm", mlp))
  end, { norm = "embedding_norm" })
end

return lfm2
