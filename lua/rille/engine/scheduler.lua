--- Continuous batching: decides what goes into each pass through the model, and where the KV cache keeps it.
--- A request is admitted only when its longest possible completions fit, so lack of room never causes preemption.
local Batch = require("rille.models.batch")
local Pages = require("rille.engine.pages")
local StateSlots = require("rille.engine.state_slots")
local WindowPages = require("rille.engine.window_pages")
local tables = require("rille.base.tables")

--- One pass: every running sequence takes its next token from the logits of one row.
---@class rille.Plan
---@field batch rille.Batch
---@field slots integer[] where each row's keys and values go
---@field sequences rille.Sequence[]
---@field rows integer[] of each sequence
---@field prefilled integer rows that belong to prompts
---@field windows? rille.WindowPages which knows where sliding layers have those slots
---@field branches? rille.Branch[] if the model has states

---@class rille.SchedulerLimits
---@field max_sequences integer
---@field cache_tokens integer
---@field prefill_tokens integer per pass
---@field window? integer the longest of the model's sliding windows
---@field slot_tokens? rille.ByPool how many of `cache_tokens` a slot counts as; by default, 1 in the full cache

---@class rille.Scheduler
---@field pages rille.Pages
---@field windows? rille.WindowPages
---@field states? rille.StateSlots
---@field package limits rille.SchedulerLimits
---@field package waiting table<integer, rille.Sequence> a queue, in which those of one request are adjacent
---@field package first_waiting integer
---@field package last_waiting integer
---@field package running rille.Sequence[]
---@field package reserved_pages integer that the running sequences may still take
---@field package idle table<rille.PageTable, integer> of episodes between turns, numbered in the order they came
---@field package idle_count integer the latest of those numbers
local Scheduler = { MAX_SEQUENCES = 256, PREFILL_TOKENS = 2048 } -- the limits by default
Scheduler.__index = Scheduler

---@param limits rille.SchedulerLimits
---@return rille.Scheduler
function Scheduler.new(limits)
  local fields = { waiting = {}, first_waiting = 1, last_waiting = 0, running = {}, idle = {}, idle_count = 0 }
  fields.limits = limits
  fields.pages = Pages.new()
  fields.windows = limits.window and WindowPages.new(limits.window)
  if limits.slot_tokens and limits.slot_tokens.state > 0 then
    fields.states = StateSlots.new()
  end
  fields.reserved_pages = 0
  return setmetatable(fields, Scheduler)
end

--- How many slots the cache must have.
---@return rille.ByPool
function Scheduler:slots_made()
  return {
    full = self.pages.made * Pages.SIZE,
    window = self.windows and self.windows.pages.made * Pages.SIZE or 0,
    state = self.states and self.states.pages.made or 0,
  }
end

---@param sequence rille.Sequence
function Scheduler:submit(sequence)
  self.last_waiting = self.last_waiting + 1
  self.waiting[self.last_waiting] = sequence
end

---@param page_table rille.PageTable
function Scheduler:release(page_table)
  self.pages:release(page_table)
  if self.windows then
    self.windows:release(page_table)
  end
  if self.states then
    self.states:release(page_table)
  end
  self.idle[page_table] = nil
end

--- Between passes: frees the pages of the sequences that have ended, or keeps them for an episode's next turn.
function Scheduler:retire()
  if self.states then
    self.states:end_pass()
  end
  local running = {}
  for _, sequence in ipairs(self.running) do
    if not sequence.finish then
      running[#running + 1] = sequence
    else
      self.reserved_pages = self.reserved_pages - sequence.reserved_pages
      if sequence.page_table.has_next_turn and sequence.finish ~= "cancelled" then
        self.idle_count = self.idle_count + 1
        self.idle[sequence.page_table] = self.idle_count
      else
        self:release(sequence.page_table)
      end
    end
  end
  self.running = running
end

--- Preemption by recomputation, for when the weights have changed: it empties the cache, and the running sequences are
--- first in line to be prefilled again.
function Scheduler:preempt_all()
  self:retire()
  for page_table in pairs(self.idle) do
    self:release(page_table)
  end
  for i = #self.running, 1, -1 do
    self:release(self.running[i].page_table)
    self.first_waiting = self.first_waiting - 1
    self.waiting[self.first_waiting] = self.running[i]
  end
  self.running = {}
  self.reserved_pages = 0
end

--- Ends every sequence, for when a pass has failed.
---@param failure any
function Scheduler:fail_all(failure)
  self:preempt_all()
  for i = self.first_waiting, self.last_waiting do
    self.waiting[i]:cancel(failure)
    self.waiting[i] = nil
  end
  self.first_waiting = self.last_waiting + 1
end

--- The last token is never fed back, so it needs no slot.
---@param sequence rille.Sequence
---@return integer
local function pages_to_come(sequence)
  return Pages.needed(sequence.request.max_new_tokens - #sequence.tokens - 1)
end

--- Evicts the episode that went idle last, which is likely the last to be wanted.
---@param spared rille.PageTable
---@return boolean evicted
function Scheduler:evict(spared)
  local latest
  for page_table, number in pairs(self.idle) do
    if page_table ~= spared and number > (self.idle[latest] or 0) then
      latest = page_table
    end
  end
  if latest then
    self:release(latest)
  end
  return latest ~= nil
end

--- The most that the cache may come to hold if these sequences join the plan, in units of `cache_tokens`.
---@param plan rille.Plan
---@param sequences rille.Sequence[]
---@param rows integer that they add to it
---@return number
function Scheduler:tokens_with(plan, sequences, rows)
  local worth = self.limits.slot_tokens or { full = 1 }
  local count = #self.running + #plan.sequences + #sequences
  local to_come = self.reserved_pages
  for _, sequence in ipairs(sequences) do
    to_come = to_come + pages_to_come(sequence)
  end
  local tokens = (self.pages.used + Pages.needed(rows) + to_come) * Pages.SIZE * worth.full
  if self.windows then
    to_come = math.min(to_come, count * Pages.needed(WindowPages.most_tokens(self.limits.window)))
    tokens = tokens + (self.windows.pages.used + Pages.needed(rows) + to_come) * Pages.SIZE * worth.window
  end
  if self.states then
    local held = math.max(self.states.pages.used, #self.running)
    tokens = tokens + (held + #plan.sequences + #sequences + 1) * worth.state
  end
  return tokens
end

--- Whether a request's unfinished sequences can join the plan, once idle episodes have given way. An empty engine takes
--- a request whatever its size.
---@param plan rille.Plan
---@param sequences rille.Sequence[]
---@return boolean
function Scheduler:make_room(plan, sequences)
  local first, limits = sequences[1], self.limits
  local rows = #first.request.prompt - #first.page_table.slots
  for _, sequence in ipairs(sequences) do
    rows = rows + #sequence.tokens
  end
  local others = #self.running + #plan.sequences
  local is_too_long = #plan.slots > 0 and #plan.slots + rows > limits.prefill_tokens
  if others > 0 and (is_too_long or others + #sequences > limits.max_sequences) then
    return false
  end
  while self:tokens_with(plan, sequences, rows) > limits.cache_tokens do
    if not self:evict(first.page_table) then
      return others == 0
    end
  end
  return true
end

--- Notes that a sequence draws from this row, the last of those that it has added to the plan and its page table.
---@param plan rille.Plan
---@param sequence rille.Sequence
---@param row integer
---@param cached integer of its tokens, before those
function Scheduler:add_draw(plan, sequence, row, cached)
  table.insert(plan.sequences, sequence)
  table.insert(plan.rows, row)
  if self.windows then
    self.windows:advance(sequence.page_table, cached)
  end
  if self.states then
    self.states:advance(sequence.page_table, plan.batch, row)
  end
end

--- Starts a sequence, with rows for what the cache lacks of it. Prefix caching has two forms: those that start from
--- nothing in one pass share the rows and pages of their common prefixes, and an episode's turn finds the earlier ones.
---@param plan rille.Plan
---@param sequence rille.Sequence
function Scheduler:plan_prefill(plan, sequence)
  local ids = tables.extend(tables.extend({}, sequence.request.prompt), sequence.tokens)
  local page_table = sequence.page_table
  local cached = #page_table.slots
  local keys = cached == 0 and plan.batch:add(ids, #ids) or plan.batch:add_rest(ids, page_table.slots)
  for row = #plan.slots, #plan.batch.ids - 1 do -- the new rows get the slots that follow the others'
    plan.slots[row + 1] = row % Pages.SIZE == 0 and self.pages:take() * Pages.SIZE or plan.slots[row] + 1
  end
  local last_row = keys[#keys]
  for i = cached + 1, #keys do
    keys[i] = plan.slots[keys[i] + 1] -- the batch reads this same list, so it now attends to the cache
    self.pages:hold(page_table, math.floor(keys[i] / Pages.SIZE))
  end
  page_table.slots = keys
  self:add_draw(plan, sequence, last_row, cached)
  self.idle[page_table] = nil
  sequence.free_slots = 0
  sequence.reserved_pages = pages_to_come(sequence)
  self.reserved_pages = self.reserved_pages + sequence.reserved_pages
end

--- Takes waiting requests, in order, while they fit. A request's sequences start together, to share its prompt.
---@param plan rille.Plan
function Scheduler:admit(plan)
  local waiting = self.waiting
  while waiting[self.first_waiting] do
    local request, after, unfinished = waiting[self.first_waiting].request, self.first_waiting, {}
    while waiting[after] and waiting[after].request == request do
      if not waiting[after].finish then
        table.insert(unfinished, waiting[after])
      end
      after = after + 1
    end
    if unfinished[1] and not self:make_room(plan, unfinished) then
      return
    end
    for _, sequence in ipairs(unfinished) do
      self:plan_prefill(plan, sequence)
    end
    for i = self.first_waiting, after - 1 do
      waiting[i] = nil
    end
    self.first_waiting = after
  end
end

--- Feeds a running sequence's newest token back.
---@param plan rille.Plan
---@param sequence rille.Sequence
function Scheduler:plan_decode(plan, sequence)
  local slots = sequence.page_table.slots
  local slot = slots[#slots] + 1
  if sequence.free_slots == 0 then
    local page = self.pages:take()
    self.pages:hold(sequence.page_table, page)
    slot = page * Pages.SIZE
    sequence.free_slots = Pages.SIZE
    sequence.reserved_pages = sequence.reserved_pages - 1
    self.reserved_pages = self.reserved_pages - 1
  end
  sequence.free_slots = sequence.free_slots - 1
  table.insert(slots, slot)
  table.insert(plan.slots, slot)
  self:add_draw(plan, sequence, plan.batch:add_continuation(sequence.tokens[#sequence.tokens], slots), #slots - 1)
end

--- The next pass, or nil when there is nothing left to do. The caller adds one token to each of its sequences.
---@return rille.Plan?
function Scheduler:plan()
  self:retire()
  local plan = { batch = Batch.new(), slots = {}, sequences = {}, rows = {}, prefilled = 0, windows = self.windows }
  self:admit(plan)
  plan.prefilled = #plan.slots
  for _, sequence in ipairs(self.running) do
    self:plan_decode(plan, sequence)
  end
  plan.branches = self.states and self.states:branches_of(plan.batch)
  self.running = plan.sequences
  return plan.sequences[1] and plan or nil
end

return Scheduler
