--- Qwen3.5: gated DeltaNet in most layers, and gated attention with partial rotary positions in the others.
local Builder = require("rille.models.text.builder")
local ops = require("rille.nn.ops")
local softplus = require("rille.nn.ops.recurrent").softplus
local split = require("rille.tensor.joining").split

--- Each head's rows of q_proj are its query, and then a gate for its output.
---@param layer rille.Parts
---@param rope rille.Rope
---@return rille.Sublayer
local function attention(layer, rope)
  local model, width = layer.model, layer.model.head_dim
  local bias = model.config:flag("attention_bias", false)
  local project = layer:heads({
    { name = "q_proj", count = model.heads, width = 2 * width },
    { name = "k_proj", count = model.kv_heads, width = width, norm = "k_norm" },
    { name = "v_proj", count = model.kv_heads, width = width },
  }, bias)
  local query_norm = layer:norm("self_attn.q_norm", width, { is_per_head = true })
  layer:declare_attention({ rope = rope })
  layer.saved = layer.saved + 4 * model.heads * width
  local function body(x, mixer)
    local query_and_gate, k, v = project(x)
    local q, gate = split(query_and_gate, { width, width }, 3)
    local attended = mixer:attend(query_norm(q:contiguous()), k, v)
    return attended * gate:sigmoid():reshape({ x:size(1), -1 })
  end
  local options = { bias = bias, split = layer.ROW }
  return { body = body, output = layer:linear("self_attn.o_proj", model.heads * width, model.hidden_size, options) }
end

---@param layer rille.Parts
---@return rille.Sublayer
local function delta_net(layer)
  local model, config = layer.model, layer.model.config
  local key_heads, key_dim = config:size("linear_num_key_heads", 16), config:size("linear_key_head_dim", 128)
  local heads, value_dim = config:size("linear_num_value_heads", 32), config:size("linear_value_head_dim", 128)
  config:require_multiple("linear_num_value_heads", heads, "linear_num_key_heads", key_heads)
  local keys, values, taps = key_heads * key_dim, heads * value_dim, config:size("linear_conv_kernel_dim", 4)
  local function projection(name, outputs)
    return layer:linear("linear_attn.in_proj_" .. name, model.hidden_size, outputs)
  end
  local project, gate = projection("qkv", 2 * keys + values), projection("z", values)
  local strength, time_step = projection("b", heads), projection("a", heads)
  local conv_weight = layer:weight("linear_attn.conv1d.weight", { 2 * keys + values, 1, taps })
  local time_bias = layer:weight("linear_attn.dt_bias", { heads })
  local log_rate = layer:weight("linear_attn.A_log", { heads }, { fill = -2 })
  local norm = layer:norm("linear_attn.norm", value_dim, { offset = 0 })
  -- Keys get the length 1, and queries 1 / sqrt(key_dim). An RMS norm gives the length sqrt(key_dim).
  local query_norm = model:plain_norm(key_dim, 1 / key_dim, 1e-6 / key_dim)
  local key_norm = model:plain_norm(key_dim, 1 / math.sqrt(key_dim), 1e-6 / key_dim)
  layer.state.tail, layer.state.matrix = { taps - 1, 2 * keys + values }, { heads, key_dim, value_dim }
  layer.saved = layer.saved + 3 * (2 * keys + values) + 4 * values

  local function body(x, mixer)
    local function by_head(tensor, width)
      return tensor:reshape({ x:size(1), -1, width })
    end
    local q, k, v = split(mixer:convolve(project(x), conv_weight):silu(), { keys, keys, values }, 2)
    q, k = query_norm(by_head(q, key_dim)), key_norm(by_head(k, key_dim))
    local decay = softplus(time_step(x):to("f32") + time_bias) * log_rate:to("f32"):exp():neg()
    local recalled = mixer:delta_rule(q, k, by_head(v, value_dim), decay, strength(x):to("f32"):sigmoid())
    return ops.swiglu(by_head(gate(x), value_dim), norm(recalled)):reshape({ x:size(1), -1 })
  end
  return { body = body, output = layer:linear("linear_attn.out_proj", values, model.hidden_size) }
end

---@type rille.Family
return {
  model_type = "qwen3_5_text",
  class = "Qwen3_5ForCausalLM",
  classifier = "Qwen3_5TextForSequenceClassification",
  wrapper = { model_type = "qwen3_5", class = "Qwen3_5ForConditionalGeneration", is_tied = false, is_optional = true },
  defaults = {
    head_dim = 256,
    max_position_embeddings = 32768,
    num_key_value_heads = 4,
    partial_rotary_factor = 0.25,
    rms_norm_eps = 1e-6,
  },
  build = function(source)
    local model, config = Builder.new(source, { norm_offset = 1 }), source.config
    config:expect("hidden_act", "silu")
    config:expect("sliding_window")
    model.weights:carry("mtp.") -- a head for speculative decoding
    local interval = config:size("full_attention_interval", 4)
    local types = model:layer_types({ "full_attention", "linear_attention" }, function(layer)
      return layer % interval == 0 and "full_attention" or "linear_attention"
    end)
    local rope = model:rope({ may_be_partial = true }) -- for text, its three axes of position are alike
    return model:network(function(layer)
      local is_recurrent = types[layer.number] == "linear_attention"
      return layer:block(is_recurrent and delta_net(layer) or attention(layer, rope), layer:mlp())
    end)
  end,
}
