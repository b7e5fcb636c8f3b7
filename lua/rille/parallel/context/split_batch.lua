--- A rank's share of a language model's batch: all of it, or under context parallelism some of its rows. All ranks make
--- the same collective calls whatever their batches hold, so one with no tokens still runs a row, forward and backward.
local blocks = require("rille.models.blocks")
local create = require("rille.tensor.create")
local differentiable = require("rille.parallel.differentiable")
local tensors = require("rille.tensor")

--- A result for each row of a list, from the results that each rank has for its own.
---@param values rille.Tensor this rank's
---@param numbers integer[] the places of its rows in the list, from 1
---@param total integer rows in the list
---@param context? rille.ContextParallel
---@return rille.Tensor
local function assemble(values, numbers, total, context)
  if not context or total == 0 then
    return values:narrow(1, 1, total)
  end
  local zero = values:detach():narrow(1, 1, 1):clone():fill_(0)
  local sources = {}
  for i = 1, total do
    sources[i] = values:size(1)
  end
  for i, number in ipairs(numbers) do
    sources[number] = i - 1
  end
  return differentiable.sum_of_results(tensors.cat({ values, zero }):index_select(1, sources), context.group)
end

---@param network rille.Network
---@param batch rille.Batch which may get rows of padding
---@param context? rille.ContextParallel
---@param device rille.Device
---@param conclude rille.Gather for each result, once it is whole
---@return rille.BatchShare
return function(network, batch, context, device, conclude)
  while #batch.ids < (context and 2 * context.group.size or 1) do
    batch:add_continuation(0, { #batch.ids }, 1)
  end
  local share = {}
  local place_of = {} -- by row of the batch, where this rank has it
  if context then
    local plan = context:plan({ length = #batch.ids, runs = batch.segments })
    local ids, positions = {}, {}
    for i, row in ipairs(plan:rows()) do
      ids[i], positions[i] = batch.ids[row + 1], batch.positions[row + 1]
      place_of[row] = i - 1
    end
    local rows = {} -- the plan has the segments and key rows
    rows.ids, rows.positions = create.indices(ids, device, "ids"), create.indices(positions, device, "positions")
    share.rows = rows
    function share.attention(q, k, v, scale, window)
      return plan:attention(q, k, v, { causal = true, scale = scale, window = window })
    end
  else
    share.rows = blocks.rows_of(network, batch, device)
  end

  function share.select(rows, targets)
    local places, own_targets = { 0 }, { 0 } -- which stay if none of the rows is here
    local numbers = {}
    for number, row in ipairs(rows) do
      if not context or place_of[row] then
        table.insert(numbers, number)
        places[#numbers] = place_of[row] or row
        own_targets[#numbers] = targets and targets[number]
      end
    end
    local function gather(values)
      return conclude(assemble(values, numbers, #rows, context))
    end
    return places, own_targets, gather
  end
  return share
end
