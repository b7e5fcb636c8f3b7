--- Log-probs and hidden states of given tokens: the pass that training differentiates.
local Activations = require("rille.models.activations")
local Batch = require("rille.models.batch")
local check = require("rille.base.check")
local create = require("rille.tensor.create")
local errors = require("rille.base.errors")
local ops = require("rille.nn.ops")
local scope = require("rille.tensor.scope")
local tables = require("rille.base.tables")

local scoring = {}

---@class rille.ScoringOptions
---@field temperature? number 1 by default, and when it is 0
---@field recompute? boolean|number backward computes the activations again: of all blocks, or of this share of them
---@field activations? rille.Activations an engine's, from which to take what it has computed already
---@field adapter? rille.AdapterChoice false switches LoRA off for this call; "initial" gives the model as loaded
---@field states? boolean also give the hidden states

--- By the number of a completion's token: the ids that stand before it, which are read but not scored.
---@alias rille.Inserts table<integer, integer[]>

--- Completions of one prompt, as token ids.
---@class rille.ScoringGroup
---@field prompt integer[]
---@field completions integer[][]
---@field inserts? table<integer, rille.Inserts> by the number of the completion

---@class rille.ScoredSequence
---@field ids integer[]
---@field scored integer[] positions in `ids`
---@field what string for messages

---@param model rille.Model
---@param sequences any
---@return rille.ScoredSequence[]
function scoring.of_sequences(model, sequences)
  local list = {}
  for i, ids in ipairs(check.list(sequences, "logprobs: sequences")) do
    list[i] = { ids = ids, scored = {}, what = "logprobs: sequence " .. i }
    model:_check_ids(ids, list[i].what)
    if #ids == 0 then
      errors.raise("%s is empty", list[i].what)
    end
    for position = 2, #ids do
      list[i].scored[position - 1] = position
    end
  end
  return list
end

---@param prompt integer[]
---@param completion integer[]
---@param inserts rille.Inserts
---@return integer[] ids
---@return integer[] positions of the completion's tokens
local function join(prompt, completion, inserts)
  local ids, positions = tables.extend({}, prompt), {}
  for i, id in ipairs(completion) do
    if inserts[i] then
      tables.extend(ids, inserts[i])
    end
    ids[#ids + 1], positions[i] = id, #ids + 1
  end
  return ids, positions
end

---@param model rille.Model
---@param groups any
---@param call string for messages
---@return rille.ScoredSequence[]
function scoring.of_groups(model, groups, call)
  local list = {}
  for g, group in ipairs(check.list(groups, call .. ": groups")) do
    local what = call .. ": group " .. g
    local prompt = check.type(group, "table", what).prompt
    model:_check_ids(prompt, what .. ": the prompt")
    if #prompt == 0 then
      errors.raise("%s: the prompt is empty", what)
    end
    local all_inserts = check.type(group.inserts or {}, "table", what .. ": inserts")
    for c, completion in ipairs(check.list(group.completions, what .. ": completions")) do
      local name = what .. ": completion " .. c
      model:_check_ids(completion, name)
      local inserts = check.type(all_inserts[c] or {}, "table", name .. ": its inserts")
      for place, ids in pairs(inserts) do
        model:_check_ids(
          ids,
          name .. ": insert " .. check.integer(place, name .. ": an insert's place", 1, #completion)
        )
      end
      local ids, scored = join(prompt, completion, inserts)
      list[#list + 1] = { ids = ids, scored = scored, what = what .. ": the prompt with completion " .. c }
    end
  end
  return list
end

--- Which rows of a batch the results come from.
---@class rille.ScoringLayout
---@field batch rille.Batch
---@field sources integer[] the rows that predict the targets; a token that several sequences share is here once
---@field targets integer[]
---@field picks integer[] of each scored token, its index in those two
---@field state_rows? integer[]

---@param model rille.Model
---@param sequences rille.ScoredSequence[]
---@param with_states? boolean
---@return rille.ScoringLayout
local function lay_out(model, sequences, with_states)
  local batch, sources, targets, numbered, picks, state_rows = Batch.new(), {}, {}, {}, {}, {}
  for _, sequence in ipairs(sequences) do
    local ids = sequence.ids
    if #ids > model.max_length then
      errors.raise("%s has %d tokens, but the model takes at most %d", sequence.what, #ids, model.max_length)
    end
    local rows = batch:add(ids, with_states and #ids or sequence.scored[1] and #ids - 1 or 0)
    for _, i in ipairs(sequence.scored) do
      local key = Batch.link(rows[i - 1], ids[i])
      if not numbered[key] then
        numbered[key], sources[#sources + 1], targets[#targets + 1] = #targets, rows[i - 1], ids[i]
      end
      picks[#picks + 1], state_rows[#state_rows + 1] = numbered[key], rows[i - 1]
    end
    state_rows[#state_rows + 1] = rows[#ids]
  end
  local layout = { batch = batch, sources = sources, targets = targets, picks = picks }
  layout.state_rows = with_states and state_rows or nil
  return layout
end

---@param model rille.Model
---@param batch rille.Batch
---@param options rille.ScoringOptions
---@return rille.Tensor
local function hidden_of(model, batch, options)
  if #batch.ids == 0 then
    return create.zeros({ 0, model._network.head:size(2) }, { dtype = model.dtype, device = model.device })
  end
  local activations = options.adapter ~= false and options.adapter ~= "initial" and options.activations or nil
  return model:_hidden(batch:write(Batch.new_tensors(batch:size(), model.device)), {
    recompute = options.recompute,
    adapter = options.adapter,
    products = activations and activations:finder(model, batch),
  })
end

--- The log-probs of the targets and the entropies there, unless there are none; and the states, if any are wanted.
---@param model rille.Model
---@param layout rille.ScoringLayout
---@param options rille.ScoringOptions
---@param scores boolean
---@return { logprobs: rille.Tensor?, entropy: rille.Tensor?, states: rille.Tensor? }
local function results_of(model, layout, options, scores)
  if model._spread then
    return model._spread:score(layout, options, scores)
  end
  local hidden, results = hidden_of(model, layout.batch, options), {}
  if scores and layout.targets[1] then
    local sources, settings = hidden:index_select(1, layout.sources), { temperature = options.temperature }
    results.logprobs, results.entropy = ops.token_logprobs(sources, model._network.head, layout.targets, settings)
  end
  results.states = layout.state_rows and hidden:index_select(1, layout.state_rows)
  return results
end

---@param model rille.Model
---@param sequences rille.ScoredSequence[]
---@param options rille.ScoringOptions
---@return rille.Tensor logprobs
---@return rille.Tensor entropy
---@return rille.Tensor? states
function scoring.logprobs(model, sequences, options)
  local layout = lay_out(model, sequences, options.states)
  local results = results_of(model, layout, options, true)
  local function picked(values)
    return values and values:index_select(1, layout.picks) or create.zeros({ 0 }, { device = model.device })
  end
  if results.states then
    return picked(results.logprobs), picked(results.entropy), results.states
  end
  return picked(results.logprobs), picked(results.entropy)
end

---@param model rille.Model
---@param sequences rille.ScoredSequence[]
---@param options rille.ScoringOptions
---@return rille.Tensor?
function scoring.states(model, sequences, options)
  return results_of(model, lay_out(model, sequences, true), options, false).states
end

--- Runs one of the two passes above, on one version of the weights.
---@param pass function
---@param model rille.Model
---@param sequences rille.ScoredSequence[]
---@param options any
---@param call string for messages
---@return any ...
function scoring.run(pass, model, sequences, options, call)
  options = check.options(options, { "temperature", "recompute", "activations", "adapter", "states" }, call)
  if options.activations ~= nil and getmetatable(options.activations) ~= Activations then
    errors.raise("the option activations must be an engine's, got %s", check.describe(options.activations))
  elseif options.adapter ~= nil and options.adapter ~= "initial" and type(options.adapter) ~= "boolean" then
    errors.raise('%s: adapter must be true, false or "initial", got %s', call, check.describe(options.adapter))
  end
  if type(options.recompute) == "number" then
    check.number(options.recompute, call .. ": recompute", 0)
  end
  return model._lock:read(scope, pass, model, sequences, options)
end

return scoring
