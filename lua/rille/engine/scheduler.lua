--- Continuous batching: decides what goes into each pass through the model. Sequences start in the order in which they
--- came, long prompts go in chunks (chunked prefill), and when the cache is full the newest sequence is preempted.
local Batch = require("rille.models.batch")
local CacheManager = require("rille.engine.cache_manager")
local Pages = require("rille.engine.pages")
local PrefixCache = require("rille.engine.prefix_cache")
local tables = require("rille.base.tables")

--- One pass. A sequence whose tokens are then all cached draws its next from the logits of one row.
---@class rille.Plan
---@field batch rille.Batch
---@field slots integer[] where each row's keys and values go
---@field sequences rille.Sequence[] that draw
---@field rows integer[] of each of those
---@field prefilled integer rows that belong to prompts
---@field windows? rille.WindowPages which knows where sliding layers have those slots
---@field branches? rille.Branch[] if the model has states

---@class rille.SchedulerLimits
---@field max_sequences integer
---@field cache_tokens integer
---@field prefill_tokens integer per pass
---@field keep_prefixes? boolean the cache grows to its limit before it evicts a prefix
---@field window? integer the longest of the model's sliding windows
---@field slot_tokens? rille.ByPool how many of `cache_tokens` a slot counts as; by default, 1 in the full cache

---@class rille.Scheduler
---@field cache rille.CacheManager
---@field prefixes rille.PrefixCache
---@field preemptions integer so far, for lack of room
---@field limits rille.SchedulerLimits
---@field package waiting table<integer, rille.Sequence> a queue
---@field package first_waiting integer
---@field package last_waiting integer
---@field package running rille.Sequence[] the oldest first
---@field package prefilled rille.Sequence[] in the last pass
---@field package idle table<rille.PageTable, integer> of episodes between turns, numbered in the order they came
---@field package idle_count integer the latest of those numbers
local Scheduler = { MAX_SEQUENCES = 256, PREFILL_TOKENS = 2048 } -- the limits by default
Scheduler.__index = Scheduler

--- A sequence starts only if all that run have room for this many more tokens, or it would soon be preempted again.
local HEADROOM = 64

--- A shorter prefix is not worth a pass of its own, to have it cached.
local LEAST_PAUSE = 64

---@param self rille.Scheduler
local function start_cache(self)
  local limits = self.limits
  self.cache = CacheManager.new(limits, function(pool)
    local may_grow = limits.keep_prefixes and self.cache:tokens_after_growth(pool) <= limits.cache_tokens
    return not may_grow and self.prefixes:evict()
  end)
  self.prefixes = PrefixCache.new(self.cache)
end

---@param limits rille.SchedulerLimits
---@return rille.Scheduler
function Scheduler.new(limits)
  local self = setmetatable({ limits = limits, waiting = {}, first_waiting = 1, last_waiting = 0 }, Scheduler)
  self.running, self.prefilled, self.idle = {}, {}, {}
  self.idle_count, self.preemptions = 0, 0
  start_cache(self)
  return self
end

---@param sequence rille.Sequence
function Scheduler:submit(sequence)
  self.last_waiting = self.last_waiting + 1
  self.waiting[self.last_waiting] = sequence
end

--- Drops from the queue those that were cancelled, and counts the others.
---@return integer
function Scheduler:count_waiting()
  local waiting = {}
  for i = self.first_waiting, self.last_waiting do
    if not self.waiting[i].finish then
      table.insert(waiting, self.waiting[i])
    end
  end
  self.waiting, self.first_waiting, self.last_waiting = waiting, 1, #waiting
  return #waiting
end

---@param page_table rille.PageTable
function Scheduler:release(page_table)
  self.cache:release(page_table)
  self.idle[page_table] = nil
end

--- Between passes: offers what was computed to the prefix cache, and lets go of the sequences that have ended. An
--- episode keeps its pages for its next turn.
function Scheduler:retire()
  if self.cache.states then
    self.cache.states:end_pass()
  end
  for _, sequence in ipairs(self.prefilled) do
    self.prefixes:add(sequence.page_table, sequence.ids)
  end
  self.prefilled = {}
  local running = {}
  for _, sequence in ipairs(self.running) do
    local page_table = sequence.page_table
    if not sequence.finish then
      running[#running + 1] = sequence
    else
      self.prefixes:add(page_table, sequence.ids)
      if page_table.has_next_turn and sequence.finish ~= "cancelled" then
        self.idle_count = self.idle_count + 1
        self.idle[page_table] = self.idle_count
      else
        self:release(page_table)
      end
    end
  end
  self.running = running
end

--- Preemption by recomputation: the newest sequence is first in line to be prefilled again, as far as the prefix cache
--- has lost it by then.
---@param self rille.Scheduler
local function preempt(self)
  local sequence = table.remove(self.running)
  self.prefixes:add(sequence.page_table, sequence.ids)
  self:release(sequence.page_table)
  self.first_waiting = self.first_waiting - 1
  self.waiting[self.first_waiting] = sequence
end

--- Empties the cache, for when the weights have changed.
function Scheduler:preempt_all()
  self:retire()
  for page_table in pairs(self.idle) do
    self:release(page_table)
  end
  while self.running[1] do
    preempt(self)
  end
  self.prefixes:clear()
end

--- Ends every sequence, for when a pass has failed. The cache starts anew, since its growth may be what failed.
---@param failure any
function Scheduler:fail_all(failure)
  self:preempt_all()
  for i = self.first_waiting, self.last_waiting do
    self.waiting[i]:cancel(failure)
    self.waiting[i] = nil
  end
  self.first_waiting = self.last_waiting + 1
  start_cache(self)
end

--- What a sequence adds to the cache until it has drawn so many more tokens. Its last token is never fed back.
---@param self rille.Scheduler
---@param sequence rille.Sequence
---@param draws integer
---@return number
local function growth(self, sequence, draws)
  local fed_back = math.min(draws, sequence.request.max_new_tokens - sequence.generated) - 1
  local pages
  if sequence.is_decoding then
    pages = Pages.needed(math.max(0, 1 + fed_back - sequence.free_slots))
  else
    pages = Pages.needed(sequence.length - #sequence.page_table.slots) + Pages.needed(fed_back)
  end
  return self.cache:cost_of_growth(sequence.page_table, pages)
end

---@param self rille.Scheduler
---@param draws integer
---@return number
local function growth_of_running(self, draws)
  local tokens = 0
  for _, sequence in ipairs(self.running) do
    tokens = tokens + growth(self, sequence, draws)
  end
  return tokens
end

--- Whether the cache can take this much more, once idle episodes have given way. The one that went idle last goes
--- first, since it is likely the last to be wanted.
---@param self rille.Scheduler
---@param tokens number
---@param spared? rille.PageTable
---@return boolean
local function make_room(self, tokens, spared)
  while self.cache:pinned_tokens() + tokens > self.limits.cache_tokens do
    local latest
    for page_table, number in pairs(self.idle) do
      if page_table ~= spared and number > (self.idle[latest] or 0) then
        latest = page_table
      end
    end
    if not latest then
      return false
    end
    self:release(latest)
  end
  return true
end

--- Adds what the cache lacks of a sequence, as far as the pass has room. Sequences that go on from the same tokens
--- share the rows and pages of what they then have in common.
---@param self rille.Scheduler
---@param plan rille.Plan
---@param sequence rille.Sequence
---@param length integer at which it stops at the latest
---@return boolean is_whole
local function plan_prefill(self, plan, sequence, length)
  local page_table, slots = sequence.page_table, sequence.page_table.slots
  local cached = #slots
  plan.batch:add_rest(sequence.ids, length, slots, self.limits.prefill_tokens)
  if #slots == cached then
    return false
  end
  for row = #plan.slots, #plan.batch.ids - 1 do -- the new rows get the slots that follow the others'
    plan.slots[row + 1] = row % Pages.SIZE == 0 and self.cache.pages:take() * Pages.SIZE or plan.slots[row] + 1
  end
  local last_row = slots[#slots]
  for i = cached + 1, #slots do
    slots[i] = plan.slots[slots[i] + 1] -- the batch reads this same list, so it now attends to the cache
  end
  self.cache:advance(page_table, cached, plan.batch, last_row)
  table.insert(self.prefilled, sequence)
  if #slots < #sequence.ids then
    return false
  end
  table.insert(plan.sequences, sequence)
  table.insert(plan.rows, last_row)
  return true
end

--- Starts a waiting sequence if the cache has room, or if it is alone.
---@param self rille.Scheduler
---@param sequence rille.Sequence
---@param promised number of the cache, to those that run
---@return integer? length of its first chunk at most; nil if it must wait
local function start(self, sequence, promised)
  if not sequence.ids[1] then -- not sooner, since the queue may be long
    tables.extend(sequence.ids, sequence.request.prompt)
  end
  local page_table, length = sequence.page_table, #sequence.ids
  sequence.is_decoding = false
  if not page_table.slots[1] then
    local common = self.prefixes:fill(page_table, sequence.ids)
    if common - #page_table.slots >= LEAST_PAUSE then
      length = common -- prompts fork here, so a chunk ends here and leaves an entry for the next
    end
  end
  if not make_room(self, promised + growth(self, sequence, HEADROOM), page_table) and self.running[1] then
    if not self.idle[page_table] then
      self:release(page_table)
    end
    return nil
  end
  sequence.cached_tokens = sequence.cached_tokens or #page_table.slots
  self.idle[page_table] = nil
  table.insert(self.running, sequence)
  return length
end

--- Takes waiting sequences in order, until one does not fit whole into the pass.
---@param self rille.Scheduler
---@param plan rille.Plan
---@param promised number of the cache, to those that run
local function admit(self, plan, promised)
  local is_whole = true
  while is_whole and self.waiting[self.first_waiting] and #self.running < self.limits.max_sequences do
    local sequence = self.waiting[self.first_waiting]
    if not sequence.finish then
      local length = start(self, sequence, promised)
      if not length then
        return
      end
      is_whole = plan_prefill(self, plan, sequence, length)
      promised = promised + growth(self, sequence, HEADROOM)
    end
    self.waiting[self.first_waiting] = nil
    self.first_waiting = self.first_waiting + 1
  end
end

--- Feeds a sequence's newest token back.
---@param self rille.Scheduler
---@param plan rille.Plan
---@param sequence rille.Sequence
local function plan_decode(self, plan, sequence)
  local slots, length = sequence.page_table.slots, sequence.length
  local slot = slots[length - 1] + 1
  if sequence.free_slots == 0 then
    slot = self.cache.pages:take() * Pages.SIZE
    sequence.free_slots = Pages.SIZE
  end
  sequence.free_slots = sequence.free_slots - 1
  slots[length] = slot
  table.insert(plan.slots, slot)
  local row = plan.batch:add_continuation(sequence.ids[length], slots, length)
  self.cache:advance(sequence.page_table, length - 1, plan.batch, row)
  table.insert(plan.sequences, sequence)
  table.insert(plan.rows, row)
end

--- The next pass, or nil when there is nothing left to do. The caller adds one token to each of its sequences.
---@return rille.Plan?
function Scheduler:plan()
  self:retire()
  while not make_room(self, growth_of_running(self, 1)) and self.running[2] do
    preempt(self)
    self.preemptions = self.preemptions + 1
  end
  local plan = { batch = Batch.new(), slots = {}, sequences = {}, rows = {}, windows = self.cache.windows }
  local decoding, may_admit = {}, self.waiting[self.first_waiting] ~= nil
  for _, sequence in ipairs(self.running) do
    if sequence.is_decoding then
      table.insert(decoding, sequence)
    elseif not plan_prefill(self, plan, sequence, #sequence.ids) then
      may_admit = false
    end
  end
  if may_admit then
    admit(self, plan, growth_of_running(self, HEADROOM))
  end
  plan.prefilled = #plan.slots
  for _, sequence in ipairs(plan.sequences) do
    sequence.is_decoding, sequence.free_slots = true, 0
  end
  for _, sequence in ipairs(decoding) do
    plan_decode(self, plan, sequence)
  end
  plan.branches = self.cache.states and self.cache.states:branches_of(plan.batch)
  return plan.slots[1] and plan or nil
end

return Scheduler
