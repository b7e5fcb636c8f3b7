-- Run folders that earlier releases wrote. Never write them again: a later format gets a folder of its own.
local command = require("support.command")
local files = require("support.files")
local fs = require("rille.base.fs")
local models = require("support.models")
local recipes = require("support.recipes")
local rille = require("rille")

describe("a run folder of format 1", function()
  local FOLDER = "tests/fixtures/format-1"

  local function resumed(steps, recipe, out)
    out = out or files.copy(FOLDER .. "/" .. (recipe or "run"))
    local child = command.run({ "run", recipe or "grpo", "--resume", "--out", out, "--steps", steps })
    assert.equal(0, child.status, child.stderr)
    assert.matches("after step 2", child.stderr)
    return out
  end

  it("gives back the weights of its checkpoint, and keeps its logs", function()
    local out, stored = resumed("2"), rille.safetensors.load(FOLDER .. "/run/checkpoints/step-2/optimizer.safetensors")
    for name, weight in rille.models.load(out .. "/final", { dtype = "f32" }):parameters() do
      assert.equal(0, models.gap(stored["weight." .. name], weight), name)
    end
    for _, log in ipairs({ "/metrics.jsonl", "/samples.jsonl" }) do
      assert.equal(fs.read(FOLDER .. "/run" .. log), fs.read(out .. log))
    end
    assert.equal(0, command.run({ "report", out }).status)
  end)

  it("goes on as the release that wrote it did", function()
    local expected, got = recipes.lines(FOLDER .. "/continued.jsonl"), recipes.lines(resumed("4") .. "/metrics.jsonl")
    assert.same({ 4, 4 }, { #expected, #got })
    for step, line in ipairs(expected) do
      for _, name in ipairs({ "reward", "entropy", "grad_norm" }) do
        assert.near(line[name], got[step][name], 1e-3 * line[name])
      end
    end
  end)

  -- The run of sft is in bf16, where ISAs and the rounding of weights differ in the third digit.
  local RECIPES = {
    sft = { "loss", "grad_norm", tolerance = 2e-2 },
    ppo = { "reward", "value_loss", "grad_norm", "beta" },
    rollout = { "reward", "entropy" },
    ppo_control = { "loss", "entropy", "explained_variance" },
    flow_grpo = { "reward", "grad_norm" },
  }
  for recipe, names in pairs(RECIPES) do
    it(("of %s goes on as that release did"):format(recipe), function()
      local out = resumed("3", recipe)
      local expected = recipes.lines(("%s/%s-continued.jsonl"):format(FOLDER, recipe), names[1])
      local got = recipes.lines(out .. "/metrics.jsonl", names[1])
      assert.same({ 3, 3 }, { #expected, #got })
      for _, name in ipairs(names) do
        assert.near(expected[3][name], got[3][name], (names.tolerance or 1e-3) * math.abs(expected[3][name]), name)
      end
      assert.equal(0, command.run({ "report", out }).status)
    end)
  end

  it("stays as it is when it has no step to do", function()
    assert.same(files.contents(FOLDER .. "/flow_grpo"), files.contents(resumed("2", "flow_grpo")))
  end)

  it("has its own files replaced and pruned, and a user's kept", function()
    local out = files.copy(FOLDER .. "/flow_grpo")
    fs.write(out .. "/final/adapter/README.md", "mine")
    resumed("3", "flow_grpo", out)
    assert.equal(0, command.run({ "run", "flow_grpo", "--resume", "--out", out, "--steps", "4" }).status)
    assert.same(
      { "README.md", "adapter_config.json", "pytorch_lora_weights.safetensors" },
      fs.list(out .. "/final/adapter")
    )
    assert.same({ "step-3", "step-4" }, fs.list(out .. "/checkpoints"))
  end)

  it("refuses data of another size, and another base model", function()
    local out, model = files.copy(FOLDER .. "/ppo"), files.copy("tests/fixtures/models/llama")
    for flag, other in pairs({ ["--data"] = recipes.DATA, ["--model"] = model }) do
      local child = command.run({ "run", "ppo", "--resume", "--out", out, "--steps", "3", flag, other })
      assert.matches(("%s %s has changed"):format(flag, other), child.stderr, 1, true)
      assert.equal(1, child.status)
    end
  end)
end)
