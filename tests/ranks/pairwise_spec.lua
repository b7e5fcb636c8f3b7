-- Layouts, recipes, models, LoRA and precisions against one rank, in cases that put every two of them together.
-- layouts_spec.lua combines the layouts with each other, on more ranks.
local json = require("rille.base.json")
local layouts = require("support.layouts")
local pairwise = require("support.pairwise")
local recipes = require("support.recipes")

-- `exact`: sampled and trained log-probs keep the same bits.
local LAYOUTS = {
  DDP = { ranks = 2, flags = {}, exact = true },
  FSDP = { ranks = 2, flags = { shard = "full" }, exact = true },
  ["tensor parallel"] = { ranks = 2, flags = { ["tensor-parallel"] = 2 } },
  Ulysses = { ranks = 2, flags = { ulysses = 2 } },
  ring = { ranks = 2, flags = { ring = 2 } },
  pipeline = { ranks = 3, flags = { stages = "1,2" } },
}
-- PPO makes one update a step, since the first checkpoint must show whose first gradient was only rounding noise. With
-- normalised returns, that of the critic's bias would be.
local RECIPES = {
  grpo = { beta = 0.05 },
  ppo = { beta = 0.05, epochs = 1, minibatches = 1, ["value-norm"] = "off" },
  sft = { ["eval-data"] = recipes.DATA },
}
local TUNINGS = { full = {}, LoRA = { lora = 3 } }
local MODELS = { "gpt2", "llama3", "qwen2", "qwen3" }
local FACTORS = { json.keys(LAYOUTS), json.keys(RECIPES), MODELS, json.keys(TUNINGS), { "f32", "bf16" } }

-- Where matrices are split, bf16 rounds otherwise and so would draw other samples. There it goes with sft.
local CASES = {
  { "DDP", "sft", "gpt2", "full", "f32" },
  { "DDP", "sft", "llama3", "LoRA", "bf16" },
  { "DDP", "ppo", "qwen2", "full", "f32" },
  { "DDP", "grpo", "qwen3", "LoRA", "f32" },
  { "FSDP", "grpo", "gpt2", "full", "f32" },
  { "FSDP", "grpo", "llama3", "LoRA", "bf16" },
  { "FSDP", "sft", "qwen2", "LoRA", "f32" },
  { "FSDP", "ppo", "qwen3", "full", "f32" },
  { "tensor parallel", "sft", "gpt2", "LoRA", "f32" },
  { "tensor parallel", "ppo", "llama3", "full", "f32" },
  { "tensor parallel", "grpo", "qwen2", "LoRA", "f32" },
  { "tensor parallel", "sft", "qwen3", "full", "bf16" },
  { "Ulysses", "sft", "gpt2", "full", "f32" },
  { "Ulysses", "ppo", "llama3", "LoRA", "f32" },
  { "Ulysses", "grpo", "qwen2", "LoRA", "bf16" },
  { "Ulysses", "grpo", "qwen3", "full", "f32" },
  { "ring", "ppo", "gpt2", "LoRA", "bf16" },
  { "ring", "sft", "llama3", "LoRA", "f32" },
  { "ring", "grpo", "qwen2", "full", "f32" },
  { "ring", "ppo", "qwen3", "full", "f32" },
  { "pipeline", "sft", "gpt2", "LoRA", "bf16" },
  { "pipeline", "grpo", "llama3", "full", "f32" },
  { "pipeline", "sft", "qwen2", "full", "f32" },
  { "pipeline", "ppo", "qwen3", "LoRA", "f32" },
}

local function steps_of(run)
  return recipes.lines(run.out .. "/metrics.jsonl", "grad_norm")
end

-- In bf16 each rounding errs by up to 0.4%, and two runs soon part, so the first step's whole gradient is compared.
-- AdamW's mean is that gradient, clipped and scaled. A rank's share that is lost or doubled would move it by far more.
local function assert_same_gradient(expected, got)
  local state = layouts.state(got, 1)
  local size, gap = 0, 0
  for key, mean in pairs(layouts.state(expected, 1)) do
    if key:match("^mean%.") then
      size = size + mean:square():sum():item()
      gap = gap + (mean - state[key]):square():sum():item()
    end
  end
  assert.is_true(math.sqrt(gap / size) < 0.05, math.sqrt(gap / size))
  local norm = steps_of(expected)[1].grad_norm
  assert.near(norm, steps_of(got)[1].grad_norm, 0.05 * norm)
end

describe("the cases", function()
  it("have every pair of settings", function()
    assert.same({}, pairwise.missing(FACTORS, CASES))
  end)

  it("would be missed if they were left out", function()
    local cases = { { "a", "x" }, { "a", "y" }, { "b", "x" } }
    assert.same({ "b with y" }, pairwise.missing({ { "a", "b" }, { "x", "y" } }, cases))
  end)
end)

describe("several ranks match one:", function()
  for _, case in ipairs(CASES) do
    local layout, recipe, model, tuning, dtype = LAYOUTS[case[1]], unpack(case, 2)
    it(table.concat(case, ", "), function()
      local flags = layouts.merged(RECIPES[recipe], TUNINGS[tuning], { model = layouts.model(model), dtype = dtype })
      flags.steps = dtype == "bf16" and 1 or 2
      local run = layouts.complete(layout.ranks, recipe, layouts.merged(flags, layout.flags))
      local assert_matches = dtype == "f32" and layouts.assert_alike or assert_same_gradient
      assert_matches(layouts.alone(recipe, flags), run)
      for _, line in ipairs(steps_of(run)) do
        assert.is_true(line.grad_norm > 0)
        if recipe ~= "sft" and layout.exact then
          assert.equal(0, line.logprob_mismatch)
        elseif recipe ~= "sft" and dtype == "f32" then
          assert.is_true(line.logprob_mismatch <= 1e-5, line.logprob_mismatch)
        end
      end
    end)
  end
end)
