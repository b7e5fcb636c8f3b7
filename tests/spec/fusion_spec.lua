-- Fused projections, against the same model with a product for each layer.
local files = require("support.files")
local fixtures = require("support.models")
local fusion = require("rille.nn.fusion")
local json = require("rille.base.json")
local memory = require("support.memory")
local rille = require("rille")

local IDS = { { 5, 9, 200, 31, 7, 7, 120, 64, 3, 18, 250, 44, 90 }, { 5, 9, 17 } }

-- The fixtures are too narrow to be fused.
local function widened(name)
  local config, folder = json.read(fixtures.path(name) .. "/config.json"), files.folder()
  local text = config.text_config or config
  text.head_dim, text.intermediate_size = 64, 128
  local model = rille.models.new(config)
  for key, weight in model:parameters() do
    if key:find("bias") then
      rille.no_grad(weight.copy_, weight, rille.randn(weight:shape(), { seed = #key }))
    end
  end
  model:save(folder)
  return folder
end

local function load(folder, case)
  local model = rille.models.load(folder, { dtype = case.dtype, quantize = case.quantize })
  if case.rank then
    model:add_lora({ rank = case.rank })
    for key, weight in model:parameters() do
      if key:find("lora_B") then
        rille.no_grad(weight.copy_, weight, rille.randn(weight:shape(), { seed = #key }) * 0.1)
      end
    end
  end
  return model
end

local function load_unfused(folder, case)
  local prepare = stub(fusion, "prepare")
  local model = load(folder, case)
  prepare:revert()
  return model
end

local function products()
  return rille.kernels.get("matmul").tally.calls + rille.kernels.get("int8_matmul").tally.calls
end

-- The log-probs and all gradients, and the products that the forward pass took.
local function train(model)
  local before = products()
  local logprobs = model:logprobs(IDS)
  local count, results = tonumber(products() - before), { logprobs = logprobs:totable() }
  logprobs:sum():backward()
  for key, weight in model:parameters() do
    results[key] = weight:grad() and weight:grad():totable()
  end
  return results, count
end

describe("fused projections", function()
  for _, name in ipairs({ "llama", "qwen2", "qwen3", "gemma4_text", "qwen3_5" }) do
    local folder = widened(name)
    for title, case in pairs({
      ["every weight"] = {},
      ["LoRA in f32"] = { rank = 4, dtype = "f32" },
      ["LoRA on int8"] = { rank = 6, quantize = "int8" },
    }) do
      it(("give %s the same bits in fewer products, with %s"):format(name, title), function()
        local expected, separate = train(load_unfused(folder, case))
        local model = load(folder, case)
        local got, fused = train(model)
        assert.same(expected, got)
        local saved = 0
        for _, layers in ipairs(model._network.fused) do
          saved = saved + (#layers - 1) * (case.rank and 2 or 1)
        end
        assert.is_true(saved > 0)
        assert.equal(separate - saved, fused)
      end)

      it(("sample %s on policy, and keep its activations, with %s"):format(name, title), function()
        local model = load(folder, case)
        local engine = rille.rollout.new(model, nil, { keep_activations = 100 })
        local samples = engine:generate({ IDS[1] }, { n = 2, max_new_tokens = 5, ignore_eos = true })
        local groups = { { prompt = IDS[1], completions = { samples[1].tokens, samples[2].tokens } } }
        local sampled = { unpack(samples[1].logprobs) }
        table.move(samples[2].logprobs, 1, 5, 6, sampled)
        assert.same(sampled, model:completion_logprobs(groups):totable())
        assert.same(sampled, model:completion_logprobs(groups, { activations = engine.activations }):totable())
        assert.is_true(engine.activations.lookups > 0)
      end)
    end
  end

  local folder = widened("llama")

  it("leave layers apart whose adapters have an odd rank", function()
    assert.same({ train(load_unfused(folder, { rank = 3 })) }, { train(load(folder, { rank = 3 })) })
  end)

  it("come apart in an engine that is older than such adapters", function()
    local model = load(folder, {})
    local engine = rille.rollout.new(model, nil, { keep_activations = 100 })
    engine:generate({ IDS[1] }, { max_new_tokens = 2 })
    model:add_lora({ rank = 3 })
    local sample = engine:generate({ IDS[1] }, { max_new_tokens = 2 })[1]
    local groups = { { prompt = IDS[1], completions = { sample.tokens } } }
    assert.same(sample.logprobs, model:completion_logprobs(groups, { activations = engine.activations }):totable())
  end)

  it("keep each weight's master when another optimizer writes to its neighbour", function()
    local function after_steps(model)
      local optimizers = {}
      for key, weight in model:parameters() do
        table.insert(optimizers, key:find("[qk]_proj") and rille.optim.adamw({ weight }, { lr = 1e-5 }) or nil)
      end
      for _ = 1, 3 do
        model:logprobs(IDS):sum():backward()
        for _, optimizer in ipairs(optimizers) do
          optimizer:step()
        end
      end
      return optimizers[1]:state()["weight.1"]:totable()
    end
    assert.same(after_steps(load_unfused(folder, {})), after_steps(load(folder, {})))
  end)

  it("take no more memory, and give it back", function()
    local before = memory.live()
    local function held(loader)
      local model = loader(folder, { rank = 4 })
      return model and memory.live() - before
    end
    local separate = held(load_unfused)
    assert.is_true(held(load) <= separate)
    assert.is_true(memory.live() - before < separate / 100)
  end)
end)
