-- Runs that start from an adapter or a checkpoint, in each way to cut a model, against one rank.
local flux = require("support.flux")
local layouts = require("support.layouts")
local recipes = require("support.recipes")
local rille = require("rille")

local first = layouts.alone("sft", { lora = 3, lr = 0.02 }).out

local function compare(recipe, common, ranks, flags)
  local run = layouts.complete(ranks, recipe, layouts.merged(common, flags))
  layouts.assert_alike(layouts.alone(recipe, common), run)
  return recipes.lines(run.out .. "/metrics.jsonl", "kl"), run
end

describe("--model ADAPTER has the adapter as it started for its KL reference under", function()
  for _, way in ipairs({
    { "sharding 2", 2, { shard = "full" } },
    { "#slow tensor 2 and sharding 2", 4, { ["tensor-parallel"] = 2, shard = "full" } },
    { "#slow stages 1,2", 3, { stages = "1,2" } },
  }) do
    it(way[1], function()
      local lines = compare("grpo", { model = first .. "/final/adapter", beta = 0.05 }, way[2], way[3])
      assert.equal(0, lines[1].kl)
      assert.is_true(lines[2].kl > 0)
    end)
  end
end)

describe("flow_grpo", function()
  it("#slow trains an adapter on in shards, from no KL", function()
    local model = flux.complete({ lora = 2, lr = 0.02, steps = 1 }).out .. "/final/adapter"
    local lines =
      compare("flow_grpo", flux.flags({ model = model, beta = 0.1, accumulation = 6 }), 2, { shard = "full" })
    assert.equal(0, lines[1].kl)
  end)
end)

describe("--model CHECKPOINT", function()
  it("of a full run loads in shards, and a sharded run's checkpoint loads as its final/", function()
    local model = layouts.alone("sft", {}).out .. "/checkpoints/step-2"
    local lines, run = compare("grpo", { model = model, beta = 0.05 }, 3, { shard = "full" })
    assert.equal(0, lines[1].kl)
    local final = layouts.tensors(run, "final/model.safetensors")
    for name, weight in rille.models.load(run.out .. "/checkpoints/step-2", { dtype = "f32" }):parameters() do
      assert.same(final[name]:totable(), weight:totable())
    end
  end)

  it("#slow of LoRA goes on in shards, and resumes to the bit", function()
    local flags = { model = first .. "/checkpoints/step-2", beta = 0.05, shard = "full", dtype = "bf16" }
    local whole, out =
      layouts.complete(2, "ppo", flags), layouts.complete(2, "ppo", layouts.merged(flags, { steps = 1 })).out
    layouts.complete(2, "ppo", layouts.merged(flags, { out = out, resume = true }))
    recipes.assert_same_run(whole.out, out, 2)
    assert.equal(0, layouts.metrics(whole)[1].kl)
  end)
end)
