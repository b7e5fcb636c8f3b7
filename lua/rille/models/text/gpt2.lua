--- GPT-2: learned positions, layer norms, one projection for q, k and v, and weights stored as [inputs, outputs].
local Head = require("rille.models.head")
local cache_window = require("rille.models.text.cache_window")
local nn = require("rille.nn")
local rows_of = require("rille.nn.ops.linear").rows

local EMBEDDING = "transformer.wte.weight"

---@param source rille.NetworkSource
---@return rille.Network
local function build(source)
  local config, weights = source.config, source.weights
  config:alias("hidden_size", "n_embd")
  config:alias("max_position_embeddings", "n_positions")
  config:alias("num_attention_heads", "n_head")
  config:alias("num_hidden_layers", "n_layer")
  local vocabulary = config:size("vocab_size", 50257)
  local hidden_size = config:size("n_embd", 768)
  local heads = config:size("n_head", 12)
  local intermediate_size = config:size("n_inner", 4 * hidden_size)
  local max_length = config:size("n_positions", 1024)
  local eps = config:number("layer_norm_epsilon", 1e-5)
  config:require_multiple("n_embd", hidden_size, "n_head", heads)
  config:expect("activation_function", "gelu_new", "gelu_pytorch_tanh")
  config:expect("scale_attn_weights", true)
  config:expect("scale_attn_by_inverse_layer_idx", false)
  config:expect("add_cross_attention", false)

  local function norm(name)
    local weight = weights:take(name .. ".weight", { hidden_size })
    local bias = weights:take(name .. ".bias", { hidden_size })
    return nn.wrap.LayerNorm({ weight = weight, bias = bias, eps = eps })
  end

  local function linear(name, inputs, outputs, split)
    return weights:linear(name, inputs, outputs, { bias = true, in_out = true, split = split })
  end

  local function block(prefix)
    local attention_norm, mlp_norm = norm(prefix .. "ln_1"), norm(prefix .. "ln_2")
    local project = linear(prefix .. "attn.c_attn", hidden_size, 3 * hidden_size, { style = "column", sections = 3 })
    local output = linear(prefix .. "attn.c_proj", hidden_size, hidden_size, { style = "row" })
    local up = linear(prefix .. "mlp.c_fc", hidden_size, intermediate_size, { style = "column" })
    local down = linear(prefix .. "mlp.c_proj", intermediate_size, hidden_size, { style = "row" })
    return function(x, mixer)
      local qkv = project(attention_norm(x)):reshape({ x:size(1), 3, -1, hidden_size / heads })
      x = x + output(mixer:attend(qkv:select(2, 1), qkv:select(2, 2), qkv:select(2, 3)))
      return x + down(up(mlp_norm(x)):gelu())
    end
  end

  local embedding = weights:take(EMBEDDING, { vocabulary, hidden_size })
  local position_embedding = weights:take("transformer.wpe.weight", { max_length, hidden_size })
  local attention = { heads = heads, kv_heads = heads, head_dim = hidden_size / heads, is_split = true }
  attention.scale = 1 / math.sqrt(attention.head_dim)
  local blocks, states = {}, {}
  for layer = 1, config:size("n_layer", 12) do
    blocks[layer] = block(("transformer.h.%d."):format(layer - 1))
    states[layer] = { attention = attention }
  end
  return {
    embed = function(ids, positions)
      return rows_of(embedding, ids) + position_embedding:index_select(1, positions)
    end,
    embedding = embedding,
    blocks = blocks,
    states = states,
    norm = norm("transformer.ln_f"),
    head = Head.of(source, embedding),
    heads = heads,
    max_length = cache_window(config, max_length),
    hidden_size = hidden_size,
    -- Two norms' inputs and outputs; q, k, v and the attention; GELU's input and output.
    saved_per_token = 8 * hidden_size + 2 * intermediate_size,
  }
end

---@type rille.Family
return {
  model_type = "gpt2",
  class = "GPT2LMHeadModel",
  embedding = EMBEDDING,
  defaults = { tie_word_embeddings = true },
  build = build,
}
