-- What the real recipes ask of the runtime at real sizes, on the mock of an H100 with 80 GB.
local counts = require("support.counts")
local json = require("rille.base.json")
local merged = require("support.merged")

local MODELS = { ["0.5B"] = counts.model("0.5B"), ["7B"] = counts.model("7B") }

local function complete(recipe, flags, options)
  local child = counts.run(recipe, flags, options)
  assert(child.status == 0, child.stderr)
  return child
end

local function at_most(limit, count, what)
  assert(count <= limit, ("%s: %s, but the budget is %s"):format(what, count, limit))
end

-- Where the cache grows, as it does a few times in a run's first step, its old tensors are freed and the graph is
-- recorded anew.
local function assert_cheap_tokens(step)
  assert.is_true(#step.tokens > 100)
  at_most(20, step.all.captures, "recordings")
  local launches = 0
  for _, token in ipairs(step.tokens) do
    if token.captures == 0 then
      assert.same({ 1, 1, 1 }, { token.uploads, token.downloads, token.waits })
      launches = launches + token.launches
    end
  end
  at_most(1.1, launches / #step.tokens, "launches beside a token's graph")
end

local function assert_steady(child)
  local first, second = unpack(child.steps)
  assert.is_true(first.all.heuristics > 0)
  assert.same({ 0, 0 }, { first.all.repeated_heuristics, second.all.repeated_heuristics })
  assert.is_nil(child.stderr:find("note:", 1, true), child.stderr)
end

for _, case in ipairs({
  { name = "0.5B", size = "0.5B", layers = 24, flags = {}, nodes = 9, launches = 4000 },
  { name = "7B with LoRA", size = "7B", layers = 28, flags = { lora = 16 }, nodes = 18, launches = 12000 },
  {
    name = "7B on int8",
    size = "7B",
    layers = 28,
    flags = { lora = 16, quantize = "int8" },
    nodes = 18,
    launches = 12000,
  },
}) do
  describe("grpo at " .. case.name, function()
    local flags, child = counts.workload(merged(case.flags, { model = MODELS[case.size] })), nil
    setup(function()
      child = complete("grpo", flags)
    end)

    it("takes one upload, one download and one wait for a token", function()
      assert_cheap_tokens(child.steps[1])
      assert_cheap_tokens(child.steps[2])
      assert.same({ 510, 0 }, { #child.steps[2].tokens, child.steps[2].all.captures })
    end)

    it(("has at most %d nodes for each layer of a decode graph"):format(case.nodes), function()
      local shallow = complete("grpo", merged(flags, { model = counts.model(case.size, 1) }), { steps = 1 })
      local all, with_one = child.steps[1].tokens[1].nodes, shallow.steps[1].tokens[1].nodes
      at_most(case.nodes, (all - with_one) / (case.layers - 1), "nodes for a layer")
      at_most(case.nodes + 16, with_one, "nodes for a layer, the embedding, the head and the draw")
    end)

    it(("trains in at most %d launches"):format(case.launches), function()
      for _, step in ipairs(child.steps) do
        assert.is_true(step.training.launches > 50 * case.layers)
        at_most(case.launches, step.training.launches, "launches in training")
      end
    end)

    it("never asks cuBLASLt's heuristic twice about a shape", function()
      assert_steady(child)
      assert.equal(0, child.steps[2].all.heuristics)
    end)

    it("takes from the driver little more than its plan says", function()
      local planned = tonumber(child.stderr:match("Memory: ([%d.]+) GB, with 80.0 GB available"))
      at_most(1.1 * planned, child.steps[2].peak_bytes / 1e9, "GB")
    end)
  end)
end

describe("7B with LoRA and 64 samples of 4,096 tokens", function()
  local step
  setup(function()
    local flags = counts.workload({ model = MODELS["7B"], lora = 16, ["max-new-tokens"] = 4096 })
    step = complete("grpo", flags, { steps = 1 }).steps[1]
  end)

  it("runs in one wave", function()
    local passes = 0
    for _, token in ipairs(step.tokens) do
      passes = passes + 1 + token.captures
    end
    assert.is_true(passes > 4000)
    at_most(4096, passes, "passes")
  end)

  -- A context that doubles is sent again, which comes to two entries of 8 bytes for each token.
  it("sends no more for a late token than for an early one", function()
    assert_cheap_tokens(step)
    local early, bytes = step.tokens[1].uploaded_bytes, 0
    for _, token in ipairs(step.tokens) do
      bytes = bytes + token.uploaded_bytes
    end
    assert.equal(early, step.tokens[#step.tokens].uploaded_bytes)
    at_most(early + 64 * 16, bytes / #step.tokens, "bytes for a token")
  end)
end)

describe("a run that fills the memory that its plan has chosen stays within that:", function()
  local many = { ["batch-size"] = 32, ["max-new-tokens"] = 4096 }
  local gemma = { model = counts.model("Gemma 12B"), ["max-new-tokens"] = 3072, lora = 16, recompute = true }
  for name, case in pairs({
    ["a KV cache that grows to its limit"] = { "rollout", merged(many, { model = MODELS["7B"] }) },
    ["a cache with sliding windows"] = { "grpo", merged(many, gemma) },
    ["a teacher's pass"] = {
      "distill",
      { model = MODELS["0.5B"], teacher = MODELS["7B"], reward = false, lora = 16, recompute = true },
    },
  }) do
    it(name, function()
      local child = complete(case[1], counts.workload(case[2]), { steps = 1 })
      local planned = tonumber(child.stderr:match("([%d.]+) GB, with 80.0 GB available"))
      at_most(planned + 5.1, child.steps[1].peak_bytes / 1e9, "GB, with one segment to spare")
    end)
  end
end)

describe("full training of 7B", function()
  it("is refused before the weights are loaded", function()
    local child = counts.run("grpo", counts.workload({ model = MODELS["7B"] }))
    assert.equal(1, child.status)
    assert.matches("not enough memory: this run needs 1%d%d%.%d GB, with 80.0 GB available.*%-%-lora 16", child.stderr)
    assert.is_nil(child.stderr:find("on counting mock", 1, true))
  end)
end)

describe("the size of a micro-batch", function()
  local function chosen(size, flags)
    local child = complete("grpo", counts.workload(merged(flags, { model = MODELS[size] })), { steps = 1 })
    return json.read(child.out .. "/config.json").micro_tokens, child.steps[1].phases.backward, child.stderr
  end

  it("follows the room that the model leaves, and is recorded for a resumed run", function()
    local tokens, micro_batches, said = chosen("7B", { lora = 16 })
    assert.same({ 12288, 3 }, { tokens, micro_batches })
    assert.matches("Micro-batches have up to 12288 tokens", said, 1, true)
    assert.equal(65536, (chosen("7B", { lora = 16, recompute = true })))
  end)

  it("is the advice where a larger one was given than fits", function()
    local child = counts.run("grpo", counts.workload({ model = MODELS["7B"], lora = 16, ["micro-tokens"] = 65536 }))
    assert.matches("Of that: activations 1%d%d.*any of:\n  %-%-micro%-tokens 16384  %(", child.stderr)
  end)

  it("stays as it was given, even where that is the CPU's default", function()
    local tokens, micro_batches = chosen("0.5B", { ["micro-tokens"] = 2048 })
    assert.same({ 2048, 22 }, { tokens, micro_batches })
  end)
end)

describe("at 0.5B,", function()
  local rows = { ["batch-size"] = 64, steps = 2, model = MODELS["0.5B"] }
  for recipe, case in pairs({
    sft = { launches = 4000, flags = merged(rows, { data = counts.rows({ prompt = 128, completion = 512 }) }) },
    dpo = {
      launches = 7000,
      flags = merged(rows, { data = counts.rows({ prompt = 128, chosen = 512, rejected = 512 }) }),
    },
    ppo = { launches = 14000, flags = counts.workload({ model = MODELS["0.5B"] }) },
    distill = {
      launches = 5000,
      flags = counts.workload({ model = MODELS["0.5B"], teacher = MODELS["7B"], reward = false }),
    },
  }) do
    it(("%s fits, and trains in at most %d launches"):format(recipe, case.launches), function()
      local child = complete(recipe, case.flags)
      at_most(case.launches, child.steps[2].training.launches, "launches in training")
      assert_steady(child)
      if case.flags["max-new-tokens"] then
        assert_cheap_tokens(child.steps[2])
      end
    end)
  end
end)
