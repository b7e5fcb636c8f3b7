-- DPO, reward models and distillation in the ways to cut a model. trl_losses_spec.lua has DDP and FSDP.
local layouts = require("support.layouts")
local models = require("support.models")

local TEACHER = models.with_tokenizer("qwen3")

local function compare(recipe, common, ranks, flags)
  local run = layouts.complete(ranks, recipe, layouts.merged(common, flags))
  layouts.assert_alike(layouts.alone(recipe, common), run)
  return run
end

describe("as on one rank:", function()
  for _, case in ipairs({
    { "distill with Ulysses", "distill", { teacher = TEACHER }, 2, { ulysses = 2 } },
    { "reward_model with LoRA and tensor parallelism", "reward_model", { lora = 2 }, 2, { ["tensor-parallel"] = 2 } },
    { "#slow reward_model with a ring", "reward_model", {}, 2, { ring = 2 } },
    { "#slow reward_model in stages", "reward_model", {}, 2, { stages = "1,1" } },
    { "#slow reward_model with offload", "reward_model", {}, 1, { offload = true } },
    { "#slow distill in stages", "distill", { teacher = TEACHER }, 2, { stages = "1,1" } },
    { "#slow distill with tensor parallelism", "distill", { teacher = TEACHER }, 2, { ["tensor-parallel"] = 2 } },
    { "#slow KTO in stages", "dpo", { loss = "kto" }, 2, { stages = "1,1" } },
    { "#slow DPO with a ring", "dpo", { ["sft-weight"] = 1 }, 2, { ring = 2 } },
  }) do
    it(case[1], function()
      compare(unpack(case, 2))
    end)
  end

  it("GRPO in shards, on the adapter of a reward model that was trained in shards", function()
    local judge = compare("reward_model", { lora = 2 }, 2, { shard = "full" }).out .. "/final/adapter"
    compare("grpo", { reward = "model:" .. judge }, 2, { shard = "full" })
  end)
end)
