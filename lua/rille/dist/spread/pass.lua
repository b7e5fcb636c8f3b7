--- The scoring pass of a model that lies across ranks. All ranks make the same collective calls in it whatever their
--- batches hold, so one with no tokens still runs a row through, forward and backward.
local Batch = require("rille.models.batch")
local async = require("rille.async")
local autograd = require("rille.autograd")
local blocks = require("rille.models.blocks")
local create = require("rille.tensor.create")
local errors = require("rille.errors")
local handle = require("rille.tensor.handle")
local ops = require("rille.ops")
local scope = require("rille.scope")
local sums = require("rille.dist.spread.sums")
local tensors = require("rille.tensor")

local pass = {}

--- Gives x as it is. Backward runs the latest op first, so it calls `fn` once all that came after this is done. The
--- second argument, a number on the CPU, gets a gradient too: so backward reaches an earlier mark, and reaches this one
--- even if x is frozen.
local mark = autograd.op({
  name = "mark",
  forward = function(context, x, _, fn)
    context.fn = fn
    return handle.view(x)
  end,
  backward = function(context, grad)
    context.fn()
    return grad, create.zeros({}, { device = "cpu" })
  end,
})

--- What happens on the way back between a block and the one before it. Unit 0 is the weights outside the blocks.
--- While a block runs, the weights of the next to run are gathered, and the gradients of the last that ran travel.
---@param units table<integer, rille.Unit>
---@param done integer the unit whose backward has just ended; past the last block at the start
---@return function
local function on_way_back(units, done)
  return function()
    local is_last = async.state().is_last_batch == true
    if units[done] then
      units[done]:send_gradients(is_last)
    end
    if done > 2 then
      units[done - 1]:fetch()
      units[done - 2]:fetch()
    end
    if units[done + 1] then
      units[done + 1]:receive_gradients(is_last)
    end
    if done > 0 then
      units[done - 1]:fill()
    else
      units[0]:receive_gradients(is_last)
    end
  end
end

--- The final hidden states. Each block's weights are gathered while the one before it runs.
---@param spread rille.Spread
---@param rows rille.BatchTensors
---@param options rille.PassOptions
---@return rille.Tensor
function pass.hidden(spread, rows, options)
  local network, units, relay = spread.network, spread.units, spread.relay
  local keeps_weights = autograd.is_recording() and spread.layout.options.shard == "hybrid_zero2"
  local anchor = create.zeros({}, { device = "cpu", requires_grad = true })
  local start = mark(anchor, anchor, on_way_back(units, 0))
  units[0]:fetch()
  units[1]:fetch()
  units[0]:fill()
  local x, run_block = scope(network.embed, rows.ids, rows.positions), blocks.runner(network, rows, options)
  for layer = 1, #network.blocks + 1 do
    local before = x
    x = mark(before, start, on_way_back(units, layer))
    before:free()
    if relay and relay.stage_of[layer] == 2 and relay.stage_of[layer - 1] == 1 then
      x = relay:cross(x, rows, options)
    elseif units[layer] and not (relay and relay.stage_of[layer] > 1) then
      if units[layer + 1] then
        units[layer + 1]:fetch()
      end
      units[layer]:fill()
      x = run_block(layer, x)
      if not keeps_weights then
        units[layer]:empty()
      end
    end
  end
  return network.norm(x)
end

--- This rank's rows of the batch, what attends across the ranks, and the place here of each row that it has.
---@param spread rille.Spread
---@param batch rille.Batch
---@return rille.BatchTensors rows
---@return function? attention
---@return table<integer, integer>? places
local function own_rows(spread, batch)
  local context, device = spread.layout.context, spread.model.device
  while #batch.ids < (context and 2 * spread.layout.grid.context.size or 1) do
    batch:add_continuation(0, { #batch.ids })
  end
  if not context then
    return batch:write(Batch.new_tensors(batch:size(), device))
  end
  local plan, ids, positions, places = context:plan({ length = #batch.ids, runs = batch.runs }), {}, {}, {}
  for i, row in ipairs(plan:rows()) do
    ids[i], positions[i], places[row] = batch.ids[row + 1], batch.positions[row + 1], i - 1
  end
  local rows = { ids = create.indices(ids, device, "ids"), positions = create.indices(positions, device, "positions") }
  return rows,
    function(q, k, v, scale)
      return plan:attention(q, k, v, { causal = true, scale = scale })
    end,
    places
end

--- Which of a list of rows this rank has.
---@class rille.Selection
---@field places integer[] their places here; row 0 stands in if there are none
---@field numbers integer[] their places in the list, from 1
---@field total integer

---@param rows integer[]
---@param places? table<integer, integer>
---@return rille.Selection
local function select_own(rows, places)
  local own = { places = { 0 }, numbers = {}, total = #rows }
  for i, row in ipairs(rows) do
    if not places or places[row] then
      table.insert(own.numbers, i)
      own.places[#own.numbers] = places and places[row] or row
    end
  end
  return own
end

--- A result for each row of the list, from the results that each rank has for its own.
---@param values rille.Tensor
---@param own rille.Selection
---@param group rille.ProcessGroup
---@return rille.Tensor
local function assemble(values, own, group)
  if group.size == 1 or own.total == 0 then
    return values:narrow(1, 1, own.total)
  end
  local sources = {}
  for i = 1, own.total do
    sources[i] = #own.places
  end
  for i, number in ipairs(own.numbers) do
    sources[number] = i - 1
  end
  local zero = values:detach():narrow(1, 1, 1):clone():fill_(0)
  return sums.of_results(tensors.cat({ values, zero }):index_select(1, sources), group)
end

---@param spread rille.Spread
local function count_pass(spread)
  local layout, mesh = spread.layout, spread.layout.grid.training
  if layout.mirror.is_leading and not spread.relay and (layout.context or mesh.shards.size * mesh.tensor.size > 1) then
    errors.raise("a pass through %s takes several ranks, so rank 0 cannot make one alone", spread.model._name)
  end
  layout.passes = layout.passes + 1
end

---@param spread rille.Spread
---@param wanted rille.ScoringLayout
---@param options rille.ScoringOptions
---@param scores boolean
---@return { logprobs: rille.Tensor?, entropy: rille.Tensor?, states: rille.Tensor? }
function pass.score(spread, wanted, options, scores)
  count_pass(spread)
  local rows, attention, places = own_rows(spread, wanted.batch)
  local hidden =
    pass.hidden(spread, rows, { recompute = options.recompute, adapter = options.adapter, attention = attention })
  local results, group = {}, spread.layout.grid.context
  if scores then
    local own, targets = select_own(wanted.sources, places), { 0 }
    for i, number in ipairs(own.numbers) do
      targets[i] = wanted.targets[number]
    end
    local sources, settings = hidden:index_select(1, own.places), { temperature = options.temperature }
    local logprobs, entropy = ops.token_logprobs(sources, spread.network.head, targets, settings)
    results.logprobs, results.entropy = assemble(logprobs, own, group), assemble(entropy, own, group)
  end
  if wanted.state_rows then
    local own = select_own(wanted.state_rows, places)
    results.states = assemble(hidden:index_select(1, own.places), own, group)
  end
  -- Another pass may let go of the head before this one's backward.
  for _, name in ipairs({ "logprobs", "entropy", "states" }) do
    results[name] = results[name] and mark(results[name], nil, function()
      spread.units[0]:fill()
    end)
  end
  if not autograd.is_recording() then
    spread.units[0]:empty()
  end
  return results
end

return pass
