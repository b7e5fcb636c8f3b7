local fixtures = require("support.models")
local numbers = require("support.numbers")
local refuses = require("support.refuses")
local rille = require("rille")

local PROMPTS = { { 20, 21, 22 }, { 20, 21, 30, 31 }, { 40 } }
local SAMPLING = { n = 7, max_new_tokens = 20, stop_ids = rille.arange(12):totable() }

local function sampled_groups(engine)
  local samples, groups = engine:generate(PROMPTS, SAMPLING), {}
  for i, sample in ipairs(samples) do
    local index = math.ceil(i / SAMPLING.n)
    groups[index] = groups[index] or { prompt = PROMPTS[index], completions = {} }
    table.insert(groups[index].completions, sample.tokens)
  end
  return groups
end

-- Checks the log-probs and gradients against those from scratch, bit for bit, and returns how many rows were looked up.
local function reused_in_training(model, engine, groups, recompute)
  local before, sides = engine:stats().reused_tokens, {}
  for i = 1, 2 do
    local options = { activations = i == 1 and engine.activations or nil, recompute = recompute }
    local logprobs = model:completion_logprobs(groups, options)
    logprobs:sum():backward()
    sides[i] = { logprobs }
    for _, weight in model:parameters() do
      table.insert(sides[i], weight:grad())
      weight:zero_grad()
    end
  end
  numbers.close(sides[2], sides[1], 0)
  return engine:stats().reused_tokens - before
end

describe("kept activations", function()
  for _, name in ipairs({ "llama", "qwen2", "qwen3", "gpt2" }) do
    it("give the log-probs and gradients of a full forward pass in " .. name, function()
      local model = rille.models.load(fixtures.path(name))
      for _, use_graph_capture in ipairs({ false, true }) do
        local options = { keep_activations = 500, use_graph_capture = use_graph_capture, max_sequences = 19 }
        local engine = rille.rollout.new(model, nil, options)
        local groups = sampled_groups(engine)
        assert.is_true(reused_in_training(model, engine, groups, use_graph_capture) > 50)
      end
    end)
  end

  local model = rille.models.load(fixtures.path("llama"))

  it("take the place of the layers' products, and at the sampled temperature of the head's", function()
    local engine, matmul = rille.rollout.new(model, nil, { keep_activations = 500 }), rille.kernels.get("matmul")
    local groups = sampled_groups(engine)
    local before = matmul.tally.calls
    model:completion_logprobs(groups, { activations = engine.activations })
    assert.equal(0, matmul.tally.calls - before)
    local warmer = model:completion_logprobs(groups, { activations = engine.activations, temperature = 2 })
    assert.equal(1, matmul.tally.calls - before)
    numbers.close((model:completion_logprobs(groups, { temperature = 2 })), warmer, 0)
  end)

  it("serve the batches that found room, and no others", function()
    local engine = rille.rollout.new(model, nil, { keep_activations = 8 })
    local groups = sampled_groups(engine)
    assert.equal(0, reused_in_training(model, engine, groups))
    assert.equal(3, reused_in_training(model, engine, { { prompt = PROMPTS[1], completions = { { 9 } } } }))
    assert.equal(0, reused_in_training(model, engine, { { prompt = { 20, 22 }, completions = { { 9 } } } }))
  end)

  it("serve neither another model nor weights that have changed", function()
    local engine = rille.rollout.new(model, nil, { keep_activations = 500 })
    local groups = sampled_groups(engine)
    assert.equal(0, reused_in_training(rille.models.load(fixtures.path("qwen3")), engine, groups))
    local _, weight = model:parameters()()
    rille.no_grad(weight.mul_, weight, 2)
    assert.equal(0, reused_in_training(model, engine, groups))
    assert.is_true(reused_in_training(model, engine, sampled_groups(engine)) > 0)
  end)

  it("stay right when another rollout takes their places in the middle of a pass", function()
    local engine = rille.rollout.new(model, nil, { keep_activations = 500 })
    local groups, blocks = sampled_groups(engine), model._network.blocks
    local expected, second = model:completion_logprobs(groups), blocks[2]
    blocks[2] = function(...)
      blocks[2] = second
      rille.async.spawn(engine.generate, engine, { { 50, 51, 52 } }, SAMPLING):await()
      return second(...)
    end
    numbers.close(expected, (model:completion_logprobs(groups, { activations = engine.activations })), 0)
    assert.is_true(engine:stats().reused_tokens > 0)
  end)

  it("are asked for by a count, and passed as the engine has them", function()
    refuses("keep_activations must be", rille.rollout.new, model, nil, { keep_activations = true })
    refuses("activations must be an engine's, got true", model.logprobs, model, { { 1, 2 } }, { activations = true })
  end)
end)
