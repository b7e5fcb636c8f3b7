-- A short form of the image demonstration, on the real Fashion-MNIST.
local command = require("support.command")
local files = require("support.files")
local json = require("rille.base.json")
local recipes = require("support.recipes")

describe("#slow the image demonstration", function()
  it("learns to draw garments that the judge recognises, and GRPO raises their reward", function()
    local out, flags =
      files.folder(), { "--pretrain-steps=600", "--steps=60", "--eval-every=60", "--ema=0", "--beta=0" }
    local child = command.run({ "run", "flow_grpo", "--out", out, unpack(flags) })
    assert.equal(0, child.status, child.stderr)
    local made = json.read(out .. "/demo/demo.json")
    assert.is_true(made.classifier_accuracy > 0.8 and made.judge_accuracy > 0.85, child.stderr)
    local before, after = unpack(recipes.lines(out .. "/metrics.jsonl", "eval_judged"))
    assert.is_true(before.eval_judged > 0.5 and after.eval_judged > 0.5, child.stdout)
    assert.is_true(after.eval_reward > before.eval_reward + 0.04, child.stdout)
  end)
end)
