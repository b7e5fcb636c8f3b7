--- Flash attention, in the four public layouts and over the segments that models use.
local autograd = require("rille.tensor.autograd")
local check = require("rille.base.check")
local create = require("rille.tensor.create")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local scope = require("rille.tensor.scope")

local attention = {}

local forward, backward, reduce = kernels.get("attention"), kernels.get("attention_backward"), kernels.get("reduce")

--- Adds up the gradients that each key head gets from its query heads, of which GQA has several.
---@param grad rille.Tensor [B, K, H, D]
---@param kv_heads integer
---@param dtype rille.Dtype
---@return rille.Tensor total [B, K, kv_heads, D]
function attention.sum_query_heads(grad, kv_heads, dtype)
  local batch, keys, heads, head_dim = unpack(grad._shape)
  local rows = batch * keys * kv_heads
  local total = handle.empty({ rows, head_dim }, dtype, grad._device)
  reduce(total, handle.view(grad, { rows, heads / kv_heads, head_dim }), "sum")
  return handle.view(total, { batch, keys, kv_heads, head_dim })
end

--- Takes the arguments of the attention kernel, which kernels/signatures.h describes.
attention.segmented = autograd.op({
  name = "attention",
  forward = function(context, q, k, v, segments, key_rows, scale, causal, window)
    local out, lse = forward(q, k, v, segments, key_rows, scale, causal, window)
    context:save(q, k, v, segments, key_rows, scale, causal, window, out, lse)
    return out
  end,
  backward = function(context, grad)
    local q, k, v, segments, key_rows, scale, causal, window, out, lse = context:saved()
    local dq, dk, dv = backward(q, k, v, segments, key_rows, scale, causal, window, out, lse, grad)
    return dq,
      attention.sum_query_heads(dk, k._shape[3], k._dtype),
      attention.sum_query_heads(dv, v._shape[3], v._dtype)
  end,
})

---@param cu_seqlens any
---@param length integer
---@param what string
---@return integer[][]
function attention.packed_segments(cu_seqlens, length, what)
  -- Through a list, so that whole numbers in an f32 tensor will do.
  local list = handle.is_tensor(cu_seqlens) and cu_seqlens:totable() or cu_seqlens
  local offsets = create.indices(list, "cpu", what .. ": cu_seqlens")
  local bounds = offsets:reshape({ offsets._count }):totable()
  local segments = {}
  for i = 2, #bounds do
    local size = bounds[i] - bounds[i - 1]
    if size < 0 then
      errors.raise("%s: cu_seqlens must not decrease, but %d follows %d", what, bounds[i], bounds[i - 1])
    end
    segments[i - 1] = { bounds[i - 1], size, bounds[i - 1], size }
  end
  if #bounds < 2 or bounds[1] ~= 0 or bounds[#bounds] ~= length then
    local first, last = bounds[1], bounds[#bounds]
    errors.raise("%s: cu_seqlens must run from 0 to the %d tokens, got %s to %s", what, length, first, last)
  end
  return segments
end

--- Checks q, k and v against a layout, and gives them as [B, S, N, D].
---@param q rille.Tensor
---@param k rille.Tensor
---@param v rille.Tensor
---@param layout any
---@param has_bounds boolean whether it is known where packed sequences start
---@return rille.Tensor q
---@return rille.Tensor k
---@return rille.Tensor v
function attention.sequence_major(q, k, v, layout, has_bounds)
  layout = check.one_of(layout or "BSND", { "BSND", "BNSD", "1TND", "1NTD" }, "attention: layout")
  local is_packed = layout:sub(1, 1) == "1"
  local function turned(tensor, name)
    if #handle.checked(tensor, "attention: " .. name)._shape ~= 4 or is_packed and tensor._shape[1] ~= 1 then
      errors.raise("attention: %s must be %s, got %s", name, layout, handle.describe(tensor))
    end
    return layout:sub(2, 2) == "N" and tensor:transpose(2, 3) or tensor
  end
  q, k, v = turned(q, "q"), turned(k, "k"), turned(v, "v")
  if is_packed and not has_bounds then
    errors.raise("attention: the packed layout %s needs cu_seqlens", layout)
  end
  return q, k, v
end

---@class rille.AttentionOptions
---@field layout? "BSND"|"BNSD"|"1TND"|"1NTD" B batch, S or T tokens, N heads, D their width; BSND by default
---@field causal? boolean a token attends only to itself and to those before it
---@field window? integer with `causal`: only to this many tokens, itself among them (sliding window)
---@field scale? number 1 / sqrt(D) by default
---@field cu_seqlens? rille.Tensor|integer[] where the packed sequences start, and the total

--- softmax(q · kᵀ · scale) · v, as [B, S, N, D] in every layout. k and v may have fewer heads than q (GQA). Unless
--- packed, they may also be longer: causal queries are then the last positions.
---@param q rille.Tensor
---@param k rille.Tensor
---@param v rille.Tensor
---@param options? rille.AttentionOptions
---@return rille.Tensor
function attention.apply(q, k, v, options)
  options = check.options(options, { "layout", "causal", "window", "scale", "cu_seqlens" }, "attention")
  return scope(function()
    local bounds = options.cu_seqlens
    q, k, v = attention.sequence_major(q, k, v, options.layout, bounds and true or false)
    local queries, keys = q._shape[2], k._shape[2]
    if bounds and queries ~= keys then
      errors.raise("attention: packed q and k must be equally long, got %d and %d tokens", queries, keys)
    end
    local segments = bounds and attention.packed_segments(bounds, queries, "attention") or { { 0, queries, 0, keys } }
    local scale = options.scale or (1 / math.sqrt(q._shape[4]))
    segments = create.indices(segments, q._device, "attention")
    return attention.segmented(q, k, v, segments, nil, scale, options.causal or false, options.window)
  end)
end

return attention
