local async = require("rille.base.async")
local command = require("support.command")
local files = require("support.files")
local fs = require("rille.base.fs")
local refuses = require("support.refuses")
local uv = require("luv")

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

  it("refuse more such waits at once than the C stack holds", function()
    local function wait_in_gsub(count)
      return async.map({ ("x"):rep(count):byte(1, -1) }, function()
        return ("x"):gsub("x", function()
          async.sleep(0)
        end)
      end)
    end
    assert.error_matches(function()
      wait_in_gsub(2000)
    end, "too many tasks wait inside gsub")
    assert.equal(300, #wait_in_gsub(300))
  end)

  it("wake when a timer that stays open ends their wait", function()
    local timer, other, has_slept = assert(uv.new_timer()), assert(uv.new_timer()), false
    other:start(5000, 0, function()
      has_slept = true
    end)
    async.wait(function(done)
      timer:start(0, 0, done)
    end)
    timer:close()
    other:close()
    assert.is_false(has_slept)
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

describe("a timeout", function()
  it("passes results and errors through, and cancels what is late", function()
    assert.same({ true, 1, nil, 3 }, { async.timeout(60, unpack, { 1, nil, 3 }, 1, 3) })
    assert.error_matches(function()
      async.timeout(60, error, "broken")
    end, "broken")
    assert.same({ false }, { async.timeout(0.01, async.sleep, 60) })
    assert.same({ false }, { async.timeout(0.01, pcall, async.sleep, 60) })
    refuses("timeout: seconds must be", async.timeout, print)
  end)

  it("takes its task along when the caller is cancelled, also by an outer timeout", function()
    local inner
    assert.is_false(async.timeout(0.01, async.timeout, 60, function()
      inner = select(2, pcall(async.sleep, 60))
    end))
    async.sleep(0)
    assert.equal("task cancelled", inner)
  end)
end)

describe("map", function()
  it("runs its tasks at once, and gives their results in the list's order", function()
    local gate = async.channel(1)
    local results = async.map({ "a", "b" }, function(item, index)
      return index == 1 and item .. gate:receive() or gate:send("!") or item
    end)
    assert.same({ "a!", "b" }, results)
    assert.same({}, async.map({}, error))
  end)

  it("ends the other tasks at the first error, and all of them when the caller is cancelled", function()
    local ended = 0
    local function job(fails)
      assert(not fails, "broken")
      pcall(async.sleep, 1000)
      ended = ended + 1
    end
    assert.error_matches(function()
      async.map({ false, false, true }, job)
    end, "broken")
    assert.equal(2, ended)
    assert.is_false(async.timeout(0.001, async.map, { false, false }, job))
    assert.equal(4, ended)
  end)
end)

describe("a channel", function()
  it("keeps the order, holds back a sender when full, and drains after closing", function()
    local channel, received = async.channel(2), {}
    local sender = async.spawn(function()
      for _, value in ipairs({ 1, false, 3, 4, 5 }) do
        channel:send(value)
      end
      channel:close()
    end)
    async.sleep(0.005)
    assert.equal(2, channel:count())
    for value in channel.receive, channel do
      received[#received + 1] = value
    end
    sender:await()
    assert.same({ 1, false, 3, 4, 5 }, received)
  end)

  it("loses no value to a receiver that is cancelled as it arrives", function()
    local channel = async.channel(1)
    local first, second = async.spawn(channel.receive, channel), async.spawn(channel.receive, channel)
    async.sleep(0)
    channel:send("only")
    first:cancel()
    assert.equal("only", second:await())
  end)

  it("refuses nil, and tells a waiting sender that it was closed", function()
    local channel = async.channel(1)
    refuses("cannot carry nil", channel.send, channel)
    refuses("channel: the capacity must be", async.channel, 0)
    channel:send(1)
    async.spawn(channel.close, channel)
    refuses("the channel is closed", channel.send, channel, 2)
    assert.same({ 1 }, { channel:receive(), channel:receive() })
  end)
end)

describe("exec", function()
  it("gives the status and both outputs, with input, folder and environment as asked", function()
    local options = { input = ("x"):rep(2 ^ 20), cwd = "/", env = { WORD = "two words", HOME = false } }
    local result = async.exec({ "sh", "-c", 'cat; echo "$PWD $WORD ${HOME-none}" >&2; exit 3' }, options)
    assert.same({ status = 3, stdout = options.input, stderr = "/ two words none\n", truncated = false }, result)
    assert.equal(0, async.exec({ "true" }, options).status, "a program need not read its input")
  end)

  it("passes arguments as they are", function()
    assert.equal("$(id); * 'a'", async.exec({ "printf", "%s", "$(id); * 'a'" }).stdout)
    refuses("argument 1 holds a NUL byte", async.exec, { "echo", "a\0b" })
    refuses("exec: the command must be", async.exec, "echo a")
    refuses("cannot start rille-no-such-program: ENOENT", async.exec, { "rille-no-such-program" })
  end)

  it("kills a program that prints too much", function()
    local result = async.exec({ "yes" }, { limit = 5 })
    assert.same({ "y\ny\ny", true }, { result.stdout, result.truncated })
  end)

  it("kills the programs that still run when the command ends", function()
    local path = files.write("pid", "")
    local script = [[
      rille.async.spawn(rille.async.exec, { "sh", "-c", 'echo $$ >"$0"; exec sleep 60', %q })
      repeat rille.async.sleep(0.005) until io.open(%q):read("*l")
      error("over")
    ]]
    assert.matches("over", command.run({ "-e", script:format(path, path) }).stderr)
    assert.is_true(async.timeout(30, function()
      -- An orphan stays a zombie where nothing reaps it.
      local stat = { "cat", ("/proc/%d/stat"):format(tonumber(fs.read(path))) }
      while async.exec(stat).stdout:find("%) [^Z]") do
        async.sleep(0.005)
      end
    end))
  end)

  it("kills the program when its task is cancelled", function()
    local path = files.write("pid", "")
    local task = async.spawn(async.exec, { "sh", "-c", 'echo $$ >"$0"; exec sleep 60', path })
    while fs.read(path) == "" do
      async.sleep(0.005)
    end
    task:cancel()
    assert.is_true(async.timeout(30, function()
      while uv.kill(tonumber(fs.read(path)), 0) do
        async.sleep(0.005)
      end
    end))
  end)
end)
