--- The parts that families make their blocks of. Names are relative to the layer.
local nn = require("rille.nn")
local ops = require("rille.nn.ops")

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

--- A column parallel projection from [N, hidden_size] to [N, count, width].
---@param name string
---@param count integer
---@param width integer
---@param options { bias: boolean?, norm: string? } the norm acts on each head
---@return fun(x: rille.Tensor): rille.Tensor
function Parts:heads(name, count, width, options)
  local split = { style = "column", heads = count }
  local project = self:linear(name, self.model.hidden_size, count * width, { bias = options.bias, split = split })
  local normalize = options.norm and self:norm(options.norm, width, { is_per_head = true })
  self.saved = self.saved + (normalize and count * width or 0)
  return function(x)
    local heads = project(x):reshape({ x:size(1), -1, width })
    return normalize and normalize(heads) or heads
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
  local model, bias = self.model, options.qkv_bias or options.bias
  local function heads(name, count, norm)
    return self:heads(
      "self_attn." .. name,
      count,
      model.head_dim,
      { bias = bias, norm = norm and "self_attn." .. norm }
    )
  end
  local query = heads("q_proj", model.heads, options.norms and options.norms[1])
  local key = heads("k_proj", model.kv_heads, options.norms and options.norms[2])
  local value = heads("v_proj", model.kv_heads)
  self:declare_attention(options)
  self.saved = self.saved + (options.adjust_queries and model.heads * model.head_dim or 0)
  local function body(x, mixer)
    local q = mixer:rotate(query(x))
    q = options.adjust_queries and options.adjust_queries(q, mixer) or q
    return mixer:attend(q, mixer:rotate(key(x)), value(x))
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
  local activation = options.activation or ops.swiglu
  self.saved = self.saved + 2 * size
  local function body(x)
    return activation(gate(x), up(x))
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
