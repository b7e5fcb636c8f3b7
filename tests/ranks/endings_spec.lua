-- How a job of real processes ends: well, by failures, and by signals.
local async = require("rille.base.async")
local files = require("support.files")
local fs = require("rille.base.fs")
local ranks = require("support.ranks")
local recipes = require("support.recipes")
local roll = require("rille.comm.roll_call")
local uv = require("luv")

local MODULES = 'local async, errors, uv = rille.async, require("rille.base.errors"), require("luv") '
local JOINED = MODULES .. "local world = rille.dist.world() "

local function script(code)
  return { files.write("script.lua", code) }
end

local run = ranks.runner("")

local function outcome(child)
  return { child.status, (child.stderr:gsub("%S*script%.lua:%d+: ", "")) }
end

describe("a job that ends well", function()
  it("by errors.finished runs the last functions, and prints its text once", function()
    local code = JOINED
      .. [[
      local mpi = require("rille.comm.mpi")
      mpi.at_finish(function() io.stderr:write(world:all_reduce(rille.ones({})):item() .. "\n") end)
      mpi.at_close(function(in_good_order) io.stderr:write(in_good_order and "2\n" or "?\n") end)
      if world.rank > 0 then errors.finished(%q) end]]
    for text, printed in pairs({ [""] = "", done = "done\n" }) do
      local child = run(3, code:format(text))
      assert.same({ 0, printed }, { child.status, child.stdout })
      assert.same({ "3\n3\n3\n", 3 }, { child.stderr:gsub("2\n", "") })
    end
  end)

  it("before it has joined prints its text once", function()
    local child = run(2, MODULES .. 'errors.finished("help")')
    assert.same({ 0, "help\n", "" }, { child.status, child.stdout, child.stderr })
  end)
end)

describe("a host that is destroyed without a farewell, as an application's is,", function()
  -- The command says farewell only if it is a rank.
  local AS_GUEST = JOINED
    .. [[
    require("rille.base.launch").is_rank = function() return false end
    require("rille.comm.mpi").at_close(function(in_good_order) print(in_good_order) io.stdout:flush() end)
    ]]

  it("leaves the job in good order", function()
    local child = run(2, AS_GUEST .. "world:barrier()")
    assert.same({ 0, "true\ntrue\n", "" }, { child.status, child.stdout, child.stderr })
  end)

  it("waits for nobody if it has a call under way, and leaves the rest to the launcher", function()
    local code = "if world.rank == 0 then world:barrier({ async = true }) else async.sleep(600) end"
    local child = run(2, AS_GUEST .. code)
    assert.matches("^false\n", child.stdout)
    assert.matches('rank 0.*without calling "finalize"', child.stderr)
  end)
end)

for launcher, start in pairs({ ["-n"] = ranks.start, mpirun = ranks.start_by_mpirun }) do
  describe("under " .. launcher, function()
    local function ending(count, code)
      return outcome(start(count, script(code)).wait())
    end

    it("an error of all ranks is printed once, and gives the status", function()
      assert.same({ 2, "rille: bad option\n" }, ending(3, JOINED .. 'errors.usage("bad option")'))
      assert.same({ 2, "rille: bad option\n" }, ending(3, MODULES .. 'errors.usage("bad option")'))
      assert.same({ 130, "rille: interrupted\n" }, ending(2, JOINED .. "errors.interrupted()"))
    end)

    it("a rank that fails alone is named, and nothing else is printed", function()
      local code = JOINED .. 'if world.rank == 2 then errors.raise("no luck") end '
      for _, others in ipairs({ "world:barrier()", "while true do end", "" }) do
        assert.same({ 1, "rille: rank 2: no luck\n" }, ending(3, code .. others))
      end
    end)

    it("a rank that is killed is named", function()
      local code = JOINED .. "if world.rank == 1 then uv.kill(uv.os_getpid(), 9) end world:barrier()"
      local status, printed = unpack(ending(2, code))
      assert.equal(launcher == "-n" and 1 or 137, status)
      assert.matches("rank 1 [^\n]* exited on%ssignal 9", printed)
      assert.is_nil(printed:find("rille:"))
    end)
  end)
end

describe("of failed ranks", function()
  it("those with the same message share a line, and no other message is lost", function()
    local code = JOINED .. 'if world.rank > 0 then errors.raise(world.rank == 2 and "this" or "that") end '
    for _, first in ipairs({ "world:barrier()", "" }) do
      local status, printed = unpack(outcome(run(4, code .. first)))
      local lines = { printed:match("^([^\n]*)\n([^\n]*)\n$") }
      table.sort(lines)
      assert.same({ 1, "rille: rank 2: this", "rille: ranks 1, 3: that" }, { status, unpack(lines) })
    end
  end)

  it("a fault in code keeps its traceback", function()
    local child = run(2, JOINED .. 'if world.rank == 1 then error("no luck") end world:barrier()')
    assert.equal(1, child.status)
    assert.matches("^rille: rank 1: [^\n]*no luck\nstack traceback", child.stderr)
  end)

  it("one that has not joined is named, whatever the others do", function()
    local code = MODULES .. 'if require("rille.base.launch").rank() == 1 then errors.raise("no luck") end '
    for _, others in ipairs({ "rille.dist.world():barrier()", "async.sleep(1)", "async.sleep(600)" }) do
      local status, printed = unpack(outcome(run(2, code .. others)))
      assert.equal(1, status)
      assert.matches("rille: rank 1: no luck\n", printed)
    end
  end)
end)

describe("the timeout", function()
  local function message(count, code)
    -- The limit is lowered once all have joined, which on a busy machine can take longer.
    local child = run(count, JOINED .. 'world:barrier() uv.os_setenv("RILLE_DIST_TIMEOUT", "1") ' .. code)
    assert.equal(1, child.status)
    assert.matches("^[^\n]*\n$", child.stderr)
    return child.stderr
  end

  it("names the rank that is stopped and the one that is busy, and not those that wait for them", function()
    local code = [[
      if world.rank == 1 then uv.kill(uv.os_getpid(), "sigstop") end
      while world.rank == 3 do end
      if world.rank == 4 then uv.os_setenv("RILLE_DIST_TIMEOUT", "600") world:recv(rille.ones({}), 0) end
      world:barrier()]]
    local expected = "barrier() did not end in 1 s: rank 1 does not answer (stopped, or cut off); "
      .. "rank 3 is busy outside any collective; ranks 0, 2 wait in barrier(); rank 4 waits in recv(f32[], from rank 0)"
    assert.matches(expected, message(5, code), 1, true)
  end)

  it("names a rank whose loop is blocked while a task of it waits", function()
    local code = [[
      if world.rank == 0 then async.sleep(1) return world:barrier() end
      async.spawn(world.recv, world, rille.ones({}), 0) async.sleep(0.01) uv.sleep(600e3)]]
    assert.matches("rank 1 is busy outside any collective", message(2, code), 1, true)
  end)

  it("names a rank that has ended early", function()
    local expected = "rank 1 has reached the end of its script; rank 0 waits in barrier()"
    assert.matches(expected, message(2, "if world.rank == 0 then world:barrier() end"), 1, true)
  end)

  it("holds for joining too", function()
    local code = MODULES .. 'if require("rille.base.launch").rank() == 1 then async.sleep(600) end rille.dist.world()'
    local child = run(2, code, { RILLE_DIST_TIMEOUT = "1" })
    assert.equal(1, child.status)
    assert.matches("not every rank called rille.dist.world() within 1 s", child.stderr, 1, true)
  end)

  it("lists many ranks as ranges", function()
    assert.equal("ranks 0-2, 4, 6, 7, 9-12", roll.name({ 0, 1, 2, 4, 6, 7, 9, 10, 11, 12 }))
  end)
end)

describe("signals", function()
  local UP = 'io.write(uv.os_getpid(), " ", uv.os_getppid(), "\\n") io.stdout:flush() '
  -- Rank 0 takes longer to stop than mpirun would allow, and than a failed rank waits for others.
  local DEFERRING = JOINED
    .. "async.defer_interrupts(function() end) "
    .. UP
    .. [[
    repeat async.sleep(0.01) until async.interrupt_pending()
    if world.rank == 0 then async.sleep(4) print("saved") end
    errors.interrupted("stopped in good time")]]

  -- Returns the child, and the ids of the ranks and of mpirun.
  local function start_until_up(code, start)
    local child, ids = (start or ranks.start)(2, script(code), nil, true), {}
    while not child.stdout:match("\n.*\n") and not child.status do
      async.sleep(0.02)
    end
    for id in child.stdout:gmatch("%d+") do
      ids[#ids + 1] = tonumber(id)
    end
    assert.equal(4, #ids, child.stderr)
    return child, ids
  end

  local function await_gone(ids)
    local function is_alive(id)
      local file = io.open(("/proc/%d/stat"):format(id))
      local state = file and (file:read("*a") or ""):match("%) (%a)")
      return file and file:close() and state and state ~= "Z"
    end
    assert.is_true(async.timeout(60, function()
      for _, id in ipairs(ids) do
        while is_alive(id) do
          async.sleep(0.05)
        end
      end
    end))
  end

  for name, case in pairs({
    ["Ctrl-C, which goes to the process group"] = { -1, "sigint" },
    ["SIGTERM"] = { 1, "sigterm" },
  }) do
    it("let the ranks stop when they choose after " .. name, function()
      local child = start_until_up(DEFERRING)
      uv.kill(case[1] * child.pid, case[2])
      assert.same({ 130, "rille: stopped in good time\n" }, outcome(child.wait()))
      assert.matches("saved\n$", child.stdout)
    end)
  end

  it("let a recipe's ranks save the same step", function()
    local child = recipes.start("grpo", { steps = 10000, shard = "full" }, { ranks = 2 })
    while not child.stdout:find("step 2/") and not child.status do
      async.sleep(0.02)
    end
    child.kill("sigterm")
    assert.equal(130, child.wait().status)
    local step = child.stderr:match("to quit now\nrille: interrupted after step (%d+); go on[^\n]*\n$")
    assert.is_string(step, child.stderr)
    assert.is_truthy(fs.kind(("%s/checkpoints/step-%d/optimizer.safetensors"):format(child.out, step)))
  end)

  it("let the ranks stop when they choose after SIGUSR1 to plain mpirun", function()
    local child = start_until_up(DEFERRING, ranks.start_by_mpirun)
    child.kill("sigusr1")
    assert.equal(130, child.wait().status)
    assert.matches("rille: stopped in good time\n", child.stderr)
    assert.matches("saved\n$", child.stdout)
  end)

  it("stop ranks that do not defer them at once", function()
    local child = start_until_up(JOINED .. UP .. "if world.rank == 0 then async.sleep(600) end world:barrier()")
    uv.kill(-child.pid, "sigint")
    assert.same({ 130, "rille: interrupted\n" }, outcome(child.wait()))
  end)

  it("to one rank end the job, and name it", function()
    local child, ids = start_until_up(JOINED .. UP .. "async.sleep(600)")
    uv.kill(ids[1], "sigterm")
    assert.equal(130, child.wait().status)
    assert.matches("^rille: rank %d: interrupted\n$", child.stderr)
  end)

  it("leave no process behind after a second Ctrl-C", function()
    local child, ids = start_until_up(JOINED .. "async.defer_interrupts(print) " .. UP .. "async.sleep(600)")
    uv.kill(-child.pid, "sigint")
    while not child.stdout:match("\n\n\n$") and not child.status do
      async.sleep(0.02)
    end
    uv.kill(-child.pid, "sigint")
    await_gone(ids)
    assert.equal(130, child.wait().status)
  end)

  for name, sign in pairs({ ["the command"] = 1, ["its process group"] = -1 }) do
    it("leave none after SIGKILL to " .. name, function()
      local child, ids = start_until_up(MODULES .. UP .. "while true do end")
      uv.kill(sign * child.pid, "sigkill")
      await_gone(ids)
      assert.equal(137, child.wait().status)
    end)
  end
end)
