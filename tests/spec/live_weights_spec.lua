local async = require("rille.base.async")
local fixtures = require("support.models")
local refuses = require("support.refuses")
local rille = require("rille")

local PROMPT = { 5, 6, 7 }

-- A model, and a function that updates it in a way that does not depend on when it is called.
local function trainable()
  local model = rille.models.load(fixtures.path("llama"))
  local optimizer = rille.optim.adamw(model, { lr = 0.02 })
  model:logprobs({ { 5, 77, 9 } }):sum():backward()
  return model, function()
    optimizer:step()
  end
end

-- Has the model's second block start `fn` as a task in the given pass, and give way to it.
local function in_the_middle_of_pass(model, number, fn)
  local blocks, passes = model._network.blocks, 0
  local second = blocks[2]
  blocks[2] = function(...)
    passes = passes + 1
    if passes == number then
      async.spawn(fn)
      async.sleep(0.002)
    end
    return second(...)
  end
end

local function score(model, sample)
  return model:completion_logprobs({ { prompt = PROMPT, completions = { sample.tokens } } }):totable()
end

describe("an update", function()
  local old = trainable()
  local new, update_new = trainable()
  update_new()

  it("interrupts generation, and each token keeps the log-prob and version that drew it", function()
    local model, update = trainable()
    local engine = rille.rollout.new(model)
    in_the_middle_of_pass(model, 20, update)
    local samples = engine:generate({ PROMPT }, { n = 3, max_new_tokens = 40, ignore_eos = true })
    for _, sample in ipairs(samples) do
      local before, after = score(old, sample), score(new, sample)
      for i, logprob in ipairs(sample.logprobs) do
        assert.same(i <= 20 and { 0, before[i] } or { 1, after[i] }, { sample.versions[i], logprob })
      end
      assert.not_equal(before[21], after[21])
    end
    assert.same({ 120, 3 + 3 + 3 * 20 }, { engine:stats().tokens, engine:stats().prefill_tokens })
  end)

  it("outdates what an episode keeps between its turns", function()
    local model, update = trainable()
    local sample = rille.rollout.new(model, nil, { use_graph_capture = true }):episodes({ PROMPT }, function(episode)
      episode:generate({ max_new_tokens = 3 })
      update()
      episode:generate()
    end, { max_new_tokens = 6, ignore_eos = true })[1]
    assert.same({ 0, 0, 0, 1, 1, 1 }, sample.versions)
    assert.same({ unpack(score(new, sample), 4) }, { unpack(sample.logprobs, 4) })
  end)

  it("waits for a scoring pass of another task", function()
    local model, update = trainable()
    in_the_middle_of_pass(model, 1, update)
    local sample = { tokens = { 1, 2, 3 } }
    assert.same(score(old, sample), score(model, sample))
    assert.same(score(new, sample), score(model, sample))
  end)

  it("waits for hold_weights, also one that fails, but not for its own task's", function()
    local model, update = trainable()
    local updating = async.spawn(update)
    assert.has_error(function()
      model:hold_weights(function()
        async.sleep(0.002)
        error("version " .. model.version, 0)
      end)
    end, "version 0")
    updating:await()
    assert.equal(1, model.version)
    model, update = trainable()
    model:hold_weights(update)
    assert.equal(1, model.version)
    local engine = rille.rollout.new(model)
    refuses("inside hold_weights", model.hold_weights, model, engine.generate, engine, { PROMPT })
  end)

  it("that is cancelled while it waits changes nothing, and holds nobody up", function()
    local model, update = trainable()
    local updating = async.spawn(update)
    model:hold_weights(async.sleep, 0.002)
    updating:cancel()
    assert.same(score(old, { tokens = { 1 } }), score(model, { tokens = { 1 } }))
    assert.equal(0, model.version)
  end)
end)
