--- How a block mixes its tokens: attention, a short convolution or a recurrence. A block gets a mixer for its layer,
--- and is the same code in training, where the past is other rows of the batch, and in sampling, where it is cached.
local attention = require("rille.nn.ops.attention")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local ops = require("rille.nn.ops")
local recurrent = require("rille.nn.ops.recurrent")

local rope_store = kernels.get("rope_store")

--- What a layer declares that it keeps of a sequence's past. The engine allocates it.
---@class rille.LayerState
---@field attention? rille.AttentionState keys and values for each token, or for those in a window
---@field tail? integer[] the shape of a convolution's latest inputs
---@field matrix? integer[] the shape of a recurrent state, which is f32

---@class rille.AttentionState
---@field heads integer
---@field kv_heads integer fewer than `heads` in grouped-query attention (GQA)
---@field head_dim integer
---@field scale number
---@field window? integer a sliding window, in tokens
---@field rope? rille.Rope
---@field keys_from? integer an earlier layer, whose keys and values it uses in place of its own
---@field is_shared? boolean a later layer uses these
---@field is_split boolean tensor parallelism divides its heads

---@class rille.Mixer
---@field layer integer
---@field state rille.LayerState
---@field rows rille.BatchTensors
---@field options rille.PassOptions
---@field cos? rille.Tensor
---@field sin? rille.Tensor
---@field layer_input? rille.Tensor what the network's `embed` gave for this layer
---@field keys? rille.Tensor of this batch's rows, once there are any
---@field values? rille.Tensor
local Mixer = {}
Mixer.__index = Mixer

--- Causal attention with the layer's rotary positions, from [N, heads, head_dim] to [N, heads * head_dim].
---@param q rille.Tensor
---@param k? rille.Tensor with v, nil in a layer that has `keys_from`
---@param v? rille.Tensor
---@return rille.Tensor
function Mixer:attend(q, k, v)
  local state, rows, cache = assert(self.state.attention), self.rows, self.options.cache
  local segments, key_rows, slots = rows.segments, rows.key_rows, rows.slots
  if self.cos and not (cache and k) then
    q = ops.rope(q, self.cos, self.sin)
    -- A view of v would keep all of a fused product on the tape.
    k, v = k and ops.rope(k, self.cos, self.sin), v and v:contiguous()
  end
  if cache then
    if state.window then
      segments, key_rows, slots = rows.window_segments, rows.window_key_rows, rows.window_slots
    end
    if k then
      local layer = cache.layers[self.layer]
      q = rope_store(layer.keys, layer.values, slots, q, k, v, self.cos, self.sin)
    end
    k, v = cache:keys_and_values(state.keys_from or self.layer)
  else
    k, v = k or self.keys, v or self.values
    self.keys, self.values = k, v
  end
  q, k, v = q:unsqueeze(1), assert(k):unsqueeze(1), assert(v):unsqueeze(1)
  local attended
  if self.options.attention then
    attended = self.options.attention(q, k, v, state.scale, state.window)
  else
    attended = attention.segmented(q, k, v, segments, key_rows, state.scale, true, state.window)
  end
  return attended:reshape({ q:size(2), -1 })
end

--- The slots that the branches name: the cache's, or in training one for each fork.
---@param self rille.Mixer
---@param kind "tail"|"matrix"
---@param like rille.Tensor
---@return rille.Tensor
local function slots_of(self, kind, like)
  if self.options.cache then
    return self.options.cache.layers[self.layer][kind]
  end
  return handle.empty({ self.rows.forks, unpack(self.state[kind]) }, like._dtype, like._device)
end

--- A causal depthwise convolution of x [N, C].
---@param x rille.Tensor
---@param weight rille.Tensor [C, 1, taps]
---@param bias? rille.Tensor
---@return rille.Tensor
function Mixer:convolve(x, weight, bias)
  return recurrent.short_conv(slots_of(self, "tail", x), x, weight, self.rows.branches, bias)
end

--- The gated delta rule, on [N, heads, width].
---@param q rille.Tensor
---@param k rille.Tensor
---@param v rille.Tensor
---@param decay rille.Tensor f32 [N, heads], as a logarithm
---@param beta rille.Tensor f32 [N, heads]
---@return rille.Tensor
function Mixer:delta_rule(q, k, v, decay, beta)
  return recurrent.delta_rule(slots_of(self, "matrix", decay), q, k, v, decay, beta, self.rows.branches)
end

return Mixer
