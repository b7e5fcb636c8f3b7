local command = require("support.command")
local files = require("support.files")
local fs = require("rille.base.fs")
local recipes = require("support.recipes")

describe("examples/custom_op", function()
  local SCRIPT = "examples/custom_op/snake.lua"

  it("passes its gradient check, and fits the wave", function()
    local child = command.run({ "run", SCRIPT })
    assert.equal(0, child.status, child.stderr)
    assert.is_true(tonumber(child.stdout:match("step 1  loss (%S+)")) > 0.3, child.stdout)
    assert.is_true(tonumber(child.stdout:match("step 400  loss (%S+)")) < 0.01, child.stdout)
  end)

  it("fails that check when either gradient is wrong", function()
    for right, wrong in pairs({ ["%(wave %+ 1%)"] = "wave", ["%(grad %* by_a%)"] = "by_a" }) do
      local child = command.run({ "run", files.write("wrong.lua", (fs.read(SCRIPT):gsub(right, wrong))) })
      assert.matches("by backward, but %S+ by finite differences", child.stderr)
    end
  end)
end)

describe("examples/custom_loss", function()
  local RECIPE = "examples/custom_loss/best_and_worst.lua"

  it("raises the reward, and saves the model", function()
    local child = recipes.complete(RECIPE, { steps = 30, ["batch-size"] = 4 })
    local lines = recipes.lines(child.out .. "/metrics.jsonl", "reward")
    assert.is_true(lines[1].reward < 0.3 and lines[30].reward > 0.7, child.stdout)
    assert.equal("file", fs.kind(child.out .. "/final/model.safetensors"))
  end)

  it("learns nothing from samples that are unscored or score alike", function()
    local child = recipes.complete(RECIPE, { reward = recipes.reward("return calls % 3 > 0 and 1 or nil") })
    assert.is_false(recipes.lines(child.out .. "/metrics.jsonl", "reward")[2].updated)
  end)
end)
