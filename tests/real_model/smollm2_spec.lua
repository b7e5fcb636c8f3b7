-- A short run on the real default model, which is downloaded unless it is cached.
local command = require("support.command")
local files = require("support.files")
local recipes = require("support.recipes")
local rille = require("rille")

local MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

describe("SmolLM2", function()
  it("knows a capital", function()
    local engine = rille.rollout.new(rille.models.load(MODEL), rille.tokenizer.load(MODEL))
    assert.matches(
      "Paris",
      engine:generate({ "The capital of France is" }, { temperature = 0, max_new_tokens = 4 })[1].text
    )
  end)

  it("gets better at held-out words within a few on-policy steps", function()
    local out = files.folder()
    local flags = { "--steps=14", "--max-new-tokens=6", "--batch-size=6", "--eval-size=50", "--save-every=0" }
    local child = command.run({ "run", "grpo", "--out", out, "--keep-activations=0", unpack(flags) })
    assert.equal(0, child.status, child.stderr)
    local evaluations = recipes.lines(out .. "/metrics.jsonl", "eval_reward")
    assert.is_true(evaluations[2].eval_reward >= evaluations[1].eval_reward + 0.1, child.stdout)
    for _, line in ipairs(recipes.lines(out .. "/metrics.jsonl", "reward")) do
      assert.equal(0, line.logprob_mismatch)
    end
  end)
end)
