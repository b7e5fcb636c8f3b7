-- The recipes in parallel layouts on GPUs, against one GPU, in f32. On the emulator, those tagged `slow` are left
-- to `make test-all`.
local flux = require("support.flux")
local gpus = require("support.gpus")
local layouts = require("support.layouts")

local on = gpus.specs(it)

-- Only our own GEMM promises a token the same bits in sampling and in training.
require("luv").os_setenv("RILLE_CUDA_GEMM", "own")

local COMMON = { device = "cuda" }

-- A name, the ranks, the flags, and whether sampled and trained log-probs keep the same bits.
local function matches_one_gpu(recipe, layout)
  on(layout[2], layout[1], function()
    local run = layouts.complete(layout[2], recipe, layouts.merged(COMMON, layout[3]), {})
    layouts.assert_alike(layouts.alone(recipe, COMMON), run)
    for _, line in ipairs(layouts.metrics(run)) do
      assert.is_true(line.grad_norm > 0.01)
      assert.is_true(line.logprob_mismatch <= (layout.exact and 0 or 1e-5))
    end
  end)
end

describe("grpo matches one GPU under", function()
  for _, layout in ipairs({
    { "#slow data parallelism", 2, {}, exact = true },
    { "#slow full sharding", 2, { shard = "full" }, exact = true },
    { "full sharding with offload", 2, { shard = "full", offload = true }, exact = true },
    { "#slow tensor parallelism", 2, { ["tensor-parallel"] = 2 } },
    { "#slow a ring", 2, { ring = 2 } },
    { "stages 1,2", 3, { stages = "1,2" } },
    { "#slow offload", 1, { offload = true }, exact = true },
    { "#slow stages 1,1", 2, { stages = "1,1" } },
    { "#slow a ring", 3, { ring = 3 } },
    { "#slow hybrid_zero2", 4, { shard = "hybrid_zero2", ["shard-size"] = 2 }, exact = true },
    { "#slow Ulysses, a ring and sharding", 4, { ulysses = 2, ring = 2, shard = "full" } },
    { "#slow sharding over all", gpus.count, { shard = "full" }, exact = true },
  }) do
    matches_one_gpu("grpo", layout)
  end
end)

describe("ppo matches one GPU under", function()
  matches_one_gpu("ppo", { "#slow Ulysses with sharding", 2, { ulysses = 2, shard = "full" } })
end)

describe("flow_grpo matches one GPU under", function()
  on(2, "#slow Ulysses with sharding", function()
    local flags = flux.flags(COMMON, { height = 8, width = 8, ["sampling-steps"] = 3, ["batch-size"] = 1, steps = 1 })
    local run = layouts.complete(2, "flow_grpo", layouts.merged(flags, { ulysses = 2, shard = "full" }), {})
    layouts.assert_alike(layouts.alone("flow_grpo", flags), run)
    assert.equal(0, layouts.metrics(run)[1].logprob_mismatch)
  end)
end)

describe("a sharded run", function()
  on(2, "#slow resumes from one GPU's checkpoint", function()
    local half = layouts.complete(1, "grpo", layouts.merged(COMMON, { steps = 1 }))
    local flags = layouts.merged(COMMON, { out = half.out, resume = true, shard = "full" })
    layouts.assert_alike(layouts.alone("grpo", COMMON), layouts.complete(2, "grpo", flags))
  end)

  on(2, "is exactly on-policy in bf16", function()
    local lines =
      layouts.metrics(layouts.complete(2, "grpo", layouts.merged(COMMON, { dtype = "bf16", shard = "full" })))
    assert.equal(2, #lines)
    for _, line in ipairs(lines) do
      assert.same({ 0, true }, { line.logprob_mismatch, line.updated })
    end
  end)
end)
