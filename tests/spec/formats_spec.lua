-- Run folders that earlier releases wrote. Never write them again: a later format gets a folder of its own.
local async = require("rille.async")
local command = require("support.command")
local files = require("support.files")
local fs = require("rille.fs")
local models = require("support.models")
local recipes = require("support.recipes")
local rille = require("rille")

describe("a run folder of format 1", function()
  local FOLDER = "tests/fixtures/format-1"

  local function resumed(steps)
    local out = files.folder() .. "/run"
    assert.equal(0, async.exec({ "cp", "-r", FOLDER .. "/run", out }).status)
    local child = command.run({ "run", "grpo", "--resume", "--out", out, "--steps", steps })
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
end)
