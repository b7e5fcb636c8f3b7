local Scheduler = require("rille.engine.scheduler")
local Sequence = require("rille.engine.sequence")
local tables = require("rille.base.tables")

local NEVER_STOPS = {
  has_ended = function()
    return false
  end,
}

local function range(first, last)
  local ids = {}
  for id = first, last do
    table.insert(ids, id)
  end
  return ids
end

local function scheduler_with(limits)
  return Scheduler.new(tables.overlay({ max_sequences = 100, cache_tokens = 1e6, prefill_tokens = 1e6 }, limits))
end

local function submit(scheduler, prompt, count, max_new_tokens)
  local request, sequences = { prompt = prompt, max_new_tokens = max_new_tokens, stopping = NEVER_STOPS }, {}
  for member = 1, count do
    sequences[member] = Sequence.new(request, member)
    scheduler:submit(sequences[member])
  end
  return sequences
end

-- Stands in for the model: its cache has in each slot the text up to that token, and each state such a text too. Every
-- row must find its own past there.
local memories = setmetatable({}, { __mode = "k" })
local function compute(scheduler, plan)
  local memory = memories[scheduler] or { full = {}, window = {}, state = {} }
  memories[scheduler] = memory
  local texts, windows = {}, plan.windows
  plan.batch:each_row(function(row, key, previous_key)
    assert.equal(plan.slots[row + 1], key)
    texts[row] = (previous_key and memory.full[previous_key] or "") .. " " .. plan.batch.ids[row + 1]
    memory.full[key] = texts[row]
    if windows then
      memory.window[windows:twin_of(key)] = texts[row]
    end
  end)
  for _, segment in ipairs(windows and plan.batch.segments or {}) do
    local keys, passed = segment.keys, windows:passed_by(segment)
    assert.is_true(#keys - passed >= math.min(#keys, segment.count + scheduler.limits.window - 1))
    for position = passed + 1, #keys do
      assert(memory.window[windows:twin_of(keys[position])] == memory.full[keys[position]], "a window lost a key")
    end
  end
  for _, branch in ipairs(plan.branches or {}) do
    local first, count, source, target = unpack(branch)
    assert.equal(texts[first], (source >= 0 and memory.state[source] or "") .. " " .. plan.batch.ids[first + 1])
    memory.state[target] = texts[first + count - 1]
  end
  for i, sequence in ipairs(plan.sequences) do
    assert.equal(" " .. table.concat(sequence.ids, " "), texts[plan.rows[i]])
    sequence:append(math.random(1000), 0, 0, 0)
  end
end

-- Gives each pass as its rows, those of them that are prefilled, and its draws.
local function run(scheduler, after_pass)
  local plans = {}
  for plan in scheduler.plan, scheduler do
    compute(scheduler, plan)
    table.insert(plans, { #plan.slots, plan.prefilled, #plan.sequences })
    if after_pass then
      after_pass(plan)
    end
  end
  assert.equal(0, scheduler.cache:pinned_tokens())
  return plans
end

local STATES = { full = 1, window = 0, state = 8 }

describe("the scheduler", function()
  it("prefills a prompt once for its group, and a common prefix once for all", function()
    local scheduler = scheduler_with()
    submit(scheduler, { 1, 2, 3, 4 }, 8, 2)
    submit(scheduler, { 1, 2, 5 }, 8, 2)
    assert.same({ { 5, 5, 16 }, { 16, 0, 16 } }, run(scheduler))
  end)

  it("starts a waiting prompt as soon as another ends, and spends nothing on a finished row", function()
    local scheduler = scheduler_with({ max_sequences = 2 })
    submit(scheduler, { 1 }, 1, 1)
    submit(scheduler, { 2 }, 1, 3)
    submit(scheduler, { 3, 4 }, 1, 1)
    assert.same({ { 2, 2, 2 }, { 3, 2, 2 }, { 1, 0, 1 } }, run(scheduler))
  end)

  it("cuts a long prompt into chunks, once for its group, while others go on drawing", function()
    for _, slot_tokens in ipairs({ false, STATES }) do
      local scheduler = scheduler_with({ prefill_tokens = 10, slot_tokens = slot_tokens or nil })
      submit(scheduler, { 99 }, 1, 4)
      submit(scheduler, range(1, 25), 3, 1)
      assert.same({ { 10, 10, 1 }, { 11, 10, 1 }, { 7, 6, 4 }, { 1, 0, 1 } }, run(scheduler))
    end
  end)

  it("goes on from what an earlier request left, be it a prompt or an answer", function()
    local scheduler = scheduler_with({ keep_prefixes = true })
    local first = submit(scheduler, range(1, 40), 1, 5)[1]
    run(scheduler)
    local fork = submit(scheduler, tables.extend(range(1, 30), { 7, 7 }), 1, 1)[1]
    local again = submit(scheduler, range(1, 40), 1, 1)[1]
    local reply = submit(scheduler, tables.extend(tables.extend({}, first.ids), { 1, 2 }), 1, 1)[1]
    assert.same({ { 2 + 1 + 3, 6, 3 } }, run(scheduler))
    assert.same({ 0, 30, 39, 44 }, tables.pluck({ first, fork, again, reply }, "cached_tokens"))
  end)

  it("keeps a state where prompts have forked, so the third of them finds it", function()
    local scheduler, cached = scheduler_with({ keep_prefixes = true, slot_tokens = STATES }), {}
    for last = 1, 3 do
      local sequence = submit(scheduler, tables.extend(range(1, 100), { last, 5 }), 1, 2)[1]
      run(scheduler)
      cached[last] = sequence.cached_tokens
    end
    assert.same({ 0, 0, 100 }, cached)
  end)

  it("evicts the least recently used prefix, and grows for prefixes only if it is told to", function()
    local function replay(limits)
      local scheduler, cached = scheduler_with(limits), {}
      for i, first in ipairs({ 100, 200, 100, 300, 100, 200 }) do
        local sequence = submit(scheduler, range(first, first + 32), 1, 1)[1]
        run(scheduler)
        cached[i] = sequence.cached_tokens
      end
      return cached, scheduler.cache.pages.made
    end
    assert.same({ { 0, 0, 32, 0, 32, 0 }, 9 }, { replay({ keep_prefixes = true, cache_tokens = 9 * 16 }) })
    assert.same({ { 0, 0, 0, 0, 0, 0 }, 3 }, { replay({}) })
  end)

  it("reserves nothing for the longest answer, and preempts the newest when the cache is full", function()
    local scheduler, order = scheduler_with({ cache_tokens = 400 }), {}
    for i = 1, 4 do
      submit(scheduler, { i }, 1, 300)
    end
    local plans = run(scheduler, function(plan)
      for _, sequence in ipairs(plan.sequences) do
        if sequence.finish then
          table.insert(order, sequence.ids[1])
        end
      end
    end)
    assert.same({ 4, 4, 4 }, plans[1])
    assert.same({ 1, 2, 3, 4 }, order)
    assert.is_true(scheduler.preemptions >= 3)
    assert.equal(400 / 16, scheduler.cache.pages.made)
  end)

  it("takes a sequence that is too large for the cache alone", function()
    local scheduler = scheduler_with({ cache_tokens = 1 })
    submit(scheduler, { 1 }, 3, 2)
    assert.equal(6, #run(scheduler))
  end)

  it("forgets waiting sequences that are cancelled", function()
    local scheduler = scheduler_with()
    submit(scheduler, { 1 }, 3, 2)[2]:cancel()
    assert.equal(2, scheduler:count_waiting())
    assert.same({ { 1, 1, 2 }, { 2, 0, 2 } }, run(scheduler))
  end)

  for name, kind in pairs({
    ["full attention"] = {},
    ["sliding windows"] = { window = 20, slot_tokens = { full = 0.25, window = 0.75, state = 0 } },
    ["states"] = { slot_tokens = STATES },
  }) do
    it("gives every row its own past, under any limits, with " .. name, function()
      local preemptions, cached = 0, 0
      for seed = 1, 12 do
        math.randomseed(seed)
        local limits = { max_sequences = math.random(12), prefill_tokens = math.random(150) }
        limits.cache_tokens, limits.keep_prefixes = math.random(300, 1500), seed % 2 == 0
        local scheduler, sequences = scheduler_with(tables.overlay(limits, kind)), {}
        local function add()
          local past = sequences[math.random(#sequences + 1)]
          local prompt = past and { unpack(past.ids, 1, math.min(#past.ids, math.random(400))) } or {}
          for _ = 1, math.random(seed * 15) do
            table.insert(prompt, math.random(2))
          end
          tables.extend(sequences, submit(scheduler, prompt, math.random(3), math.random(150)))
        end
        add()
        run(scheduler, function()
          local chance = math.random()
          if chance < 0.2 and #sequences < 30 then
            add()
          elseif chance > 0.997 then
            scheduler:preempt_all()
            memories[scheduler] = nil
          elseif chance > 0.98 then
            sequences[math.random(#sequences)]:cancel()
          end
        end)
        for _, sequence in ipairs(sequences) do
          assert.truthy(sequence.finish)
          cached = cached + (sequence.cached_tokens or 0)
        end
        preemptions = preemptions + scheduler.preemptions
        scheduler.prefixes:clear()
        for _, pool in pairs({ scheduler.cache, scheduler.cache.windows, scheduler.cache.states }) do
          assert.equal(pool.pages.made, #pool.pages.free)
        end
      end
      assert.is_true(preemptions > 0 and cached > 1000)
    end)
  end
end)
