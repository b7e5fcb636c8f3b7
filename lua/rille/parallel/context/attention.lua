--- Attention over ranks as one op: Ulysses on the outside, and the ring within. Either may have a single rank.
local attention = require("rille.nn.ops.attention")
local autograd = require("rille.tensor.autograd")
local raw = require("rille.tensor.raw")
local ring = require("rille.parallel.context.ring")
local scope = require("rille.tensor.scope")
local ulysses = require("rille.parallel.context.ulysses")

---@param trade rille.Ulysses
---@param x rille.Tensor keys or values
---@return rille.Tensor
local function kv_to_heads(trade, x)
  local batch, rows, heads, head_dim = unpack(x._shape)
  local repeats = ulysses.repeats(trade.group.size, heads)
  if repeats > 1 then
    local repeated = x:unsqueeze(4):expand({ batch, rows, heads, repeats, head_dim })
    x = raw.reshaped(repeated, { batch, rows, heads * repeats, head_dim })
  end
  return ulysses.to_heads(x, trade)
end

--- The backward of `kv_to_heads`. What is still to be added up travels in f32.
---@param trade rille.Ulysses
---@param grad rille.Tensor f32
---@param heads integer
---@param dtype rille.Dtype
---@return rille.Tensor
local function kv_to_rows(trade, grad, heads, dtype)
  if ulysses.repeats(trade.group.size, heads) == 1 then
    return ulysses.to_rows(raw.contiguous(grad, dtype), trade)
  end
  return attention.sum_query_heads(ulysses.to_rows(grad, trade), heads, dtype)
end

---@type fun(q: rille.Tensor, k: rille.Tensor, v: rille.Tensor, trade: rille.Ulysses, round: rille.Ring): rille.Tensor
local attend = autograd.op({
  name = "plan:attention",
  forward = function(context, q, k, v, trade, round)
    context.trade, context.round = trade, round
    context.kv_heads = k._shape[3]
    q = ulysses.to_heads(q, trade)
    k, v = scope(kv_to_heads, trade, k), scope(kv_to_heads, trade, v)
    local out, lse = scope(ring.forward, round, q, k, v)
    context:save(q, k, v, out, lse)
    return ulysses.to_rows(out, trade)
  end,
  backward = function(context, grad)
    local trade = context.trade
    local q, k, v, out, lse = context:saved()
    local dq, dk, dv = scope(function()
      return ring.backward(context.round, q, k, v, out, lse, ulysses.to_heads(grad, trade))
    end)
    return ulysses.to_rows(dq, trade),
      scope(kv_to_rows, trade, dk, context.kv_heads, k._dtype),
      scope(kv_to_rows, trade, dv, context.kv_heads, v._dtype)
  end,
})

return attend
