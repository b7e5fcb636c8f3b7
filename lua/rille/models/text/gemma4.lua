--- Gemma 4. Beyond Gemma 3, its global layers have wider heads, and it may have an embedding for each layer, later
--- layers that use earlier ones' keys and values, and experts beside each MLP.
local Builder = require("rille.models.text.builder")
local errors = require("rille.base.errors")
local experts_of = require("rille.models.text.experts")
local json = require("rille.base.json")
local ops = require("rille.nn.ops")
local route = require("rille.nn.ops.experts").route
local split = require("rille.tensor.joining").split

--- A layer's heads, from `per_layer_config` or from the older keys for global layers.
---@param model rille.Builder
---@param number integer
---@param is_global boolean
---@return integer head_dim
---@return integer kv_heads
local function head_sizes(model, number, is_global)
  local config = model.config
  local by_layer = config:section("per_layer_config")
  if not by_layer and is_global then
    local kv_heads = config:size("num_global_key_value_heads", model.kv_heads)
    return config:size("global_head_dim", 512), config:flag("attention_k_eq_v", false) and kv_heads or model.kv_heads
  end
  for index in pairs(by_layer and by_layer.values or {}) do
    local own = tonumber(index) == number - 1 and by_layer and by_layer:section(index)
    if own then
      for _, key in ipairs(json.keys(own.values)) do
        if key ~= "head_dim" and key ~= "num_key_value_heads" then
          own:expect(key)
        end
      end
      return own:size("head_dim", model.head_dim), own:size("num_key_value_heads", model.kv_heads)
    end
  end
  return model.head_dim, model.kv_heads
end

---@param layer rille.Parts
---@param state table what it declares
---@return rille.Sublayer
local function attention(layer, state)
  local model, width = layer.model, state.head_dim
  local bias = model.config:flag("attention_bias", false)
  model.config:require_multiple("num_attention_heads", model.heads, "num_key_value_heads", state.kv_heads)
  local parts, key_norm = { { name = "q_proj", count = model.heads, width = width, norm = "q_norm" } }, nil
  local value_norm = model:plain_norm(width, 1)
  if state.keys_from then
    model.weights:carry(layer.prefix .. "self_attn.k_") -- some files have these all the same
    model.weights:carry(layer.prefix .. "self_attn.v_")
  else
    table.insert(parts, { name = "k_proj", count = state.kv_heads, width = width })
    key_norm = layer:norm("self_attn.k_norm", width, { is_per_head = true })
    if state.window or not model.config:flag("attention_k_eq_v", false) then
      table.insert(parts, { name = "v_proj", count = state.kv_heads, width = width })
    end
  end
  local project = layer:heads(parts, bias)
  layer:declare_attention(state)
  layer.saved = layer.saved + (key_norm and 2 * state.kv_heads * width or 0)
  local function body(x, mixer)
    local q, k, v = project(x)
    if not key_norm then
      return mixer:attend(q)
    end
    k = k:contiguous()
    return mixer:attend(q, key_norm(k), value_norm(v and v:contiguous() or k))
  end
  local options = { bias = bias, split = layer.ROW }
  return { body = body, output = layer:linear("self_attn.o_proj", model.heads * width, model.hidden_size, options) }
end

--- The MLP and the experts side by side, in one sandwich.
---@param layer rille.Parts
---@param mlp rille.Sublayer
---@return rille.Block
local function with_experts(layer, mlp)
  local model, config = layer.model, layer.model.config
  local count, picks, size =
    config:size("num_experts"), config:size("top_k_experts"), config:size("moe_intermediate_size")
  local experts = experts_of(layer, "experts", { count = count, picks = picks, size = size, activation = ops.geglu })
  local router_norm = model:plain_norm(model.hidden_size, model.hidden_size ^ -0.5)
  local router_scale = layer:weight("router.scale", { model.hidden_size })
  local router = layer:linear("router.proj", model.hidden_size, count, { is_left_alone = true })
  local expert_scales = layer:weight("router.per_expert_scale", { count })
  local before_mlp, after_mlp = layer:norm("pre_feedforward_layernorm"), layer:norm("post_feedforward_layernorm_1")
  local before, after = layer:norm("pre_feedforward_layernorm_2"), layer:norm("post_feedforward_layernorm_2")
  local last_norm = layer:norm("post_feedforward_layernorm")
  return function(x, mixer)
    local chosen, weights = route(router(router_norm(x) * router_scale), picks, true)
    local sparse = experts(before(x), chosen, weights * expert_scales:index_select(1, chosen):reshape({ -1, picks }))
    return x + last_norm(after_mlp(mlp.output(mlp.body(before_mlp(x), mixer))) + after(sparse))
  end
end

--- Each layer's own input: a row of a table, plus a projection of the token's embedding. The table is nearly half of a
--- small model, and stays frozen.
---@param model rille.Builder
---@param rows integer
---@param size integer
---@return fun(ids: rille.Tensor, x: rille.Tensor): ...
local function layer_inputs(model, rows, size)
  local width = model.layers * size
  local lookup = model.weights:constant(model.prefix .. "embed_tokens_per_layer.weight", { rows, width })
  local name = model.prefix .. "per_layer_model_projection"
  local project = model.weights:linear(name, model.hidden_size, width, { is_left_alone = true })
  local norm, scale, sizes = model:norm("per_layer_projection_norm", size), model:constant(math.sqrt(size)), {}
  for layer = 1, model.layers do
    sizes[layer] = size
  end
  return function(ids, x)
    local projected = norm((project(x) * model.hidden_size ^ -0.5):reshape({ -1, size }))
    local looked_up = lookup:index_select(1, ids):to(x:dtype()) * scale
    return split((projected:reshape({ -1, width }) + looked_up) * math.sqrt(0.5), sizes, 2)
  end
end

--- Adds the layer's own input, if it has one, and scales the block's result.
---@param layer rille.Parts
---@param size integer
---@return rille.Block
local function ending(layer, size)
  local scalar = layer.model.weights:constant(layer.prefix .. "layer_scalar", { 1 })
  local gate = size > 0 and layer:linear("per_layer_input_gate", layer.model.hidden_size, size)
  local project = gate and layer:linear("per_layer_projection", size, layer.model.hidden_size)
  local norm = gate and layer:norm("post_per_layer_input_norm")
  layer.saved = layer.saved + 4 * size + layer.model.hidden_size
  return function(x, mixer)
    if gate and project and norm then
      x = x + norm(project(ops.geglu(gate(x), mixer.layer_input)))
    end
    return x * scalar:to(x:dtype())
  end
end

---@param source rille.NetworkSource
---@return rille.Network
local function build(source)
  local model, config = Builder.new(source), source.config
  config:expect("hidden_activation", "gelu_pytorch_tanh")
  config:expect("use_bidirectional_attention", "vision")
  config:expect("rope_scaling")
  local types = model:layer_types({ "full_attention", "sliding_attention" }, function(layer)
    return layer % 6 == 0 and "full_attention" or "sliding_attention"
  end)
  types[model.layers] = "full_attention"
  local input_rows, input_size =
    config:size("vocab_size_per_layer_input", 262144), config:count("hidden_size_per_layer_input", 0)
  local widening = config:flag("use_double_wide_mlp", false) and 2 or 1
  local with_own_keys = model.layers - config:count("num_kv_shared_layers", 0)
  local options =
    { embedding_scale = math.sqrt(model.hidden_size), soft_cap = config:optional_number("final_logit_softcapping") }
  options.layer_inputs = input_size > 0 and layer_inputs(model, input_rows, input_size) or nil
  local ropes, last_with_keys = {}, {} -- by type of layer
  return model:network(function(layer)
    local kind, shares = types[layer.number], layer.number > with_own_keys
    local state = { scale = 1, window = kind == "sliding_attention" and config:size("sliding_window") or nil }
    state.head_dim, state.kv_heads = head_sizes(model, layer.number, not state.window)
    ropes[kind] = ropes[kind] or model:rope_of_type(kind, state.head_dim)
    state.rope = ropes[kind]
    if shares then
      state.keys_from = last_with_keys[kind] or errors.raise("%s: no %s layer has keys to share", config.place, kind)
    else
      last_with_keys[kind] = layer.number
    end
    local mlp =
      layer:mlp({ size = config:size("intermediate_size") * (shares and widening or 1), activation = ops.geglu })
    return layer.chain(
      layer:residual("input_layernorm", attention(layer, state), "post_attention_layernorm"),
      config:flag("enable_moe_block", false) and with_experts(layer, mlp)
        or layer:residual("pre_feedforward_layernorm", mlp, "post_feedforward_layernorm"),
      ending(layer, input_size)
    )
  end, options)
end

---@type rille.Family
return {
  model_type = "gemma4_text",
  class = "Gemma4ForCausalLM",
  wrapper = { model_type = "gemma4", class = "Gemma4ForConditionalGeneration", is_tied = true },
  implements = "per_layer_config",
  -- stylua: ignore
  defaults = {
    vocab_size = 262144, num_attention_heads = 8, num_key_value_heads = 4, head_dim = 256, rms_norm_eps = 1e-6,
    max_position_embeddings = 131072, sliding_window = 512, hidden_size_per_layer_input = 256,
    tie_word_embeddings = true,
    rope_parameters = {
      sliding_attention = { rope_type = "default", rope_theta = 1e4 },
      full_attention = { rope_type = "proportional", rope_theta = 1e6, partial_rotary_factor = 0.25 },
    },
  },
  build = build,
}
