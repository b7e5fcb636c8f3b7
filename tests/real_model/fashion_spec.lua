-- A short form of the image demonstration, on the real Fashion-MNIST.
local command = require("support.command")
local files = require("support.files")
local json = require("rille.json")
local recipes = require("support.recipes")

describe("the image demonstration", function()
  it("learns to draw garments, and GRPO makes the judge see the prompted ones more often", function()
    local out = files.folder()
    local child = command.run({
      "run",
      "flow_grpo",
      "--out",
      out,
      "--pretrain-steps=300",
      "--steps=25",
      "--ema=0",
      "--eval-samples=50",
    })
    assert.equal(0, child.status, child.stderr)
    local made = json.read(out .. "/demo/demo.json")
    assert.is_true(made.classifier_accuracy > 0.8 and made.judge_accuracy > 0.85, child.stderr)
    local before, after = unpack(recipes.lines(out .. "/metrics.jsonl", "eval_judged"))
    assert.is_true(before.eval_judged > 0.4 and after.eval_judged > before.eval_judged + 0.02, child.stdout)
  end)
end)
