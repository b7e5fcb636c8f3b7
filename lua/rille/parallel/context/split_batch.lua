--- The passes of a model that lies across ranks. All ranks make the same collective calls in them whatever their
--- batches hold, so in scoring, one with no tokens still runs a row through, forward and backward.
local Batch = require("rille.models.batch")
local async = require("rille.base.async")
local autograd = require("rille.tensor.autograd")
local blocks = require("rille.models.blocks")
local create = require("rille.tensor.create")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local ops = require("rille.nn.ops")
local scope = require("rille.tensor.scope")
local sums = require("rille.parallel.differentiable_sums")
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

--- The walk that gathers each block's weights while the one before it runs. Its marks need be on x alone, whatever else
--- goes from block to block, since backward follows the order in which ops were recorded.
---@param spread rille.Spread
---@param cross? fun(x: rille.Tensor): rille.Tensor under --stages, through the middle blocks
---@return rille.Walk
function pass.walk(spread, cross)
  local units, stage_of = spread.units, spread.relay and spread.relay.stage_of or {}
  return function(embed, run_block, count)
    local keeps_weights = autograd.is_recording() and spread.layout.options.shard == "hybrid_zero2"
    local anchor = create.zeros({}, { device = "cpu", requires_grad = true })
    local start = mark(anchor, anchor, on_way_back(units, 0))
    units[0]:fetch()
    if units[1] then
      units[1]:fetch()
    end
    units[0]:fill()
    local x = embed()
    for layer = 1, count + 1 do
      local before = x
      x = mark(before, start, on_way_back(units, layer))
      before:free()
      if cross and stage_of[layer] == 2 and stage_of[layer - 1] == 1 then
        x = cross(x)
      elseif units[layer] and (stage_of[layer] or 1) == 1 then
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
    return x
  end
end

--- A language model's final hidden states.
---@param spread rille.Spread
---@param rows rille.BatchTensors
---@param options rille.PassOptions
---@return rille.Tensor
function pass.hidden(spread, rows, options)
  local network, relay = spread.network, spread.relay
  local function embed()
    return scope(network.embed, rows.ids, rows.positions)
  end
  local walk = pass.walk(spread, relay and function(x)
    return relay:cross(x, rows, options)
  end)
  return network.norm(walk(embed, blocks.runner(network, rows, options), #network.blocks))
end

--- Ends a pass. Another may let go of the weights outside the blocks before this one's backward, which gets them back.
---@param spread rille.Spread
---@param results table<any, rille.Tensor>
---@param keys any[] of those, in a fixed order
---@return table results
function pass.conclude(spread, results, keys)
  for _, key in ipairs(keys) do
    results[key] = results[key] and mark(results[key], nil, function()
      spread.units[0]:fill()
    end)
  end
  if not autograd.is_recording() then
    spread.units[0]:empty()
  end
  return results
end

--- This rank's rows of the batch, what attends across the ranks, and the place here of each row that it has.
---@param spread rille.Spread
---@param batch rille.Batch
---@return rille.BatchTensors rows
---@return function? attention
---@return table<integer, integer>? places
local function own_rows(spread, batch)
  local context, device = spread.layout.context, spread.model.device
  while #batch.ids < (context and 2 * spread.layout.mesh.context.size or 1) do
    batch:add_continuation(0, { #batch.ids })
  end
  if not context then
    return batch:write(Batch.new_tensors(batch:size(), device))
  end
  local plan, ids, positions, places = context:plan({ length = #batch.ids, runs = batch.segments }), {}, {}, {}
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
function pass.count(spread)
  local layout, groups = spread.layout, spread.layout.mesh.training
  if layout.mirror.is_leading and not spread.relay and (layout.context or groups.shards.size * groups.tensor.size > 1) then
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
  pass.count(spread)
  local rows, attention, places = own_rows(spread, wanted.batch)
  local hidden =
    pass.hidden(spread, rows, { recompute = options.recompute, adapter = options.adapter, attention = attention })
  local results, group = {}, spread.layout.mesh.context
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
  return pass.conclude(spread, results, { "logprobs", "entropy", "states" })
end

return pass
