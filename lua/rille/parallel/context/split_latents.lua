--- A rank's share of a flow model's inputs. Under --ulysses each rank has a stretch of the text's tokens and one of the
--- image's, and they trade those for heads to attend.
local differentiable = require("rille.parallel.differentiable")
local ops = require("rille.nn.ops")
local partition = require("rille.parallel.context.partition")
local ulysses = require("rille.parallel.context.ulysses")

local to_heads = differentiable.exchange("ulysses", ulysses.to_heads, ulysses.to_rows)
local to_rows = differentiable.exchange("ulysses", ulysses.to_rows, ulysses.to_heads)

--- A trade brings the rows rank by rank. Keys go back into the order that they have on one rank, all text first, so
--- that every sum has the same bits as in the rollout: the ratio's clip range leaves no room for rounding.
---@param text rille.Partition
---@param image rille.Partition
---@return fun(q: rille.Tensor, k: rille.Tensor, v: rille.Tensor): rille.Tensor
local function attention_across(text, image)
  local trade = { group = text.group, shares = {} }
  local order, arrived = {}, 0
  local next_place = { 1, text.length + 1 }
  for rank = 0, text.group.size - 1 do
    trade.shares[rank] = text.shares[rank] + image.shares[rank]
    for kind, parts in ipairs({ text, image }) do
      for _ = 1, parts.shares[rank] do
        order[next_place[kind]] = arrived
        next_place[kind] = next_place[kind] + 1
        arrived = arrived + 1
      end
    end
  end
  return function(q, k, v)
    q, k, v = to_heads(q, trade), to_heads(k, trade), to_heads(v, trade)
    return to_rows(ops.attention(q, k:index_select(2, order), v:index_select(2, order)), trade)
  end
end

---@param inputs rille.FlowInputs as tensors, which it replaces with this rank's tokens
---@param context? rille.ContextParallel
---@param conclude rille.Gather
---@return function attention
---@return rille.Gather
return function(inputs, context, conclude)
  if not context then
    return ops.attention, conclude
  end
  local text = partition.new(context, inputs.text:size(2))
  local image = partition.new(context, inputs.latents:size(2))
  inputs.text = partition.split(inputs.text, text)
  inputs.latents = partition.split(inputs.latents, image)
  for name, parts in pairs({ text_ids = text, image_ids = image }) do
    inputs[name] = partition.split(inputs[name]:unsqueeze(1), parts):squeeze(1)
  end
  return attention_across(text, image), function(velocity)
    return partition.gather(conclude(velocity), image)
  end
end
