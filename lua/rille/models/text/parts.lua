--- The parts that families make their blocks of. Names are relative to the layer.
local fusion = require("rille.nn.fusion")
local nn = require("rille.nn")
local ops = require("rille.nn.ops")
local views = require("rille.tensor.views")

---@alias rille.Block fun(x: rille.Tensor, mixer: rille.Mixer): rille.Tensor

--- Attention, an MLP or the like. Its last linear layer stands apart, so that it can add the residual as it multiplies.
---@class rille.Sublayer
---@field body rille.Block
---@field output? rille.Layer

---@class rille.Parts
---@field model rille.Builder
---@field number integer of the layer, from 1
---@field prefix string of its weights
---@field state rille.LayerState as its parts have declared it
---@field saved number the elements that a token leaves on the tape in them, for the memory plan
local Parts = {}
Parts.__index = Parts

Parts.COLUMN, Parts.ROW = { style = "column" }, { style = "row" }

---@param model rille.Builder
---@param number integer
---@return rille.Parts
function Parts.new(model, number)
  local prefix = ("%slayers.%d."):format(model.prefix, number - 1)
  return setmetatable({ model = model, number = number, prefix = prefix, state = {}, saved = 0 }, Parts)
end

---@param name string
---@param shape integer[]
---@param options? rille.WeightOptions
---@return rille.Tensor
function Parts:weight(name, shape, options)
  return self.model.weights:take(self.prefix .. name, shape, options)
end

--- LoRA adapts these.
---@param name string
---@param inputs integer
---@param outputs integer
---@param options? rille.LinearOptions
---@return rille.Layer
function Parts:linear(name, inputs, outputs, options)
  return self.model.weights:linear(self.prefix .. name, inputs, outputs, options or {})
end

---@param name string
---@param size? integer the hidden size by default
---@param options? { is_per_head: boolean?, offset: number? }
---@return fun(x: rille.Tensor): rille.Tensor
function Parts:norm(name, size, options)
  self.saved = self.saved + (size and 0 or self.model.hidden_size)
  return self.model:norm(("layers.%d.%s"):format(self.number - 1, name), size or self.model.hidden_size, options)
end

--- Gives the results of up to three linear layers on one input, from one product where it can.
---@param layers rille.Layer[]
---@return fun(x: rille.Tensor): ...
function Parts:fused(layers)
  if #layers == 1 then
    return layers[1] --[[@as function]]
  end
  table.insert(self.model.fused, layers)
  return function(x)
    return fusion.project(layers, x)
  end
end

--- The names of a projection and of the norm of each of its heads, under `self_attn`.
---@alias rille.HeadsPart { name: string, count: integer, width: integer, norm: string? }

--- Column parallel projections, each from [N, hidden_size] to [N, count, width].
---@param parts rille.HeadsPart[]
---@param bias? boolean
---@return fun(x: rille.Tensor): ...
function Parts:heads(parts, bias)
  local layers, norms = {}, {}
  for i, part in ipairs(parts) do
    local options, outputs = { bias = bias, split = { style = "column", heads = part.count } }, part.count * part.width
    layers[i] = self:linear("self_attn." .. part.name, self.model.hidden_size, outputs, options)
    norms[i] = part.norm and self:norm("self_attn." .. part.norm, part.width, { is_per_head = true })
    self.saved = self.saved + (part.norm and outputs or 0)
  end
  local project = self:fused(layers)
  return function(x)
    local results = { project(x) }
    for i, part in ipairs(parts) do
      local heads = views.unflattened(results[i], part.width)
      results[i] = norms[i] and norms[i](heads:contiguous()) or heads
    end
    return unpack(results)
  end
end

--- Declares what `mixer:attend` does in this layer. Sizes are the model's by default.
---@param given table any fields of a `rille.AttentionState`
function Parts:declare_attention(given)
  local model = self.model
  local state = { heads = model.heads, rope = given.rope, keys_from = given.keys_from }
  state.kv_heads = given.kv_heads or model.kv_heads
  state.head_dim = given.head_dim or model.head_dim
  state.scale = given.scale or (1 / math.sqrt(state.head_dim))
  state.is_split = given.is_split ~= false
  if given.window and given.window < model.max_length then
    state.window = given.window
  end
  self.state.attention = state
  self.saved = self.saved + 2 * (state.heads + state.kv_heads) * state.head_dim
end

---@class rille.AttentionParts
---@field rope? rille.Rope
---@field window? integer
---@field scale? number
---@field bias? boolean
---@field qkv_bias? boolean for those three alone
---@field norms? string[] the names of the norms of queries and of keys
---@field output? string the name of the last projection
---@field adjust_queries? rille.Block

--- Grouped-query attention, as in Llama.
---@param options rille.AttentionParts
---@return rille.Sublayer
function Parts:attention(options)
  local model, norms = self.model, options.norms or {}
  local project = self:heads({
    { name = "q_proj", count = model.heads, width = model.head_dim, norm = norms[1] },
    { name = "k_proj", count = model.kv_heads, width = model.head_dim, norm = norms[2] },
    { name = "v_proj", count = model.kv_heads, width = model.head_dim },
  }, options.qkv_bias or options.bias)
  self:declare_attention(options)
  self.saved = self.saved + (options.adjust_queries and model.heads * model.head_dim or 0)
  local function body(x, mixer)
    local q, k, v = project(x)
    return mixer:attend(options.adjust_queries and options.adjust_queries(q, mixer) or q, k, v)
  end
  local name, inputs = "self_attn." .. (options.output or "o_proj"), model.heads * model.head_dim
  return {
    body = body,
    output = self:linear(name, inputs, model.hidden_size, { bias = options.bias, split = Parts.ROW }),
  }
end

--- down(activation(gate(x), up(x))), by default with SwiGLU and `intermediate_size`.
---@param options? { size: integer?, bias: boolean?, activation: function?, names: string[]? } of gate, up and down
---@return rille.Sublayer
function Parts:mlp(options)
  options = options or {}
  local hidden_size, size = self.model.hidden_size, options.size or self.model.config:size("intermediate_size")
  local names = options.names or { "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj" }
  local gate = self:linear(names[1], hidden_size, size, { bias = options.bias, split = Parts.COLUMN })
  local up = self:linear(names[2], hidden_size, size, { bias = options.bias, split = Parts.COLUMN })
  local project, activation = self:fused({ gate, up }), options.activation or ops.swiglu
  self.saved = self.saved + 2 * size
  local function body(x)
    return activation(project(x))
  end
  return { body = body, output = self:linear(names[3], size, hidden_size, { bias = options.bias, split = Parts.ROW }) }
end

--- x + sublayer(norm(x)). With a norm after it too, that is a sandwich.
---@param before string
---@param sublayer rille.Sublayer
---@param after? string|false
---@return rille.Block
function Parts:residual(before, sublayer, after)
  local norm, last_norm = self:norm(before), after and self:norm(after)
  return function(x, mixer)
    local y = sublayer.body(norm(x), mixer)
    if sublayer.output and not last_norm then
      return nn.add(x, sublayer.output, y)
    end
    y = sublayer.output and sublayer.output(y) or y
    return x + (last_norm and last_norm(y) or y)
  end
end

--- One after another.
---@param ... rille.Block
---@return rille.Block
function Parts.chain(...)
  local steps = { ... }
  return function(x, mixer)
    for _, step in ipairs(steps) do
      x = step(x, mixer)
    end
    return x
  end
end

--- Llama's block.
---@param attention rille.Sublayer
---@param mlp rille.Sublayer
---@return rille.Block
function Parts:block(attention, mlp)
  return Parts.chain(self:residual("input_layernorm", attention), self:residual("post_attention_layernorm", mlp))
end

return Parts
