--- Continuous batching: decides what goes into each pass through the model, and where the cache keeps it.
--- A group is admitted only when its longest possible completions fit, so a running sequence is never evicted.
local Batch = require("rille.models.batch")
local Pages = require("rille.engine.pages")
local tables = require("rille.base.tables")

--- What the cache holds of a sequence: a prefix of it, or nothing.
---@class rille.Cached
---@field slots integer[]
---@field pages integer[]
---@field parks? boolean it stays when the sequence ends, for a next turn, until the room is needed

--- One prompt with its samples.
---@class rille.Request
---@field prompt integer[]
---@field sequences rille.Sequence[]
---@field max_new_tokens integer
---@field abandoned? boolean nobody waits for it any more

---@class rille.Sequence
---@field request rille.Request
---@field tokens integer[]
---@field cached rille.Cached
---@field finish? "stop"|"length"
---@field promised? integer pages that it may still take
---@field room? integer free slots in its last page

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
---@field package promised integer pages that the running sequences may still take
---@field package parked table<rille.Cached, integer> with a number that is higher for the later ones
---@field package parkings integer
local Scheduler = { MAX_SEQUENCES = 256, PREFILL_TOKENS = 2048 } -- the limits by default
Scheduler.__index = Scheduler

---@param limits rille.SchedulerLimits
---@return rille.Scheduler
function Scheduler.new(limits)
  local fields = { waiting = {}, first_waiting = 1, last_waiting = 0, running = {}, promised = 0 }
  fields.limits, fields.pages, fields.parked, fields.parkings = limits, Pages.new(), {}, 0
  return setmetatable(fields, Scheduler)
end

---@param request rille.Request
function Scheduler:submit(request)
  self.last_waiting = self.last_waiting + 1
  self.waiting[self.last_waiting] = request
end

--- Gives up its room, if it has any.
---@param cached rille.Cached
function Scheduler:drop(cached)
  self.pages:release(cached.pages)
  cached.slots, cached.pages, self.parked[cached] = {}, {}, nil
end

--- Frees or parks the room of the sequences that have ended.
function Scheduler:retire()
  local running = {}
  for _, sequence in ipairs(self.running) do
    local cached, abandoned = sequence.cached, sequence.request.abandoned
    if not (sequence.finish or abandoned) then
      running[#running + 1] = sequence
    elseif cached.parks and not abandoned then
      self.parkings, self.promised = self.parkings + 1, self.promised - sequence.promised
      self.parked[cached] = self.parkings
    else
      self.promised = self.promised - sequence.promised
      self:drop(cached)
    end
  end
  self.running = running
end

--- Empties the cache, for when the weights have changed. The running sequences are first in line to be read again.
function Scheduler:interrupt()
  self:retire()
  for cached in pairs(self.parked) do
    self:drop(cached)
  end
  for i = #self.running, 1, -1 do
    local sequence = self.running[i]
    self:drop(sequence.cached)
    if self.waiting[self.first_waiting] ~= sequence.request then
      self.first_waiting = self.first_waiting - 1
      self.waiting[self.first_waiting] = sequence.request
    end
  end
  self.running, self.promised = {}, 0
end

--- The last token is never fed back, so it needs no slot.
---@param sequence rille.Sequence
---@return integer
local function pages_to_come(sequence)
  return Pages.needed(sequence.request.max_new_tokens - #sequence.tokens - 1)
end

--- The latest to be parked is likely the last to be wanted.
---@param spared rille.Cached
---@return boolean evicted
function Scheduler:evict(spared)
  local latest
  for cached, number in pairs(self.parked) do
    latest = cached ~= spared and number > (self.parked[latest] or 0) and cached or latest
  end
  if latest then
    self:drop(latest)
  end
  return latest ~= nil
end

--- Whether a request's unfinished sequences can join the plan, once parked ones have given way. An idle engine takes
--- a request whatever its size.
---@param plan rille.Plan
---@param sequences rille.Sequence[]
---@return boolean
function Scheduler:make_room(plan, sequences)
  local first, limits, others = sequences[1], self.limits, #self.running + #plan.sequences
  local rows, pages = #first.request.prompt - #first.cached.slots, self.promised
  for _, sequence in ipairs(sequences) do
    rows, pages = rows + #sequence.tokens, pages + pages_to_come(sequence)
  end
  local is_too_long = #plan.slots > 0 and #plan.slots + rows > limits.prefill_tokens
  if others > 0 and (is_too_long or others + #sequences > limits.max_sequences) then
    return false
  end
  while (self.pages.used + pages + Pages.needed(rows)) * Pages.SIZE > limits.cache_tokens do
    if not self:evict(first.cached) then
      return others == 0
    end
  end
  return true
end

--- Gives the batch's newest rows the slots that follow the others'.
---@param plan rille.Plan
function Scheduler:place_new_rows(plan)
  for row = #plan.slots, #plan.batch.ids - 1 do
    plan.slots[row + 1] = row % Pages.SIZE == 0 and self.pages:take() * Pages.SIZE or plan.slots[row] + 1
  end
end

--- Starts a sequence, with rows for what the cache lacks of it. Those that start from nothing share common prefixes.
---@param plan rille.Plan
---@param sequence rille.Sequence
function Scheduler:plan_prefill(plan, sequence)
  local prompt, tokens, cached = sequence.request.prompt, sequence.tokens, sequence.cached
  local ids, known = tables.extend(tables.extend({}, prompt), tokens), #cached.slots
  local keys = known == 0 and plan.batch:add(ids, #ids) or plan.batch:add_rest(ids, cached.slots)
  self:place_new_rows(plan)
  table.insert(plan.sequences, sequence)
  table.insert(plan.rows, keys[#keys])
  for i = known + 1, #keys do
    keys[i] = plan.slots[keys[i] + 1] -- the batch reads this same list, so it now attends to the cache
    local page = math.floor(keys[i] / Pages.SIZE)
    if page ~= cached.pages[#cached.pages] then
      self.pages:hold(cached.pages, page)
    end
  end
  cached.slots, self.parked[cached], sequence.room, sequence.promised = keys, nil, 0, pages_to_come(sequence)
  self.promised = self.promised + sequence.promised
end

--- Takes waiting requests, in order, while they fit.
---@param plan rille.Plan
function Scheduler:admit(plan)
  while self.waiting[self.first_waiting] do
    local request, unfinished = self.waiting[self.first_waiting], {}
    for _, sequence in ipairs(request.abandoned and {} or request.sequences) do
      unfinished[#unfinished + 1] = not sequence.finish and sequence or nil
    end
    if unfinished[1] and not self:make_room(plan, unfinished) then
      break
    end
    for _, sequence in ipairs(unfinished) do
      self:plan_prefill(plan, sequence)
    end
    self.waiting[self.first_waiting], self.first_waiting = nil, self.first_waiting + 1
  end
  plan.prefilled = #plan.slots
end

--- Feeds a running sequence's newest token back.
---@param plan rille.Plan
---@param sequence rille.Sequence
function Scheduler:plan_decode(plan, sequence)
  local slots = sequence.cached.slots
  local slot = slots[#slots] + 1
  if sequence.room == 0 then
    local page = self.pages:take()
    self.pages:hold(sequence.cached.pages, page)
    slot, sequence.room = page * Pages.SIZE, Pages.SIZE
    sequence.promised, self.promised = sequence.promised - 1, self.promised - 1
  end
  sequence.room = sequence.room - 1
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
  self:admit(plan)
  for _, sequence in ipairs(self.running) do
    self:plan_decode(plan, sequence)
  end
  self.running = plan.sequences
  return plan.sequences[1] and plan or nil
end

return Scheduler
