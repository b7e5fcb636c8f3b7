--- Phi-3, Phi-3.5 and Phi-4-mini: Llama with fused projections, partial rotary positions and longrope.
local Builder = require("rille.models.text.builder")
local Parts = require("rille.models.text.parts")
local ops = require("rille.nn.ops")
local split = require("rille.tensor.joining").split

---@param layer rille.Parts
---@param rope rille.Rope
---@param window? integer
---@return rille.Sublayer
local function attention(layer, rope, window)
  local model = layer.model
  local is_split = model.heads == model.kv_heads -- else q, k and v are not equal sections
  local group, outputs = model.heads / model.kv_heads, (model.heads + 2 * model.kv_heads) * model.head_dim
  local by_heads = is_split and { style = "column", sections = 3 } or nil
  local project = layer:linear("self_attn.qkv_proj", model.hidden_size, outputs, { split = by_heads })
  layer:declare_attention({ rope = rope, window = window, is_split = is_split })
  local function body(x, mixer)
    local heads = project(x):reshape({ x:size(1), -1, model.head_dim })
    local kv_heads = heads:size(2) / (group + 2)
    return mixer:attend(split(heads, { group * kv_heads, kv_heads, kv_heads }, 2))
  end
  local inputs, options = model.heads * model.head_dim, { split = is_split and Parts.ROW or nil }
  return { body = body, output = layer:linear("self_attn.o_proj", inputs, model.hidden_size, options) }
end

---@param layer rille.Parts
---@return rille.Sublayer
local function mlp(layer)
  local hidden_size, size = layer.model.hidden_size, layer.model.config:size("intermediate_size")
  local project =
    layer:linear("mlp.gate_up_proj", hidden_size, 2 * size, { split = { style = "column", sections = 2 } })
  layer.saved = layer.saved + 2 * size
  local function body(x)
    local both = project(x)
    return ops.swiglu(split(both, { both:size(2) / 2, both:size(2) / 2 }, 2))
  end
  return { body = body, output = layer:linear("mlp.down_proj", size, hidden_size, { split = Parts.ROW }) }
end

---@type rille.Family
return {
  model_type = "phi3",
  class = "Phi3ForCausalLM",
  defaults = { max_position_embeddings = 4096, original_max_position_embeddings = 4096, rms_norm_eps = 1e-5 },
  build = function(source)
    local model = Builder.new(source)
    source.config:expect("hidden_act", "silu")
    local rope, parameters = model:rope({ may_be_partial = true })
    parameters:expect("rope_type", "default", "longrope")
    local window = model:common_window()
    return model:network(function(layer)
      return layer:block(attention(layer, rope, window), mlp(layer))
    end)
  end,
}
