-- GRPO on the real default model, with one rank on each of two hosts.
local command = require("support.command")
local fs = require("rille.base.fs")
local hosts = require("support.hosts")
local recipes = require("support.recipes")

local MODEL, PARAMETERS, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 134.5e6, 3

hosts.describe("SmolLM2 across two hosts", function(pair)
  it("#slow trains on-policy over TCP, and only rank 0 prints and writes", function()
    -- The hosts reach nothing but each other, so the model is fetched here.
    local model = command.run({ "run", "tests/bench/find_model.lua", MODEL }).stdout:match("[^\n]+")
    local flags = { "--steps=" .. STEPS, "--max-new-tokens=6", "--batch-size=6", "--eval-size=10", "--save-every=0" }
    local child = pair:start(1, { "grpo", "--model", model, "--out", pair.mount_point .. "/run", unpack(flags) }).wait()
    assert.equal(0, child.status, child.stderr)

    local out = pair[1].disk .. "/run"
    local steps = recipes.lines(out .. "/metrics.jsonl", "reward")
    assert.equal(STEPS, #steps)
    for _, line in ipairs(steps) do
      assert.same({ 0, true }, { line.logprob_mismatch, line.updated })
      assert.is_true(line.grad_norm > 0)
    end
    for _, sent in ipairs(pair:bytes_sent()) do
      assert.is_true(sent > STEPS * PARAMETERS * 4, sent) -- the f32 gradient of each step
    end
    assert.equal(STEPS, select(2, child.stdout:gsub("step %d/%d ", "")), child.stdout)
    assert.equal("file", fs.kind(out .. "/final/model.safetensors"))
    assert.same({}, fs.list(pair[2].disk))
  end)
end)
