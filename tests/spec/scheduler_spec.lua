local Scheduler = require("rille.engine.scheduler")
local Sequence = require("rille.engine.sequence")

local function request(prompt, count, max_new_tokens)
  local made = { prompt = prompt, max_new_tokens = max_new_tokens, sequences = {} }
  for i = 1, count do
    made.sequences[i] = Sequence.new(made, i)
  end
  return made
end

local function scheduler_with(limits, requests)
  local scheduler = Scheduler.new({
    max_sequences = limits.max_sequences or 100,
    cache_tokens = limits.cache_tokens or 1e6,
    prefill_tokens = limits.prefill_tokens or 1e6,
  })
  for _, each in ipairs(requests) do
    for _, sequence in ipairs(each.sequences) do
      scheduler:submit(sequence)
    end
  end
  return scheduler
end

-- Stands in for the model: keeps a cache of ids, and checks that each sequence's slots spell its tokens.
local function run(scheduler, ends, preemptions)
  local cache, plans = {}, {}
  for plan in scheduler.plan, scheduler do
    for row, slot in ipairs(plan.slots) do
      cache[slot] = plan.batch.ids[row]
    end
    for _, sequence in ipairs(plan.sequences) do
      local prompt = sequence.request.prompt
      assert.equal(#prompt + #sequence.tokens, #sequence.page_table.slots)
      for i, slot in ipairs(sequence.page_table.slots) do
        assert.equal(prompt[i] or sequence.tokens[i - #prompt], cache[slot])
      end
      table.insert(sequence.tokens, math.random(1000))
      sequence.finish = (#sequence.tokens == sequence.request.max_new_tokens or ends and ends(sequence)) and "stop"
        or nil
    end
    plans[#plans + 1] = { rows = #plan.slots, prefilled = plan.prefilled, sequences = #plan.sequences }
    if math.random() < (preemptions or 0) then
      scheduler:preempt_all()
      cache = {}
    end
  end
  assert.equal(0, scheduler.pages.used)
  return plans
end

describe("the scheduler", function()
  it("prefills a prompt once for its group, and a common prefix once for all", function()
    local plans = run(scheduler_with({}, { request({ 1, 2, 3, 4 }, 8, 2), request({ 1, 2, 5 }, 8, 2) }))
    assert.same({ { rows = 5, prefilled = 5, sequences = 16 }, { rows = 16, prefilled = 0, sequences = 16 } }, plans)
  end)

  it("starts a waiting prompt as soon as another ends, and spends nothing on a finished row", function()
    local requests = { request({ 1 }, 1, 1), request({ 2 }, 1, 3), request({ 3, 4 }, 1, 1) }
    assert.same({
      { rows = 2, prefilled = 2, sequences = 2 },
      { rows = 3, prefilled = 2, sequences = 2 },
      { rows = 1, prefilled = 0, sequences = 1 },
    }, run(scheduler_with({ max_sequences = 2 }, requests)))
  end)

  it("stays within the cache's room, but takes an oversized group alone", function()
    local scheduler = scheduler_with({ cache_tokens = 64 }, { request({ 1 }, 2, 17), request({ 2 }, 2, 17) })
    assert.equal(34, #run(scheduler))
    assert.equal(3, scheduler.pages.made)
    assert.equal(2, #run(scheduler_with({ cache_tokens = 1 }, { request({ 1 }, 3, 2) })))
  end)

  it("never lets sequences overwrite each other's slots, also when they are preempted", function()
    math.randomseed(1)
    local requests = {}
    for i = 1, 30 do
      local prompt = {}
      for position = 1, math.random(40) do
        prompt[position] = position < 18 and 7 or math.random(2)
      end
      requests[i] = request(prompt, math.random(3), math.random(36))
    end
    run(scheduler_with({ max_sequences = 9, prefill_tokens = 70 }, requests), function()
      return math.random() < 0.05
    end, 0.1)
    for _, each in ipairs(requests) do
      for _, sequence in ipairs(each.sequences) do
        assert.equal("stop", sequence.finish)
      end
    end
  end)
end)
