-- Models whose frozen matrices are int8. The op table has the kernels, and int8_gaps.lua real models.
local device = require("rille.tensor.device")
local files = require("support.files")
local fixtures = require("support.models")
local fs = require("rille.base.fs")
local memory = require("support.memory")
local merged = require("support.merged")
local recipes = require("support.recipes")
local refuses = require("support.refuses")
local rille = require("rille")

local IDS = (rille.rand({ 12, 20 }, { seed = 1 }) * 250):to("i32"):totable()

local function load(folder, quantize, dtype)
  return rille.models.load(folder, { quantize = quantize, dtype = dtype, max_length = 99 })
end

local function adapter_gradient(model)
  model:add_lora({ rank = 2 })
  model:logprobs(IDS):sum():backward()
  local parts = {}
  for _, weight in model:parameters() do
    table.insert(parts, weight:grad() and weight:grad():reshape({ -1 }))
  end
  return rille.cat(parts)
end

local function length(x)
  return math.sqrt(x:square():sum():item())
end

for _, name in ipairs({ "llama", "qwen2", "gpt2", unpack(fixtures.FAMILIES) }) do
  describe(name .. " on int8", function()
    local folder = fixtures.path(name)

    -- Scrambled weights magnify rounding, each model in its own measure, and int8 has three bits fewer than bf16.
    it("is as close to f32, in its log-probs and in its adapter's gradient, as bf16's distance allows", function()
      local exact = load(folder, nil, "f32")
      local logprobs, gradient = exact:logprobs(IDS), adapter_gradient(exact)
      local function gaps(model)
        return length(model:logprobs(IDS) - logprobs), length(adapter_gradient(model) - gradient) / length(gradient)
      end
      local usual, rounded = { gaps(load(folder)) }, { gaps(load(folder, "int8", "f32")) }
      assert.is_true(rounded[1] > 0 and rounded[1] < 8 * usual[1], rounded[1])
      assert.is_true(rounded[2] < 8 * usual[2], rounded[2])
    end)

    it("samples with the bits that it trains on, and saves what the same adapter gives on the original", function()
      local model, ours, theirs = load(folder, "int8"), files.folder(), files.folder()
      adapter_gradient(model)
      rille.optim.adamw(model, { lr = 0.01 }):step()
      local engine = rille.rollout.new(model, nil, { use_graph_capture = true })
      for _, sample in ipairs(engine:generate({ IDS[1] }, { n = 3, max_new_tokens = 9, ignore_eos = true })) do
        local group = { prompt = IDS[1], completions = { sample.tokens } }
        assert.same(sample.logprobs, model:completion_logprobs({ group }):totable())
      end
      model:save(ours)
      model:save_adapter(ours .. "/adapter")
      load(ours .. "/adapter"):save(theirs)
      assert.is_true(fs.read(ours .. "/model.safetensors") == fs.read(theirs .. "/model.safetensors"))
    end)
  end)
end

describe("a model on int8", function()
  it("holds about a byte for each weight, also after a pass", function()
    local config = rille.json.read(fixtures.path("llama") .. "/config.json")
    config.hidden_size, config.intermediate_size, config.head_dim = 256, 512, 64
    local folder, count = files.folder(), 0
    rille.models.new(config):save(folder)
    collectgarbage()
    local before = memory.live()
    local model = load(folder, "int8")
    rille.scope(function()
      model:logprobs(IDS)
    end)
    for _, weight in model:parameters() do
      count = count + weight:numel()
    end
    assert.near(1, (memory.live() - before) / count, 0.1)
  end)

  it("is saved after its file has been removed, but not after that has been written to", function()
    local folder, saved = fixtures.copy("llama"), files.folder()
    local path, model = folder .. "/model.safetensors", load(folder, "int8")
    local file = assert(io.open(path, "r+b"))
    fs.remove(path)
    model:save(saved)
    assert.same(load(fixtures.path("llama")):logprobs(IDS):totable(), load(saved):logprobs(IDS):totable())
    file:seek("end", -10000)
    file:write(("\0"):rep(10000))
    file:close()
    refuses("has changed in its file since it was loaded", model.save, model, saved)
  end)

  it("passes NaN on, and refuses what it cannot do", function()
    local model = load(fixtures.path("llama"), "int8")
    local weight = model._network.head.weight
    local y = rille.ops.linear(rille.full({ 1, weight:size(2) }, 0 / 0, { dtype = "bf16" }), weight):sum():item()
    assert.is_true(y ~= y)
    refuses("is a weight that is quantized", weight.sum, weight)
    assert.matches("^tensor bf16%b[] %(held as int8%)$", tostring(weight))
    refuses("quantize must be", load, fixtures.path("llama"), "int4")
    refuses(
      "quantize is for language models",
      rille.models.load,
      "tests/fixtures/flux/transformer",
      { quantize = "int8" }
    )
  end)
end)

describe("a run with --quantize int8", function()
  local FLAGS = { quantize = "int8", lora = 8 }

  it("raises the reward on policy, with no KL at its start, and resumes to the bit", function()
    local flags = merged(FLAGS, { steps = 30, beta = 0.01, lr = 0.005, ["batch-size"] = 5 })
    local whole = recipes.complete("grpo", merged(flags, { ["keep-activations"] = 0, ["save-every"] = 10 }))
    local steps = recipes.lines(whole.out .. "/metrics.jsonl", "reward")
    assert.is_true(steps[30].reward > steps[1].reward + 0.3)
    assert.equal(0, steps[1].kl)
    for _, line in ipairs(steps) do
      assert.equal(0, line.logprob_mismatch)
    end
    local half = recipes.complete("grpo", merged(flags, { steps = 10 }))
    recipes.complete("grpo", merged(flags, { out = half.out, resume = true }))
    assert.is_true(fs.read(whole.out .. "/final/model.safetensors") == fs.read(half.out .. "/final/model.safetensors"))
  end)

  it("is exactly on-policy on every ISA", function()
    for _, isa in ipairs(device.isas) do
      if isa.supported and isa.name ~= "reference" then
        local flags = merged(FLAGS, { model = fixtures.wide(), ["keep-activations"] = 0 })
        local child = recipes.complete("grpo", flags, { env = { RILLE_ISA = isa.name } })
        assert.equal(0, recipes.lines(child.out .. "/metrics.jsonl", "reward")[2].logprob_mismatch, isa.name)
      end
    end
  end)

  it("trains a separate critic in full, and samples without an adapter", function()
    local child = recipes.complete("ppo", merged(FLAGS, { critic = fixtures.path("llama") }))
    assert.equal(0, recipes.lines(child.out .. "/metrics.jsonl", "reward")[1].logprob_mismatch)
    assert.matches("bf16 on int8", recipes.complete("rollout", { quantize = "int8", lr = false }).stderr)
  end)

  it("needs an adapter to train", function()
    local child = recipes.run("grpo", { quantize = "int8" })
    assert.equal(2, child.status)
    assert.matches("training needs --lora RANK", child.stderr, 1, true)
  end)

  it("needs whole weights, even for a preview", function()
    local child = recipes.run("grpo", merged(FLAGS, { offload = true, preview = true }))
    assert.equal(2, child.status)
    assert.matches("--quantize needs whole weights", child.stderr, 1, true)
  end)
end)
