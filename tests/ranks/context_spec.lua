-- Context parallelism on real processes. The ranks' scripts are in context/, and use this process's device.
local ranks = require("support.ranks")
local rille = require("rille")

local function passes(count, script, ulysses, ring, env)
  local arguments = { "tests/ranks/context/" .. script .. ".lua", tostring(ulysses), tostring(ring), rille.device() }
  local child = ranks.start(count, arguments, env).wait()
  assert.same({ 0, ("ok\n"):rep(count), "" }, { child.status, child.stdout, child.stderr })
end

describe("attention over ranks equals one rank's, with its gradients, and repeats to the bit", function()
  for _, layout in ipairs({ { 1, 1 }, { 2, 1 }, { 3, 1 }, { 1, 2 }, { 1, 3 }, { 2, 2 } }) do
    it(("for Ulysses %d and ring %d"):format(unpack(layout)), function()
      passes(layout[1] * layout[2], "attention", unpack(layout))
    end)
  end

  it("in two copies of a ring, whose ranks make the same collective calls", function()
    passes(4, "attention", 1, 2, { RILLE_DIST_CHECK = "1" })
  end)
end)
