--- Log-probs and hidden states of given tokens: the pass that training differentiates.
local Activations = require("rille.models.activations")
local Batch = require("rille.models.batch")
local blocks = require("rille.models.blocks")
local check = require("rille.base.check")
local create = require("rille.tensor.create")
local errors = require("rille.base.errors")
local sampling = require("rille.nn.ops.sampling")
local scope = require("rille.tensor.scope")
local tables = require("rille.base.tables")

local scoring = {}

---@class rille.ScoringOptions
---@field temperature? number 1 by default, and when it is 0
---@field recompute? boolean|number gradient checkpointing: backward computes all blocks again, or this share of them
---@field activations? rille.Activations an engine's, from which to take what it has computed already
---@field adapter? rille.AdapterChoice false switches LoRA off for this call; "initial" gives the model as loaded
---@field states? boolean also give the hidden states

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

--- A completion as a sequence, or as several.
---@param prompt integer[]
---@param completion integer[]
---@param inserts rille.Inserts
---@param what string
---@return rille.ScoredSequence[]
local function join(prompt, completion, inserts, what)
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

---@param model rille.Model
---@param prompt any
---@param what string
local function check_prompt(model, prompt, what)
  model:_check_ids(prompt, what .. ": the prompt")
  if #prompt == 0 then
    errors.raise("%s: the prompt is empty", what)
  end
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
      tables.extend(list, join(prompt, completion, inserts, what .. ": the prompt with completion " .. c))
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

---@param model rille.Model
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

--- The scoring pass, on one rank or on many.
---@param model rille.Model
---@param sequences rille.ScoredSequence[]
---@param options rille.ScoringOptions
---@param wanted { logprobs: boolean?, states: boolean? }
---@return rille.Tensor ... of these, what is wanted: the log-probs and the entropies, and the states
local function forward(model, sequences, options, wanted)
  local pass = model._pass
  local packed = pack(model, sequences, wanted.states)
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
  local results = {}
  if wanted.logprobs then
    local rows, targets, gather = share.select(packed.sources, packed.targets)
    if rows[1] then
      local temperature = sampling.settings({ temperature = options.temperature }, "logprobs").scoring_temperature
      local kept = share.draws and share.draws(rows, targets, temperature)
      local logprobs, entropy = pass.network.head:logprobs(hidden:index_select(1, rows), targets, temperature, kept)
      results = { gather(logprobs):index_select(1, packed.picks), gather(entropy):index_select(1, packed.picks) }
    else
      results = { create.zeros({ 0 }, { device = model.device }), create.zeros({ 0 }, { device = model.device }) }
    end
  end
  if wanted.states then
    local rows, _, gather = share.select(packed.state_rows)
    table.insert(results, gather(hidden:index_select(1, rows)))
  end
  return unpack(results)
end

---@param options any
---@param call string for messages
---@return rille.ScoringOptions
local function checked_options(options, call)
  options = check.options(options, { "temperature", "recompute", "activations", "adapter", "states" }, call)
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

---@param model rille.Model
---@param sequences rille.ScoredSequence[]
---@param options any
---@param call string for messages
---@return rille.Tensor logprobs
---@return rille.Tensor entropy
---@return rille.Tensor? states
function scoring.logprobs(model, sequences, options, call)
  options = checked_options(options, call)
  return model._lock:read(scope, forward, model, sequences, options, { logprobs = true, states = options.states })
end

---@param model rille.Model
---@param sequences rille.ScoredSequence[]
---@param options any
---@param call string for messages
---@return rille.Tensor
function scoring.states(model, sequences, options, call)
  return model._lock:read(scope, forward, model, sequences, checked_options(options, call), { states = true })
end

return scoring
