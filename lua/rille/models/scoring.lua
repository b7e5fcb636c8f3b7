--- What a model makes of given tokens, such as their log-probs: the pass that training differentiates.
local Activations = require("rille.models.activations")
local Batch = require("rille.models.batch")
local autograd = require("rille.tensor.autograd")
local blocks = require("rille.models.blocks")
local check = require("rille.base.check")
local create = require("rille.tensor.create")
local errors = require("rille.base.errors")
local sampling = require("rille.nn.ops.sampling")
local scope = require("rille.tensor.scope")
local tables = require("rille.base.tables")
local tensors = require("rille.tensor")

local scoring = {}

---@class rille.ScoringOptions
---@field temperature? number 1 by default, and when it is 0
---@field recompute? boolean|number gradient checkpointing: backward computes all blocks again, or this share of them
---@field activations? rille.Activations an engine's, from which to take what it has computed already
---@field adapter? rille.AdapterChoice false switches LoRA off for this call; "initial" gives the model as loaded
---@field states? boolean also give the hidden states
---@field top1? boolean also say of each token whether it is the likeliest

--- Ids that are read but not scored. With `{ prompt = ids }`, another sequence starts, and nothing earlier is read.
---@alias rille.Insert integer[]|{ prompt: integer[] }

--- By the number of a completion's token: what stands before it.
---@alias rille.Inserts table<integer, rille.Insert>

--- Completions of one prompt, as token ids.
---@class rille.ScoringGroup
---@field prompt integer[]
---@field completions integer[][]
---@field inserts? table<integer, rille.Inserts> by the number of the completion

---@class rille.ScoredSequence
---@field ids integer[]
---@field scored integer[] positions in `ids`
---@field what string for messages
---@field has_sequel? boolean its completion goes on in the next

---@param model rille.TextModel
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

--- A completion as a sequence, or as several.
---@param prompt integer[]
---@param completion integer[]
---@param inserts rille.Inserts
---@param what string
---@return rille.ScoredSequence[]
function scoring.join(prompt, completion, inserts, what)
  local sequence = { ids = tables.extend({}, prompt), scored = {}, what = what }
  local list = { sequence }
  for i, id in ipairs(completion) do
    local insert = inserts[i]
    if insert and insert.prompt then
      sequence.has_sequel = true
      sequence = { ids = tables.extend({}, insert.prompt), scored = {}, what = what }
      list[i == 1 and 1 or #list + 1] = sequence
    elseif insert then
      tables.extend(sequence.ids, insert)
    end
    table.insert(sequence.ids, id)
    table.insert(sequence.scored, #sequence.ids)
  end
  return list
end

---@param model rille.TextModel
---@param prompt any
---@param what string
local function check_prompt(model, prompt, what)
  model:_check_ids(prompt, what .. ": the prompt")
  if #prompt == 0 then
    errors.raise("%s: the prompt is empty", what)
  end
end

---@param model rille.TextModel
---@param groups any
---@param call string for messages
---@return rille.ScoredSequence[]
function scoring.of_groups(model, groups, call)
  local list = {}
  for g, group in ipairs(check.list(groups, call .. ": groups")) do
    local what = call .. ": group " .. g
    local prompt = check.type(group, "table", what).prompt
    check_prompt(model, prompt, what)
    local all_inserts = check.type(group.inserts or {}, "table", what .. ": inserts")
    for c, completion in ipairs(check.list(group.completions, what .. ": completions")) do
      local name = what .. ": completion " .. c
      model:_check_ids(completion, name)
      local inserts = check.type(all_inserts[c] or {}, "table", name .. ": its inserts")
      for place, insert in pairs(inserts) do
        check.integer(place, name .. ": an insert's place", 1, #completion)
        if type(insert) == "table" and insert.prompt then
          check_prompt(model, insert.prompt, name .. ": insert " .. place)
        else
          model:_check_ids(insert, name .. ": insert " .. place)
        end
      end
      tables.extend(list, scoring.join(prompt, completion, inserts, what .. ": the prompt with completion " .. c))
    end
  end
  return list
end

--- Sequences in one batch, and which of its rows the results come from.
---@class rille.PackedSequences
---@field batch rille.Batch
---@field sources integer[] the rows that predict the targets; a token that several sequences share is here once
---@field targets integer[]
---@field picks integer[] of each scored token, its index in those two
---@field state_rows integer[]

---@param model rille.TextModel
---@param sequences rille.ScoredSequence[]
---@param with_states? boolean which need a row for each sequence's last token too
---@return rille.PackedSequences
local function pack(model, sequences, with_states)
  local packed = { batch = Batch.new(), sources = {}, targets = {}, picks = {}, state_rows = {} }
  local index_of = {}
  for _, sequence in ipairs(sequences) do
    local ids = sequence.ids
    if #ids > model.max_length then
      errors.raise("%s has %d tokens, but the model takes at most %d", sequence.what, #ids, model.max_length)
    end
    local rows = packed.batch:add(ids, with_states and #ids or sequence.scored[1] and #ids - 1 or 0)
    for _, i in ipairs(sequence.scored) do
      local key = Batch.link(rows[i - 1], ids[i])
      if not index_of[key] then
        index_of[key] = #packed.targets
        table.insert(packed.sources, rows[i - 1])
        table.insert(packed.targets, ids[i])
      end
      table.insert(packed.picks, index_of[key])
      table.insert(packed.state_rows, rows[i - 1])
    end
    if not sequence.has_sequel then
      table.insert(packed.state_rows, rows[#ids])
    end
  end
  return packed
end

--- A scoring pass as far as the head, on one rank or on many.
---@class rille.ScoringPass
---@field packed rille.PackedSequences
---@field share rille.BatchShare
---@field hidden rille.Tensor the final state of each of this rank's rows
---@field head rille.Head
---@field temperature number

---@param model rille.TextModel
---@param packed rille.PackedSequences
---@param options rille.ScoringOptions
---@return rille.ScoringPass
local function run_blocks(model, packed, options)
  local pass = model._pass
  local is_policy = options.adapter ~= false and options.adapter ~= "initial" -- which made the kept activations
  local share = pass:split_batch(packed.batch, is_policy and options.activations or nil)
  local hidden
  if share.rows then
    hidden = blocks.hidden(pass, share.rows, {
      recompute = options.recompute,
      adapter = options.adapter,
      attention = share.attention,
      products = share.products,
    })
  else
    hidden = create.zeros({ 0, pass.network.hidden_size }, { dtype = model.dtype, device = model.device })
  end
  local temperature = sampling.settings({ temperature = options.temperature }, "logprobs").scoring_temperature
  return { packed = packed, share = share, hidden = hidden, head = pass.network.head, temperature = temperature }
end

--- Has `read` turn the states from which tokens are predicted into results, and gives each for all the scored tokens.
---@param pass rille.ScoringPass
---@param labels integer[] one for each of the packed sources; `read` gets those of this rank's
---@param read fun(states: rille.Tensor, labels: integer[], rows: integer[]): rille.Tensor[]
---@return rille.Tensor ...
local function per_token(pass, labels, read)
  local rows, own_labels, gather = pass.share.select(pass.packed.sources, labels)
  return unpack(tables.map(read(pass.hidden:index_select(1, rows), own_labels, rows), function(result)
    return gather(result):index_select(1, pass.packed.picks)
  end))
end

--- What `read` makes of the states before each scored token and after each sequence; by default, those themselves.
---@param pass rille.ScoringPass
---@param read? fun(states: rille.Tensor): rille.Tensor
---@return rille.Tensor
local function per_state(pass, read)
  local rows, _, gather = pass.share.select(pass.packed.state_rows)
  local states = pass.hidden:index_select(1, rows)
  return gather(read and read(states) or states)
end

---@param options any
---@param call string for messages
---@return rille.ScoringOptions
local function checked_options(options, call)
  options = check.options(options, { "temperature", "recompute", "activations", "adapter", "states", "top1" }, call)
  if options.activations ~= nil and getmetatable(options.activations) ~= Activations then
    errors.raise("the option activations must be an engine's, got %s", check.describe(options.activations))
  elseif options.adapter ~= nil and options.adapter ~= "initial" and type(options.adapter) ~= "boolean" then
    errors.raise('%s: adapter must be true, false or "initial", got %s', call, check.describe(options.adapter))
  end
  if type(options.recompute) == "number" then
    check.number(options.recompute, call .. ": recompute", 0)
  end
  return options
end

--- Runs the blocks and then `finish`, while no optimizer changes the weights, and frees all but its results.
---@param model rille.TextModel
---@param packed rille.PackedSequences
---@param options rille.ScoringOptions
---@param finish fun(pass: rille.ScoringPass): ...
---@return any ...
local function forward(model, packed, options, finish)
  return model._lock:read(scope, function()
    return finish(run_blocks(model, packed, options))
  end)
end

---@param model rille.Model
---@param sequences rille.ScoredSequence[]
---@param options any
---@param call string for messages
---@return rille.Tensor logprobs
---@return rille.Tensor entropy
---@return rille.Tensor? states
---@return rille.Tensor? is_top1
function scoring.logprobs(model, sequences, options, call)
  options = checked_options(options, call)
  return forward(model, pack(model, sequences, options.states), options, function(pass)
    local logprobs, entropy, is_top1 = per_token(pass, pass.packed.targets, function(states, targets, rows)
      local kept = pass.share.draws and pass.share.draws(rows, targets, pass.temperature)
      local results = { pass.head:logprobs(states, targets, pass.temperature, kept) }
      return options.top1 and results or { results[1], results[2] }
    end)
    local results = { logprobs, entropy, options.states and per_state(pass) or nil, is_top1 }
    return unpack(results, 1, is_top1 and 4 or options.states and 3 or 2)
  end)
end

---@param model rille.Model
---@param sequences rille.ScoredSequence[]
---@param options any
---@param call string for messages
---@return rille.Tensor
function scoring.states(model, sequences, options, call)
  return forward(model, pack(model, sequences, true), checked_options(options, call), per_state)
end

---@param model rille.Model
---@param sequences rille.ScoredSequence[]
---@param options any
---@param call string for messages
---@return rille.Tensor
function scoring.logits(model, sequences, options, call)
  options = checked_options(options, call)
  return forward(model, pack(model, sequences), options, function(pass)
    return per_token(pass, pass.packed.targets, function(states)
      return { pass.head:logits(states) }
    end)
  end)
end

--- The teacher's states at the packed sources, and a spare one for a rank that has no source.
---@param pass rille.ScoringPass
---@return rille.Tensor
local function source_states(pass)
  local spare = create.zeros({ 1, pass.hidden:size(2) }, { dtype = pass.hidden._dtype, device = pass.hidden._device })
  return tensors.cat({ pass.hidden:index_select(1, pass.packed.sources), spare })
end

---@param model rille.Model
---@param sequences rille.ScoredSequence[]
---@param teacher { model: rille.Model, beta: number }
---@param options any
---@param call string for messages
---@return rille.Tensor divergence
---@return rille.Tensor kl
function scoring.divergence(model, sequences, teacher, options, call)
  options = checked_options(options, call)
  return scope(function()
    local packed = errors.at("the teacher " .. teacher.model._name, pack, teacher.model, sequences)
    local known = autograd.no_grad(forward, teacher.model, packed, {}, source_states)
    local places = {}
    for i = 1, #packed.sources do
      places[i] = i - 1
    end
    return forward(model, pack(model, sequences), options, function(pass)
      return per_token(pass, places, function(states, own_places)
        local head, targets = teacher.model._network.head, known:index_select(1, own_places)
        return { pass.head:divergence(states, head, targets, teacher.beta, pass.temperature) }
      end)
    end)
  end)
end

---@param model rille.RewardModel
---@param sequences rille.ScoredSequence[] in which no token is scored
---@param options any
---@param call string for messages
---@return rille.Tensor
function scoring.scores(model, sequences, options, call)
  options = checked_options(options, call)
  return forward(model, pack(model, sequences, true), options, function(pass)
    return per_state(pass, function(states)
      return pass.head:logits(states):reshape({ states:size(1) })
    end)
  end)
end

return scoring
