-- Users edit copies of the recipes, so a released recipe must go on working. The fixtures are those of commit c240c4f,
-- byte for byte: never edit them.
local command = require("support.command")
local files = require("support.files")
local flux = require("support.flux")
local fs = require("rille.base.fs")
local machines = require("support.machines")
local merged = require("support.merged")
local recipes = require("support.recipes")

local function released(recipe)
  return ("tests/fixtures/released_recipes/%s.lua"):format(recipe)
end

local function assert_same_file(expected, got, path)
  assert.is_true(fs.read(expected .. "/" .. path) == fs.read(got .. "/" .. path), path)
end

describe("the released recipe", function()
  local TEXT = { ["eval-data"] = recipes.DATA, ["micro-tokens"] = 40 }
  local NO_SAMPLING = { reward = false, ["max-new-tokens"] = false }
  for _, case in ipairs({
    { "grpo", "model", merged(TEXT, { beta = 0.1, updates = 2 }) },
    -- The default of --bootstrap has changed since.
    { "ppo", "model", merged(TEXT, { bootstrap = "on" }) },
    { "sft", "model", merged(TEXT, NO_SAMPLING) },
    { "flow_grpo", "diffusion_pytorch_model", flux.flags({ ["sampling-steps"] = 3, ["batch-size"] = 1 }) },
  }) do
    local recipe, weights, flags = unpack(case)
    it(recipe .. " trains to the bits of the built-in one", function()
      local built_in = recipes.complete(recipe, flags).out
      local copy = recipes.complete(released(recipe), flags).out
      assert.is_true(recipes.lines(copy .. "/metrics.jsonl", "grad_norm")[2].grad_norm > 0)
      assert_same_file(built_in, copy, ("final/%s.safetensors"):format(weights))
      assert_same_file(built_in, copy, "checkpoints/step-2/optimizer.safetensors")
    end)
  end

  for _, case in ipairs({
    { "grpo", "its reference model", { beta = 0.1, steps = 1, ["keep-activations"] = 0 } },
    { "ppo", "its critic and minibatches", { critic = "tests/fixtures/models/gpt2", minibatches = 4, steps = 1 } },
    { "flow_grpo", "its reference model", flux.flags({ beta = 0.1, ["sampling-steps"] = 3, steps = 1 }) },
  }) do
    local recipe, parts, flags = unpack(case)
    it(("%s has a memory plan that counts %s"):format(recipe, parts), function()
      local function planned(folder)
        local child = recipes.complete(machines.recipe(recipe, machines.container(1e9), folder), flags)
        return (select(2, machines.peak_and_plan(child)))
      end
      assert.equal(planned("recipes"), planned("tests/fixtures/released_recipes"))
    end)
  end

  it("flow_grpo refuses groups of one, from which it would learn nothing", function()
    local child = recipes.run(released("flow_grpo"), flux.flags({ ["group-size"] = 1 }))
    assert.equal(2, child.status)
    assert.matches("--group-size 1 leaves an image nothing to be compared with", child.stderr, 1, true)
  end)

  it("ppo_control trains to the bits of the built-in one", function()
    local function train(recipe)
      local out = files.folder() .. "/run"
      local flags = { "--envs=4", "--horizon=16", "--minibatches=2", "--eval-episodes=2", "--steps=2" }
      local child = command.run({ "run", recipe, "--out", out, unpack(flags) })
      assert.equal(0, child.status, child.stderr)
      return out
    end
    local copy = train(released("ppo_control"))
    assert.is_true(recipes.lines(copy .. "/metrics.jsonl", "grad_norm")[2].grad_norm > 0)
    assert_same_file(train("ppo_control"), copy, "final/policy.safetensors")
  end)

  it("rollout draws and scores the samples of the built-in one", function()
    local copy = recipes.complete(released("rollout"))
    assert.matches("Mean reward [%d.]+ over the [1-9]%d* samples", copy.stdout)
    assert_same_file(recipes.complete("rollout").out, copy.out, "samples.jsonl")
  end)
end)
