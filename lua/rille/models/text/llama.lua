--- Llama and SmolLM2, and their close kin: Qwen2 adds biases to q, k and v; Qwen3 normalises each head of q and k.
--- With fewer key heads than query heads, attention is grouped-query (GQA).
local nn = require("rille.nn")
local ops = require("rille.nn.ops")
local rotary = require("rille.models.rotary")
local window = require("rille.models.window")

---@param config rille.ModelConfig
---@param weights rille.Weights
---@return rille.Network
return function(config, weights)
  local family = config:get("model_type")
  local vocabulary = config:size("vocab_size")
  local hidden_size = config:size("hidden_size")
  local heads = config:size("num_attention_heads")
  local intermediate_size = config:size("intermediate_size")
  local kv_heads = config:size("num_key_value_heads", heads)
  local head_dim = config:size("head_dim", family == "qwen3" and 128 or math.floor(hidden_size / heads))
  local eps = config:number("rms_norm_eps", 1e-6)
  local out_bias = family ~= "qwen2" and config:flag("attention_bias", false)
  local mlp_bias = family == "llama" and config:flag("mlp_bias", false)
  local qkv_bias = out_bias or family == "qwen2"
  config:require_multiple("num_attention_heads", heads, "num_key_value_heads", kv_heads)
  config:expect("hidden_act", "silu")
  local cos_sin = rotary.cos_sin(config, head_dim, weights.device)

  local function norm(name, size)
    return nn.wrap.RMSNorm({ weight = weights:take(name .. ".weight", { size }), eps = eps })
  end

  --- A function from [N, hidden_size] to [N, count, head_dim].
  local function head_projection(name, count, norm_name)
    local project = weights:linear(name, hidden_size, count * head_dim, qkv_bias)
    local normalize = family == "qwen3" and norm_name and norm(norm_name, head_dim)
    return function(x)
      local split = project(x):reshape({ x:size(1), -1, head_dim })
      return normalize and normalize(split) or split
    end
  end

  local function block(prefix)
    local attention_norm = norm(prefix .. "input_layernorm", hidden_size)
    local query = head_projection(prefix .. "self_attn.q_proj", heads, prefix .. "self_attn.q_norm")
    local key = head_projection(prefix .. "self_attn.k_proj", kv_heads, prefix .. "self_attn.k_norm")
    local value = head_projection(prefix .. "self_attn.v_proj", kv_heads)
    local output = weights:linear(prefix .. "self_attn.o_proj", heads * head_dim, hidden_size, out_bias)
    local mlp_norm = norm(prefix .. "post_attention_layernorm", hidden_size)
    local mlp = nn.wrap.GatedMLP({
      gate = weights:linear(prefix .. "mlp.gate_proj", hidden_size, intermediate_size, mlp_bias),
      up = weights:linear(prefix .. "mlp.up_proj", hidden_size, intermediate_size, mlp_bias),
      down = weights:linear(prefix .. "mlp.down_proj", intermediate_size, hidden_size, mlp_bias),
    })
    return function(x, attend, cos, sin)
      local normed = attention_norm(x)
      local attended = attend(ops.rope(query(normed), cos, sin), ops.rope(key(normed), cos, sin), value(normed))
      x = nn.add(x, output, attended)
      return nn.add(x, mlp, mlp_norm(x))
    end
  end

  local embedding = weights:take("model.embed_tokens.weight", { vocabulary, hidden_size })
  local blocks = {}
  for layer = 1, config:size("num_hidden_layers") do
    blocks[layer] = block(("model.layers.%d."):format(layer - 1))
  end
  return {
    embed = function(ids)
      return embedding:index_select(1, ids)
    end,
    rotary = cos_sin,
    blocks = blocks,
    norm = norm("model.norm", hidden_size),
    head = config:flag("tie_word_embeddings", false) and embedding
      or weights:take("lm_head.weight", { vocabulary, hidden_size }),
    heads = heads,
    kv_heads = kv_heads,
    head_dim = head_dim,
    max_length = window.max_length(config, rotary.positions(config)),
    hidden_size = hidden_size,
    -- Two norms' inputs; q, k, v and the attention; gate and up; and q and k before Qwen3's norms.
    saved_per_token = 2 * hidden_size
      + (family == "qwen3" and 3 or 2) * (heads + kv_heads) * head_dim
      + 2 * intermediate_size,
  }
end
