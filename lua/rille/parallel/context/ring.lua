--- Ring attention (Liu, Zaharia and Abbeel 2023): queries stay, and keys and values go round while blocks are computed.
--- Nothing here is recorded for autograd. Tensors are [B, rows, heads, D].
--- Among R ranks, each sends its keys and values R - 1 times in forward; backward sends their f32 gradients too.
local attention = require("rille.nn.ops.attention")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local raw = require("rille.tensor.raw")
local scope = require("rille.tensor.scope")
local shapes = require("rille.tensor.shapes")

local ring = {}

local attend, attend_backward = kernels.get("attention"), kernels.get("attention_backward")
local scatter = kernels.get("scatter")

---@class rille.Ring
---@field group rille.ProcessGroup
---@field blocks rille.RingBlock[]
---@field scale number
---@field window? integer only on one rank, whose block has all the keys

--- Tensors on their way to the next rank, and those that the rank before sends in their place.
---@alias rille.RingHop { sent: rille.Tensor[], received: rille.Tensor[], works: rille.Work[] }

---@param group rille.ProcessGroup
---@param tensors rille.Tensor[] which it takes over
---@param rows integer of those that will arrive
---@return rille.RingHop
local function start_hop(group, tensors, rows)
  local hop = { sent = tensors, received = {}, works = {} }
  local options = { async = true }
  local after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size
  for i, tensor in ipairs(tensors) do
    hop.received[i] = handle.empty(shapes.with(tensor._shape, 2, rows), tensor._dtype, tensor._device)
    table.insert(hop.works, group:send(tensor, after, options))
    table.insert(hop.works, group:recv(hop.received[i], before, options))
  end
  return hop
end

---@param hop rille.RingHop
---@return rille.Tensor[] received
local function finish_hop(hop)
  for _, work in ipairs(hop.works) do
    work:await()
  end
  handle.free_all(hop.sent)
  return hop.received
end

--- Calls `visit` on each rank's keys and values, this rank's first, while the next ones travel.
---@param round rille.Ring
---@param k rille.Tensor
---@param v rille.Tensor
---@param visit fun(step: integer, k: rille.Tensor, v: rille.Tensor)
local function go_round(round, k, v, visit)
  local held = { handle.view(k), handle.view(v) }
  for step = 1, #round.blocks - 1 do
    local hop = scope(start_hop, round.group, held, round.blocks[step + 1].keys)
    visit(step, held[1], held[2])
    held = finish_hop(hop)
  end
  visit(#round.blocks, held[1], held[2])
  handle.free_all(held)
end

--- The rows of `x` whose queries take part in a block: a view if all do.
---@param x rille.Tensor
---@param block rille.RingBlock
---@return rille.Tensor
local function rows_in(x, block)
  return block.queries and x:index_select(2, block.queries) or x
end

--- Writes such rows back, or adds them.
---@param x rille.Tensor contiguous
---@param queries rille.Tensor
---@param rows rille.Tensor contiguous
---@param mode "set"|"add"
local function put_rows(x, queries, rows, mode)
  local folded = shapes.around(rows._shape, 2)
  local index = handle.view(queries, folded, { 0, 1, 0 })
  scatter(handle.view(x, shapes.around(x._shape, 2)), index, handle.view(rows, folded), mode)
end

--- Adds one block to the softmax so far. Each side weighs as much as its share of the sum of exponentials.
---@param out rille.Tensor f32
---@param lse rille.Tensor
---@param block rille.RingBlock
---@param block_out rille.Tensor
---@param block_lse rille.Tensor
local function merge(out, lse, block, block_out, block_lse)
  local some_out, some_lse = rows_in(out, block), rows_in(lse, block)
  local largest = some_lse:maximum(block_lse)
  local old, new = (some_lse - largest):exp(), (block_lse - largest):exp()
  local total = old + new
  some_out:mul_((old / total):unsqueeze(4)):add_(block_out * (new / total):unsqueeze(4))
  raw.add(some_lse, largest, total:log())
  if block.queries then
    put_rows(out, block.queries, some_out, "set")
    put_rows(lse, block.queries, some_lse, "set")
  end
end

--- A sum that other blocks will be added to is f32.
---@param round rille.Ring
---@param first rille.Tensor which it takes over
---@return rille.Tensor
local function start_sum(round, first)
  local sum = raw.contiguous(first, #round.blocks > 1 and "f32" or nil)
  first:free()
  return sum
end

---@param round rille.Ring
---@param q rille.Tensor
---@param k rille.Tensor
---@param v rille.Tensor
---@return rille.Tensor out
---@return rille.Tensor lse
function ring.forward(round, q, k, v)
  local out, lse
  local function attend_to(block, keys, values)
    local queries = rows_in(q, block)
    return attend(queries, keys, values, block.segments, block.key_rows, round.scale, block.causal, round.window)
  end
  go_round(round, k, v, function(step, keys, values)
    local block = round.blocks[step]
    if step == 1 then
      out, lse = attend_to(block, keys, values)
      out = start_sum(round, out)
    elseif block.segments then
      scope(function()
        merge(out, lse, block, scope(attend_to, block, keys, values))
      end)
    end
  end)
  return raw.contiguous(out, q._dtype), lse
end

--- Adds to `sums` what a hop brings.
---@param sums rille.Tensor[]
---@param hop rille.RingHop
local function add_arrivals(sums, hop)
  for i, arrived in ipairs(finish_hop(hop)) do
    raw.add(sums[i], sums[i], arrived)
    arrived:free()
  end
end

--- The gradients of a block's keys and values follow it one step behind, so they too travel during a computation.
--- The last hop brings them home.
---@param round rille.Ring
---@param q rille.Tensor
---@param k rille.Tensor
---@param v rille.Tensor
---@param out rille.Tensor
---@param lse rille.Tensor
---@param dout rille.Tensor
---@return rille.Tensor dq
---@return rille.Tensor dk f32, as is dv
---@return rille.Tensor dv
function ring.backward(round, q, k, v, out, lse, dout)
  local dq, own, hop
  local function gradients(block, keys, values)
    if not block.segments then
      return { raw.full(0, keys._shape, "f32", keys._device), raw.full(0, keys._shape, "f32", keys._device) }
    end
    -- stylua: ignore
    local block_dq, dk, dv = attend_backward(
      rows_in(q, block), keys, values, block.segments, block.key_rows, round.scale, block.causal, round.window,
      rows_in(out, block), rows_in(lse, block), rows_in(dout, block))
    local sums =
      { attention.sum_query_heads(dk, keys._shape[3], "f32"), attention.sum_query_heads(dv, keys._shape[3], "f32") }
    if not dq then
      return sums, start_sum(round, block_dq)
    elseif block.queries then
      put_rows(dq, block.queries, block_dq, "add")
    else
      raw.add(dq, dq, block_dq)
    end
    return sums
  end
  go_round(round, k, v, function(step, keys, values)
    if step == 1 then
      own, dq = scope(gradients, round.blocks[1], keys, values)
      return
    end
    local sums = scope(gradients, round.blocks[step], keys, values)
    if hop then
      add_arrivals(sums, hop)
    end
    hop = scope(start_hop, round.group, sums, round.blocks[step % #round.blocks + 1].keys)
  end)
  if hop then
    add_arrivals(own, hop)
  end
  return raw.contiguous(dq, q._dtype), own[1], own[2]
end

return ring
