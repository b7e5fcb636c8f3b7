-- The families' own parts on several ranks, against one rank.
local layouts = require("support.layouts")
local models = require("support.models")
local recipes = require("support.recipes")

local FSDP, TENSOR = { shard = "full" }, { ["tensor-parallel"] = 2 }

local folders = {}
local function flags_for(name, more)
  folders[name] = folders[name] or models.with_tokenizer(name)
  return layouts.merged({ model = folders[name] }, more or {})
end

describe("several ranks match one:", function()
  for title, case in pairs({
    ["FSDP with shared keys and per-layer inputs"] = { "gemma4", FSDP, { recompute = true }, is_exact = true },
    ["FSDP with recurrent layers"] = { "qwen3_5", FSDP, is_exact = true },
    ["FSDP with experts"] = { "qwen3_moe", FSDP, is_exact = true },
    ["FSDP with LoRA on experts"] = { "qwen3_moe", FSDP, { lora = 2 }, is_exact = true },
    ["DDP with LoRA on int8"] = { "qwen3_moe", {}, { lora = 2, quantize = "int8", beta = 0.1 }, is_exact = true },
    ["tensor parallelism with gates and convolutions"] = { "lfm3", TENSOR, { lora = 2 } },
    ["tensor parallelism with recurrent layers"] = { "qwen3_5", TENSOR },
    ["tensor parallelism with one key head and experts"] = { "gemma4_text", TENSOR },
    ["tensor parallelism with fused projections"] = { "phi3_long", TENSOR },
    ["tensor parallelism with whole attention"] = { "phi3", TENSOR },
    ["Ulysses with a window and shared keys"] = { "gemma4", { ulysses = 2 } },
    ["a pipeline with a window in the middle"] = { "lfm3", { stages = "1,1" } },
    ["a pipeline with recurrent layers"] = { "qwen3_5", { stages = "1,1" } },
  }) do
    it(title, function()
      local flags = flags_for(case[1], case[3])
      local run = layouts.complete(2, "grpo", layouts.merged(flags, case[2]))
      layouts.assert_alike(layouts.alone("grpo", flags), run)
      for _, line in ipairs(recipes.lines(run.out .. "/metrics.jsonl", "grad_norm")) do
        assert.is_true(line.grad_norm > 0)
        assert.is_true(line.logprob_mismatch <= (case.is_exact and 0 or 1e-5))
      end
    end)
  end
end)

describe("a layout that cannot work is refused by name:", function()
  for expected, case in pairs({
    ["--ring cannot cut a sequence for the convolution or recurrent layers"] = { "qwen3_5", { ring = 2 } },
    ["--ring does not work with the sliding window"] = { "mistral", { ring = 2 } },
    ["--quantize needs whole weights on each rank"] = { "mistral", { shard = "full", lora = 2, quantize = "int8" } },
    ["--stages passes only hidden states on"] = { "gemma4", { stages = "1,1" } },
  }) do
    it(expected, function()
      local child = layouts.start(2, "grpo", flags_for(case[1], case[2])).wait()
      assert.not_equal(0, child.status)
      assert.matches(expected, child.stderr, 1, true)
    end)
  end
end)
