local Events = require("rille.train.run.events")
local files = require("support.files")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local recipes = require("support.recipes")
local uv = require("luv")

describe("TensorBoard's events", function()
  it("have the bytes that TensorBoard itself writes", function()
    local clock, folder = uv.gettimeofday, files.folder()
    finally(function()
      uv.gettimeofday = clock
    end)
    uv.gettimeofday = function()
      return 1800000000, 250000
    end
    Events.open(folder, 300)
      :add({ step = 300, eval_reward = 0.1, grad_norm = -2.5e-7, time_step = 3, kl = json.null, updated = true })
    assert.is_true(fs.read("tests/fixtures/events.tfevents") == fs.read(folder .. "/" .. fs.list(folder)[1]))
  end)

  it("come in a file for each process of a run, in the order of their names", function()
    local out, steps = recipes.complete("grpo").out, {}
    recipes.complete("grpo", { out = out, resume = true, steps = 5 })
    for _, name in ipairs(fs.list(out)) do
      steps[#steps + 1] = name:match("tfevents") and select(2, fs.read(out .. "/" .. name):gsub("train/loss", ""))
    end
    assert.same({ 2, 3 }, steps)
  end)
end)
