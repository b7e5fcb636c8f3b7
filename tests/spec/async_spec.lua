local async = require("rille.async")
local command = require("support.command")

describe("tasks", function()
  it("return their results to whoever awaits them", function()
    local task = async.spawn(function(a, b)
      async.sleep(0.001)
      return a + b, nil, "last"
    end, 1, 2)
    assert.same({ 3, nil, "last" }, { task:await() })
    assert.equal(3, (task:await()))
  end)

  it("interleave while they wait", function()
    local order = {}
    local function sleeper(name, seconds)
      async.sleep(seconds)
      order[#order + 1] = name
    end
    local slow, fast = async.spawn(sleeper, "slow", 0.2), async.spawn(sleeper, "fast", 0)
    slow:await()
    fast:await()
    assert.same({ "fast", "slow" }, order)
  end)

  it("raise their error in whoever awaits them", function()
    local task = async.spawn(error, "broken")
    assert.error_matches(function()
      task:await()
    end, "broken")
  end)

  it("stop at their wait when cancelled", function()
    local went_on = false
    local task = async.spawn(function()
      async.sleep(60)
      went_on = true
    end)
    async.sleep(0)
    task:cancel()
    assert.error_matches(function()
      task:await()
    end, "cancelled")
    assert.is_false(went_on)
  end)

  it("can wait where Lua cannot yield", function()
    local list = { 2, 1 }
    table.sort(list, function(a, b)
      async.sleep(0)
      return a < b
    end)
    assert.same({ 1, 2 }, list)
    local generator = coroutine.wrap(function()
      async.sleep(0)
      coroutine.yield("mine")
    end)
    assert.equal("mine", generator())
  end)

  it("fail the command when nobody awaits their error", function()
    local child = command.run({ "-e", "rille.async.spawn(error, 'forgotten')" })
    assert.equal(1, child.status)
    assert.matches("forgotten", child.stderr)
  end)

  it("report a deadlock instead of hanging", function()
    local child = command.run({ "-e", "local t; t = rille.async.spawn(function() t:await() end) t:await()" })
    assert.equal(1, child.status)
    assert.matches("deadlock", child.stderr)
  end)
end)
