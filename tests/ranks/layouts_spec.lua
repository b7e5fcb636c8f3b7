-- Each parallel layout against one rank, with real processes, in f32. What is tagged `slow` is covered in brief by
-- pairwise_spec.lua, or by a layout here that includes it.
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local layouts = require("support.layouts")
local models = require("support.models")
local recipes = require("support.recipes")

-- A name, the ranks, the flags, and whether sampled and trained log-probs keep the same bits.
local LAYOUTS = {
  { "#slow data parallel 2", 2, {}, exact = true },
  { "#slow full sharding 4", 4, { shard = "full" }, exact = true },
  { "#slow hybrid_full 2 x 2", 4, { shard = "hybrid_full", ["shard-size"] = 2 }, exact = true },
  { "hybrid_zero2 2 x 2", 4, { shard = "hybrid_zero2", ["shard-size"] = 2 }, exact = true },
  { "sharding 3 with offload", 3, { shard = "hybrid_full", offload = true }, exact = true },
  { "#slow tensor 2", 2, { ["tensor-parallel"] = 2 } },
  { "#slow Ulysses 2", 2, { ulysses = 2 } },
  { "#slow ring 2", 2, { ring = 2 } },
  { "#slow ring 3", 3, { ring = 3 } },
  { "Ulysses 2 x ring 2", 4, { ulysses = 2, ring = 2 } },
  { "#slow stages 1,2", 3, { stages = "1,2" } },
  { "#slow stages 1,4", 5, { stages = "1,4" } },
  { "stages 1,1,2", 4, { stages = "1,1,2" } },
  { "sharding 4 with ring 2", 4, { shard = "full", ring = 2 } },
  { "#slow sharding 2 with tensor 2", 4, { shard = "full", ["tensor-parallel"] = 2 } },
  { "tensor 2 with Ulysses 2", 4, { ["tensor-parallel"] = 2, ulysses = 2 } },
}

local function compare(recipe, common, ranks, flags)
  local run = layouts.complete(ranks, recipe, layouts.merged(common, flags))
  layouts.assert_alike(layouts.alone(recipe, common), run)
  return run
end

for _, recipe in ipairs({ "grpo", "ppo" }) do
  describe((recipe == "ppo" and "#slow " or "") .. recipe .. " matches one rank under", function()
    for _, layout in ipairs(LAYOUTS) do
      it(layout[1], function()
        local run = compare(recipe, { beta = 0.05, ["eval-data"] = recipes.DATA }, layout[2], layout[3])
        for _, line in ipairs(recipes.lines(run.out .. "/metrics.jsonl", "grad_norm")) do
          assert.is_true(line.grad_norm > 0.01)
          assert.is_true(line.logprob_mismatch <= (layout.exact and 0 or 1e-5))
        end
      end)
    end
  end)
end

local function assert_same_final(expected, got, path)
  local weights = layouts.tensors(got, path)
  for name, weight in pairs(layouts.tensors(expected, path)) do
    assert.same(weight:shape(), weights[name]:shape())
    assert.is_true(models.gap(weight, weights[name]) < 1e-3, name) -- one update, as where a gradient is all noise
    assert.is_true((weight - weights[name]):abs():mean():item() < 1e-5, name)
    weights[name] = nil
  end
  assert.is_nil(next(weights))
end

local WAYS_TO_CUT = {
  { "tensor 2 and sharding 2", 4, { ["tensor-parallel"] = 2, shard = "full" } },
  { "stages 1,2", 3, { stages = "1,2" } },
}

for _, layout in ipairs(WAYS_TO_CUT) do
  describe("under " .. layout[1], function()
    for _, name in ipairs({ "gpt2", "qwen2", "qwen3", "llama3" }) do
      it((name == "gpt2" and "" or "#slow ") .. name .. " trains and is saved as on one rank", function()
        local common = { model = layouts.model(name) }
        local run = compare("grpo", common, layout[2], layout[3])
        local final, state = layouts.tensors(run, "final/model.safetensors"), layouts.state(run, 2)
        assert.same(
          json.keys(layouts.tensors(layouts.alone("grpo", common), "final/model.safetensors")),
          json.keys(final)
        )
        for key, weight in pairs(final) do
          assert.equal(0, models.gap(weight, state["weight." .. key]), key)
        end
      end)
    end

    for _, name in ipairs({ "gpt2", "llama3" }) do
      it(
        (name == "llama3" and "" or "#slow ")
          .. "LoRA on "
          .. name
          .. " does, with a reference, two updates and recomputation",
        function()
          local common = { model = layouts.model(name), lora = 3, beta = 0.1, updates = 2, loss = "gspo" }
          local run = compare("grpo", common, layout[2], layouts.merged(layout[3], { ["recompute-fraction"] = 0.5 }))
          assert_same_final(layouts.alone("grpo", common), run, "final/model.safetensors")
          assert_same_final(layouts.alone("grpo", common), run, "final/adapter/adapter_model.safetensors")
        end
      )
    end

    it("#slow PPO's separate critic does", function()
      local common = { critic = layouts.model("qwen3"), ["critic-lr"] = 1e-3 }
      local run = compare("ppo", common, layout[2], layout[3])
      assert_same_final(layouts.alone("ppo", common), run, "final/critic/model.safetensors")
    end)

    it("weight decay spares the same weights, in the policy and in the critic", function()
      local common = { critic = layouts.model("gpt2"), ["critic-lr"] = 1e-3, ["weight-decay"] = 10 }
      compare("ppo", common, layout[2], layout[3])
    end)

    it("#slow supervised fine-tuning does", function()
      compare("sft", { ["eval-data"] = recipes.DATA }, layout[2], layout[3])
    end)
  end)
end

describe("recomputation", function()
  it("works round a ring", function()
    compare("grpo", {}, 2, { ring = 2, recompute = true })
  end)
end)

describe("offload", function()
  it("works on a single rank", function()
    compare("grpo", {}, 1, { offload = true })
  end)
end)

describe("in bf16", function()
  for _, shard in ipairs({ "none", "full" }) do
    it("#slow sampled and trained log-probs keep the same bits with --shard " .. shard, function()
      local run = layouts.complete(2, "grpo", { dtype = "bf16", shard = shard, steps = 3 })
      for _, line in ipairs(layouts.metrics(run)) do
        assert.same({ 0, true }, { line.logprob_mismatch, line.updated })
      end
    end)
  end

  local hybrid = { shard = "hybrid_full", ["shard-size"] = 2, ring = 2 }
  for _, layout in ipairs({ { 3, { stages = "1,2" } }, { 4, hybrid } }) do
    it(("#slow a run on %d ranks repeats to the bit"):format(layout[1]), function()
      local function weights()
        local run = layouts.complete(layout[1], "ppo", layouts.merged(layout[2], { dtype = "bf16" }), {})
        return fs.read(run.out .. "/checkpoints/step-2/optimizer.safetensors")
      end
      assert.is_true(weights() == weights())
    end)
  end
end)
