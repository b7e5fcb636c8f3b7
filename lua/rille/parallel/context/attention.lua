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
local function spread_kv(trade, x)
  local batch, rows, heads, width = unpack(x._shape)
  local repeats = ulysses.repeats(trade.group.size, heads)
  if repeats > 1 then
    local repeated = x:unsqueeze(4):expand({ batch, rows, heads, repeats, width })
    x = raw.reshaped(repeated, { batch, rows, heads * repeats, width })
  end
  return ulysses.to_heads(trade, x)
end

--- The backward of `spread_kv`. What is still to be added up travels in f32.
---@param trade rille.Ulysses
---@param grad rille.Tensor f32
---@param heads integer
---@param dtype rille.Dtype
---@return rille.Tensor
local function collect_kv(trade, grad, heads, dtype)
  if ulysses.repeats(trade.group.size, heads) == 1 then
    return ulysses.to_rows(trade, raw.contiguous(grad, dtype))
  end
  return attention.sum_groups(ulysses.to_rows(trade, grad), heads, dtype)
end

---@type fun(q: rille.Tensor, k: rille.Tensor, v: rille.Tensor, trade: rille.Ulysses, round: rille.Ring): rille.Tensor
local attend = autograd.op({
  name = "plan:attention",
  forward = function(context, q, k, v, trade, round)
    context.trade, context.round, context.kv_heads = trade, round, k._shape[3]
    q, k, v = ulysses.to_heads(trade, q), scope(spread_kv, trade, k), scope(spread_kv, trade, v)
    local out, lse = scope(ring.forward, round, q, k, v)
    context:save(q, k, v, out, lse)
    return ulysses.to_rows(trade, out)
  end,
  backward = function(context, grad)
    local trade, q, k, v, out, lse = context.trade, context:saved()
    local dq, dk, dv = scope(function()
      return ring.backward(context.round, q, k, v, out, lse, ulysses.to_heads(trade, grad))
    end)
    return ulysses.to_rows(trade, dq),
      scope(collect_kv, trade, dk, context.kv_heads, k._dtype),
      scope(collect_kv, trade, dv, context.kv_heads, v._dtype)
  end,
})

return attend
