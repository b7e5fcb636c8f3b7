-- Whole runs with --device cuda, beside the same runs on the CPU.
local command = require("support.command")
local files = require("support.files")
local fixtures = require("support.models")
local flux = require("support.flux")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local numbers = require("support.numbers")
local recipes = require("support.recipes")
local rille = require("rille")
local with = require("support.merged")

local OWN_GEMM, CUBLASLT = { RILLE_CUDA_GEMM = "own" }, { RILLE_CUDA_GEMM = "cublaslt" }

local function on_gpu(recipe, flags, env)
  return recipes.complete(recipe, with(flags, { device = "cuda" }), { env = env })
end

local function lines(child, log)
  return recipes.lines(child.out .. "/" .. log .. ".jsonl")
end

local function assert_same_files(first, second, weights)
  assert.same(lines(first, "metrics"), lines(second, "metrics"))
  assert.is_true(fs.read(first.out .. "/final/" .. weights) == fs.read(second.out .. "/final/" .. weights))
end

-- Each device rounds in its own way; over a few updates in f32 that stays below a thousandth.
local function assert_close_metrics(expected, actual)
  local wanted, got = lines(expected, "metrics"), lines(actual, "metrics")
  assert.equal(#wanted, #got)
  for i, line in ipairs(wanted) do
    assert.same(json.keys(line), json.keys(got[i]))
    for key, value in pairs(line) do
      if type(value) == "number" then
        numbers.close(value, got[i][key], 1e-3 * math.max(1, math.abs(value)), ("%s in line %d"):format(key, i))
      else
        assert.same(value, got[i][key])
      end
    end
  end
end

-- Adam magnifies rounding in the few gradients near 0, so the weights' changes are compared as a whole.
local function assert_close_weights(expected, actual, model)
  local start = rille.safetensors.load(model .. "/model.safetensors")
  local wanted = rille.safetensors.load(expected.out .. "/final/model.safetensors")
  local moved, apart = 0, 0
  for name, tensor in pairs(rille.safetensors.load(actual.out .. "/final/model.safetensors")) do
    moved = moved + (wanted[name] - start[name]):square():sum():item()
    apart = apart + (wanted[name] - tensor):square():sum():item()
  end
  assert.is_true(moved > 0 and math.sqrt(apart / moved) < 0.01)
end

local function tokens(child)
  local list = {}
  for i, sample in ipairs(lines(child, "samples")) do
    list[i] = sample.tokens
  end
  return list
end

local function assert_on_policy(child)
  local steps = recipes.lines(child.out .. "/metrics.jsonl", "logprob_mismatch")
  assert.is_true(#steps > 1 and steps[1].grad_norm > 0 and steps[#steps].grad_norm > 0)
  for _, line in ipairs(steps) do
    assert.equal(0, line.logprob_mismatch)
  end
end

local WIDE = fixtures.wide()

for recipe, flags in pairs({
  grpo = {
    ["group-size"] = 4,
    steps = 3,
    lr = 1e-3,
    beta = 0.1,
    updates = 2,
    ["top-p"] = 0.9,
    ["keep-activations"] = 0,
  },
  ppo = { ["batch-size"] = 4, steps = 3, lr = 1e-3, ["micro-tokens"] = 40 },
}) do
  describe(recipe .. " on the GPU", function()
    local f32 = with(flags, { dtype = "f32" })
    local cpu
    setup(function()
      cpu = recipes.complete(recipe, f32)
    end)

    for gemm, env in pairs({ ["our own GEMM"] = OWN_GEMM, cuBLASLt = CUBLASLT }) do
      it("draws the CPU's samples and makes its updates, with and without graphs, through " .. gemm, function()
        local captured = on_gpu(recipe, f32, with(env, { RILLE_CUDA_CACHE = false }))
        assert.same(tokens(cpu), tokens(captured))
        assert_close_metrics(cpu, captured)
        assert_close_weights(cpu, captured, fixtures.path("llama"))
        assert_same_files(captured, on_gpu(recipe, with(f32, { ["graph-capture"] = "off" }), env), "model.safetensors")
      end)
    end

    it("is exactly on-policy through our own GEMM, in f32 and on tensor cores", function()
      assert_on_policy(on_gpu(recipe, f32, OWN_GEMM))
      local wide = with(flags, { model = WIDE, steps = 2, reward = recipes.reward("return calls % 2") })
      local captured = on_gpu(recipe, wide, OWN_GEMM)
      assert_on_policy(captured)
      local plain = on_gpu(recipe, with(wide, { ["graph-capture"] = "off" }), OWN_GEMM)
      assert_same_files(captured, plain, "model.safetensors")
    end)
  end)
end

describe("on the GPU,", function()
  it("a run on int8 is exactly on-policy", function()
    local flags = { quantize = "int8", lora = 2, ["keep-activations"] = 0, reward = recipes.reward("return calls % 2") }
    assert_on_policy(on_gpu("grpo", with(flags, { ["group-size"] = 2 }), OWN_GEMM))
  end)

  it("a run resumes to the same bits, and on the CPU too", function()
    local flags = { steps = 4, ["group-size"] = 4 }
    local whole, half = on_gpu("grpo", flags), on_gpu("grpo", with(flags, { steps = 2 }))
    assert_same_files(whole, on_gpu("grpo", with(flags, { out = half.out, resume = true })), "model.safetensors")
    local moved = recipes.complete("grpo", with(flags, { out = half.out, resume = true, steps = 5, device = "cpu" }))
    assert.matches("note: the hardware changes from .+ to " .. rille.isa(), moved.stderr)
    assert.equal(5, #lines(moved, "metrics"))
  end)

  it("a micro-batch's size is chosen anew for other hardware, and for a run that only copies the options", function()
    local function micro_tokens(child)
      return json.read(child.out .. "/config.json").micro_tokens
    end
    local flags = { steps = 1, ["group-size"] = 2, ["cache-tokens"] = 1000 }
    local first = on_gpu("grpo", flags)
    local chosen, resume = micro_tokens(first), with(flags, { out = first.out, resume = true })
    assert.is_true(chosen > 2048)
    local copy = recipes.complete("grpo", with(flags, { config = first.out .. "/config.json", device = "cpu" }))
    assert.equal(2048, micro_tokens(copy))
    local resumed = on_gpu("grpo", with(resume, { steps = 2 }))
    assert.equal(chosen, micro_tokens(resumed))
    assert.is_nil(resumed.stderr:find("micro-tokens changes", 1, true))
    assert.equal(2048, micro_tokens(recipes.complete("grpo", with(resume, { steps = 3, device = "cpu" }))))
    assert.equal(chosen, micro_tokens(on_gpu("grpo", with(resume, { steps = 4 }))))
    local edited =
      files.write("config.json", json.encode(with(json.read(first.out .. "/config.json"), { micro_tokens = 99 })))
    assert.equal(99, micro_tokens(on_gpu("grpo", with(flags, { config = edited }))))
    local given = on_gpu("grpo", with(flags, { ["micro-tokens"] = 300 }))
    local moved = recipes.complete("grpo", with(resume, { out = given.out, steps = 2, device = "cpu" }))
    assert.equal(300, micro_tokens(moved))
  end)

  for name, case in pairs({
    ["sft with LoRA and recomputation"] = {
      "sft",
      lora = 2,
      recompute = true,
      reward = false,
      ["max-new-tokens"] = false,
    },
    ["dpo with an SFT term"] = with(recipes.on_rows(nil, { ["sft-weight"] = 1, ["eval-size"] = 1 }), { "dpo" }),
    ["reward_model with LoRA"] = with(recipes.on_rows(nil, { lora = 2, ["eval-size"] = 1 }), { "reward_model" }),
    distill = { "distill", teacher = fixtures.with_tokenizer("qwen3"), reward = false, beta = 0.5, ["min-p"] = 0.1 },
    rollout = { "rollout", steps = false, lr = false },
    ["gspo with kept activations"] = { "grpo", loss = "gspo", ["keep-activations"] = 400, ["group-size"] = 4 },
    ["ppo with LoRA and a separate critic"] = { "ppo", lora = 2, critic = fixtures.path("llama") },
    ["grpo with episodes"] = {
      "grpo",
      ["group-size"] = 4,
      episode = files.write(
        "episode.lua",
        'return function(e) e:generate({ max_new_tokens = 2 }) rille.async.sleep(0) e:append("ok") e:generate() end'
      ),
    },
  }) do
    it(name .. " matches the CPU", function()
      local recipe, flags = case[1], with(case, { dtype = "f32" })
      flags[1], flags.lr = nil, flags.lr == nil and 1e-3
      assert_close_metrics(recipes.complete(recipe, flags), on_gpu(recipe, flags))
    end)
  end

  it("sampling can run ahead of training", function()
    local child = on_gpu("grpo", { steps = 4, ["max-staleness"] = 2, ["group-size"] = 4 }, OWN_GEMM)
    for _, line in ipairs(lines(child, "metrics")) do
      assert.equal(0, line.logprob_mismatch)
    end
    assert.equal(4, #lines(child, "metrics"))
  end)

  it("a failure is still named when the GPU then fails the checkpoint too", function()
    local stray = 'rille.ones({ 2 }):index_select(1, { 7 }) error("the first cause")'
    local reward = recipes.reward("if calls == 3 then " .. stray .. " end return calls % 2")
    local child = recipes.run("grpo", { device = "cuda", reward = reward, ["batch-size"] = 1, ["group-size"] = 2 })
    assert.equal(1, child.status)
    assert.matches("Step 1 could not be saved: gather: index holds 7.*\nrille: .*the first cause", child.stderr)
  end)

  it("a program that loads a run's options from its config.json gets their device", function()
    local out = on_gpu("grpo", { steps = 1, ["group-size"] = 2, lora = 2, ["eval-data"] = recipes.DATA }).out
    local child = command.run({ "run", "examples/sentiment/compare.lua", out })
    assert(child.status == 0, child.stderr)
  end)

  it("--profile lists the kernels", function()
    assert.matches("rollout +attention +%d+", on_gpu("grpo", { steps = 1, profile = true }).stdout)
  end)

  for _, environment in ipairs({ "CartPole-v1", "Pendulum-v1" }) do
    it("ppo_control matches the CPU on " .. environment .. ", with and without graphs, and resumes", function()
      local function run(out, ...)
        local sizes = { "--envs=4", "--horizon=12", "--epochs=2", "--minibatches=2", "--eval-every=0", "--steps=2" }
        local arguments = { "run", "ppo_control", "--env", environment, "--out", out, "--lr-schedule=constant" }
        table.move(sizes, 1, #sizes, #arguments + 1, arguments)
        local child =
          command.run(table.move({ ... }, 1, select("#", ...), #arguments + 1, arguments), { env = OWN_GEMM })
        assert(child.status == 0, child.stderr)
        return { out = out }
      end
      local folder = files.folder()
      local captured = run(folder .. "/captured", "--device=cuda")
      assert_close_metrics(run(folder .. "/cpu"), captured)
      assert_on_policy(captured)
      run(folder .. "/plain", "--device=cuda", "--graph-capture=off", "--steps=1")
      assert_same_files(captured, run(folder .. "/plain", "--resume"), "policy.safetensors")
    end)
  end

  it("a control policy is evaluated as on the CPU", function()
    local function evaluation(device)
      local out = files.folder() .. "/run"
      command.run({ "run", "ppo_control", "--steps=0", "--eval-episodes=3", "--out", out, "--device", device })
      return lines({ out = out }, "metrics")
    end
    assert.same(evaluation("cpu"), evaluation("cuda"))
  end)
end)

describe("flow_grpo on the GPU", function()
  local flags = flux.flags({ height = 8, width = 8, ["sampling-steps"] = 3, ["batch-size"] = 1, accumulation = 2 })

  it("has the CPU's metrics, with an average of the weights and an evaluation", function()
    local more = with(flags, { ema = 0.5, ["eval-every"] = 2, ["eval-size"] = 1, ["eval-samples"] = 2, epsilon = 1 })
    assert_close_metrics(recipes.complete("flow_grpo", more), on_gpu("flow_grpo", more))
  end)

  it("is exactly on-policy in bf16 through our own GEMM, with adapters and a classifier", function()
    local reward = { reward = "classifier", classifier = flux.FOLDER .. "/classifier" }
    assert_on_policy(
      on_gpu("flow_grpo", with(with(flags, reward), { dtype = "bf16", lora = 2, ["micro-tokens"] = 1 }), OWN_GEMM)
    )
  end)
end)
