-- The memory plan of ranks that share a host.
local machines = require("support.machines")
local merged = require("support.merged")
local recipes = require("support.recipes")

local FLAGS = { model = machines.model(), reward = false, ["max-new-tokens"] = false, threads = 1 }

describe("the memory plan on two ranks", function()
  it("refuses two whole copies, and offers the sharding that then fits", function()
    local recipe = machines.recipe("sft", machines.container(42e6))
    local child = recipes.run(recipe, FLAGS, { ranks = 2 })
    assert.equal(1, child.status, child.stderr)
    assert.equal(1, select(2, child.stderr:gsub("not enough memory: this run needs %d+ MB for 2 ranks", "")))
    assert.matches("\n  --shard full  (", child.stderr, 1, true)
    -- How many transfers are under way at once varies from run to run, and the plan is for the worst case.
    local peak, planned = 0, 0
    for _ = 1, 8 do
      local sharded = recipes.complete(recipe, merged(FLAGS, { shard = "full" }), { ranks = 2 })
      local held, plan = machines.peak_and_plan(sharded)
      peak, planned = math.max(peak, held), plan
    end
    assert.is_true(2 * peak < 42e6)
    assert.near(peak, planned, 0.15 * peak)
  end)
end)
