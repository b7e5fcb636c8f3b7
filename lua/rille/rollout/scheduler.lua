--- Continuous batching: decides what goes into each pass through the model, and where the cache keeps it.
--- A group is admitted only when its longest possible completions fit, so nothing is ever evicted.
local Batch = require("rille.models.batch")
local Pages = require("rille.rollout.pages")

--- One prompt with its samples.
---@class rille.Request
---@field prompt integer[]
---@field sequences rille.Sequence[]
---@field max_new_tokens integer
---@field abandoned? boolean nobody waits for it any more
---@field pages? integer[] the prompt's, which its sequences share
---@field unfinished? integer

---@class rille.Sequence
---@field request rille.Request
---@field tokens integer[]
---@field finish? "stop"|"length"
---@field slots? integer[] of the prompt and of each token that has been fed back
---@field pages? integer[]

--- One pass: every running sequence takes its next token from the logits of one row.
---@class rille.Plan
---@field batch rille.Batch
---@field slots integer[] where each row's keys and values go
---@field sequences rille.Sequence[]
---@field rows integer[] of each sequence
---@field prefilled integer rows that belong to prompts

---@class rille.SchedulerLimits
---@field max_sequences integer
---@field cache_tokens integer
---@field prefill_tokens integer per pass

---@class rille.Scheduler
---@field pages rille.Pages
---@field package limits rille.SchedulerLimits
---@field package waiting table<integer, rille.Request>
---@field package first_waiting integer
---@field package last_waiting integer
---@field package running rille.Sequence[]
---@field package reserved integer pages
local Scheduler = {}
Scheduler.__index = Scheduler

---@param limits rille.SchedulerLimits
---@return rille.Scheduler
function Scheduler.new(limits)
  local fields = { waiting = {}, first_waiting = 1, last_waiting = 0, running = {}, reserved = 0 }
  fields.limits, fields.pages = limits, Pages.new()
  return setmetatable(fields, Scheduler)
end

---@param request rille.Request
function Scheduler:submit(request)
  self.last_waiting = self.last_waiting + 1
  self.waiting[self.last_waiting] = request
end

--- The last token is never fed back, so it needs no slot.
---@param request rille.Request
---@return integer
local function pages_per_sequence(request)
  return Pages.needed(request.max_new_tokens - 1)
end

--- Frees the room of the sequences that have ended.
function Scheduler:retire()
  local running = {}
  for _, sequence in ipairs(self.running) do
    local request = sequence.request
    if sequence.finish or request.abandoned then
      self.pages:release(sequence.pages)
      self.reserved, request.unfinished = self.reserved - pages_per_sequence(request), request.unfinished - 1
      sequence.slots, sequence.pages = nil, nil
      if request.unfinished == 0 then
        self.pages:release(request.pages)
        self.reserved = self.reserved - Pages.needed(#request.prompt)
      end
    else
      running[#running + 1] = sequence
    end
  end
  self.running = running
end

--- Takes waiting requests, in order, while they fit. An idle engine takes one whatever its size.
---@return rille.Request[]
function Scheduler:admit()
  local admitted, sequences, tokens, limits = {}, #self.running, 0, self.limits
  while self.waiting[self.first_waiting] do
    local request = self.waiting[self.first_waiting]
    local pages = Pages.needed(#request.prompt) + #request.sequences * pages_per_sequence(request)
    local fits = sequences + #request.sequences <= limits.max_sequences
      and (self.reserved + pages) * Pages.SIZE <= limits.cache_tokens
      and (tokens == 0 or tokens + #request.prompt <= limits.prefill_tokens)
    if not request.abandoned then
      if not fits and sequences > 0 then
        break
      end
      admitted[#admitted + 1], self.reserved = request, self.reserved + pages
      sequences, tokens = sequences + #request.sequences, tokens + #request.prompt
    end
    self.waiting[self.first_waiting], self.first_waiting = nil, self.first_waiting + 1
  end
  return admitted
end

--- Puts the prompts into the plan's first rows, once each, and starts their sequences.
---@param plan rille.Plan
---@param requests rille.Request[]
function Scheduler:plan_prefill(plan, requests)
  for _, request in ipairs(requests) do
    local keys = plan.batch:add(request.prompt, #request.prompt)
    for row = #plan.slots, #plan.batch.ids - 1 do
      plan.slots[row + 1] = row % Pages.SIZE == 0 and self.pages:take() * Pages.SIZE or plan.slots[row] + 1
    end
    local last_row = keys[#keys]
    request.pages, request.unfinished = {}, #request.sequences
    for i, row in ipairs(keys) do
      keys[i] = plan.slots[row + 1] -- the batch reads this same list, so it now attends to the cache
      local page = math.floor(keys[i] / Pages.SIZE)
      if page ~= request.pages[#request.pages] then
        self.pages:hold(request.pages, page)
      end
    end
    for _, sequence in ipairs(request.sequences) do
      sequence.slots, sequence.pages = table.move(keys, 1, #keys, 1, {}), {}
      table.insert(plan.sequences, sequence)
      table.insert(plan.rows, last_row)
    end
  end
  plan.prefilled = #plan.slots
end

--- Feeds a running sequence's newest token back.
---@param plan rille.Plan
---@param sequence rille.Sequence
function Scheduler:plan_decode(plan, sequence)
  local slots = assert(sequence.slots)
  local slot = slots[#slots] + 1
  if (#sequence.tokens - 1) % Pages.SIZE == 0 then
    local page = self.pages:take()
    self.pages:hold(sequence.pages, page)
    slot = page * Pages.SIZE
  end
  table.insert(slots, slot)
  table.insert(plan.slots, slot)
  table.insert(plan.sequences, sequence)
  table.insert(plan.rows, plan.batch:add_continuation(sequence.tokens[#sequence.tokens], slots))
end

--- The next pass, or nil when there is nothing left to do. The caller adds one token to each of its sequences.
---@return rille.Plan?
function Scheduler:plan()
  self:retire()
  local plan = { batch = Batch.new(), slots = {}, sequences = {}, rows = {}, prefilled = 0 }
  self:plan_prefill(plan, self:admit())
  for _, sequence in ipairs(self.running) do
    self:plan_decode(plan, sequence)
  end
  self.running = plan.sequences
  return plan.sequences[1] and plan or nil
end

return Scheduler
