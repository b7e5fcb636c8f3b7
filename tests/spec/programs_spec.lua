-- What `exec` does with many programs, and with their children.
local JobQueue = require("rille.base.async.job_queue")
local async = require("rille.base.async")
local command = require("support.command")
local files = require("support.files")
local fs = require("rille.base.fs")
local http_server = require("support.http_server")
local recipes = require("support.recipes")
local uv = require("luv")

local function eventually(is_so)
  assert.is_true(async.timeout(60, function()
    while not is_so() do
      async.sleep(0.005)
    end
  end))
end

-- The kernel's letter for the process; an orphan stays a zombie where nothing reaps it.
local function state_of(id)
  local ok, text = pcall(fs.read, ("/proc/%d/stat"):format(id))
  return ok and text:match("%) (%a)") or "Z"
end

local function reaches(state, id)
  eventually(function()
    return state_of(id) == state
  end)
end

local function id_in(path)
  eventually(function()
    return fs.read(path):find("\n")
  end)
  return tonumber(fs.read(path))
end

-- Leaves its child's id in the file $0.
local WITH_CHILD = 'sleep 600 & echo $! >"$0"; wait'

-- Options for a command that may have only so many descriptors.
local function with_descriptors(count)
  local path = files.write("limited", ('#!/bin/sh\nulimit -n %d\nexec "%s" "$@"\n'):format(count, uv.exepath()))
  assert(uv.fs_chmod(path, tonumber("755", 8)))
  return { program = path }
end

describe("a program's children", function()
  for name, script in pairs({ waits = WITH_CHILD, ["has ended"] = 'sleep 600 & echo $! >"$0"' }) do
    it("end when its task is cancelled and it " .. name, function()
      local path = files.write("id", "")
      local task = async.spawn(async.exec, { "sh", "-c", script, path })
      local id = id_in(path)
      task:cancel()
      reaches("Z", id)
    end)
  end

  it("end when it times out", function()
    local path, seconds = files.write("id", ""), 0.05
    repeat -- until the machine has had the time to start the child
      assert.is_false(async.timeout(seconds, async.exec, { "sh", "-c", WITH_CHILD, path }))
      seconds = 2 * seconds
    until fs.read(path) ~= ""
    reaches("Z", id_in(path))
  end)

  it("end when it prints too much", function()
    local path = files.write("id", "")
    assert.is_true(async.exec({ "sh", "-c", 'sleep 600 & echo $! >"$0"; yes', path }, { limit = 5 }).truncated)
    reaches("Z", id_in(path))
  end)

  local endings = {
    ["an error"] = "error('over')",
    ["os.exit"] = "os.exit(0)",
    ["SIGKILL"] = "uv.kill(uv.os_getpid(), 'sigkill')",
    ["SIGKILL to its process group"] = "uv.kill(-uv.os_getpid(), 'sigkill')",
  }
  for name, ending in pairs(endings) do
    it("end when the command does, by " .. name, function()
      local path = files.write("id", "")
      local script = [[
        local uv = require("luv")
        rille.async.spawn(rille.async.exec, { "sh", "-c", %q, %q })
        repeat rille.async.sleep(0.005) until io.open(%q):read("*l")
      ]]
      command.run({ "-e", script:format(WITH_CHILD, path, path) .. ending }, { detached = true })
      reaches("Z", id_in(path))
    end)
  end
end)

describe("a program", function()
  -- As a run does, the script puts off Ctrl-C until its step is done.
  local SCRIPT = [[
    local async = rille.async
    async.defer_interrupts(function() end)
    local function run(path)
      print(select(2, pcall(async.exec, { "sh", "-c", 'echo $$ >"$0"; exec sleep 600', path })))
    end
    async._spawn_apart({}, run, %q)
    run(%q)
    print(io.open(("/proc/%%d/stat"):format(io.open(%q):read("*n"))):read("*a"):match("%%) (%%a)") ~= "Z")
  ]]

  it("hears the terminal's Ctrl-Z and Ctrl-C, unless it is in the background", function()
    local background, foreground = files.write("id", ""), files.write("id", "")
    local child = command.start({ "-e", SCRIPT:format(background, foreground, background) }, { detached = true })
    local id, other = id_in(foreground), id_in(background)
    uv.kill(-child.pid, "sigtstp")
    reaches("T", id)
    assert.not_equal("T", state_of(other))
    uv.kill(-child.pid, "sigcont")
    reaches("S", id)
    uv.kill(-child.pid, "sigint")
    assert.equal("interrupted\ntrue\n", child.wait().stdout)
  end)

  it("has a session of its own, unless it needs the terminal", function()
    local function session_of(text)
      return text:match("%) %a %d+ (%d+ %d+)")
    end
    local own, stat = session_of(fs.read("/proc/self/stat")), { "cat", "/proc/self/stat" }
    assert.not_equal(own, session_of(async.exec(stat).stdout))
    assert.equal(own, session_of(async.exec(stat, { terminal = true }).stdout))
  end)

  it("leaves no descriptor of the script's open in another process", function()
    local script = "local cat = io.popen('cat', 'w'); rille.async.exec({ 'true' }); cat:write('ended'); cat:close()"
    assert.equal("ended", command.run({ "-e", script }).stdout)
  end)
end)

describe("more programs than there are descriptors for", function()
  it("all run, from 512 episodes", function()
    local episode = files.write(
      "episode.lua",
      [[return function(e)
        local echoed = rille.async.exec({ "sh", "-c", "sleep 1; cat" }, { input = "7" }).stdout
        e:generate({ max_new_tokens = 1 })
        return tonumber(echoed)
      end]]
    )
    local flags = { episode = episode, reward = "episode", steps = 1, ["batch-size"] = 64, ["group-size"] = 8 }
    local child = recipes.run("grpo", flags, with_descriptors(1024))
    assert.equal(0, child.status, child.stderr)
    assert.equal(7, require("rille.base.json").decode(fs.read(child.out .. "/metrics.jsonl"):match("[^\n]+")).reward)
  end)

  it("all run when the script holds most descriptors itself, and where Lua cannot yield", function()
    local script = [[
      local async, held, items = rille.async, {}, {}
      async.exec({ "true" })
      repeat local file = io.open("/dev/null"); table.insert(held, file) until not file
      for i = 1, 16 do held[i]:close() end
      for i = 1, 40 do items[i] = i % 10 end
      io.write(table.concat(async.map(items, function(item)
        return (("x"):gsub("x", function() return async.exec({ "cat" }, { input = tostring(item) }).stdout end))
      end)))
    ]]
    local child = command.run({ "-e", script }, with_descriptors(128))
    assert.equal(("1234567890"):rep(4), child.stdout, child.stderr)
  end)
end)

describe("a queue of jobs", function()
  local queue, releases

  before_each(function()
    queue, releases = JobQueue.new(1), {}
  end)

  -- Runs until the spec calls `releases[name]`.
  local function job(name)
    return async.wait(function(done)
      return queue:submit(function(release)
        table.insert(releases, name)
        releases[name] = function()
          done(name)
          release()
        end
        return release
      end, error)
    end)
  end

  it("starts them in order, but for those that are cancelled, and tells who listens", function()
    local heard = {}
    local tasks = {}
    for _, name in ipairs({ "a", "b", "c", "d" }) do
      tasks[name] = async.spawn(function()
        local function listen(is_queued)
          table.insert(heard, name .. (is_queued and "+" or "-"))
        end
        async.state().queue_listeners = { listen }
        return async.map({ name }, job)[1]
      end)
    end
    eventually(function()
      return #heard == 3
    end)
    tasks.c:cancel()
    for _, name in ipairs({ "a", "b", "d" }) do
      releases[name]()
      assert.equal(name, tasks[name]:await())
    end
    assert.same({ "a", "b", "d" }, { unpack(releases) })
    assert.same({ "b+", "c+", "d+", "c-", "b-", "d-" }, heard)
  end)

  it("stops the clock of a timeout while its job waits, and no longer", function()
    async.spawn(job, "first")
    local timed = async.spawn(async.timeout, 0.01, job, "second")
    eventually(function()
      return queue.first
    end)
    async.sleep(0.05)
    assert.is_nil(timed._outcome)
    releases.first()
    assert.is_false(timed:await())
    assert.same({ "first", "second" }, { unpack(releases) })
  end)

  it("lets a timeout end a job that hangs, though another of its jobs waits", function()
    assert.is_false(async.timeout(0.01, async.map, { "hangs", "waits" }, job))
    assert.equal(0, queue.running)
  end)
end)

describe("an episode's program", function()
  it("gets the hub's token only by name, so that a tool cannot show it to the run's logs", function()
    local episode = files.write(
      "episode.lua",
      [[
      return function(episode)
        episode:generate()
        episode:append(rille.async.exec({ "sh", "-c", "echo \"<$HF_TOKEN>\"" }).stdout)
        local asked = { env = { HF_TOKEN = os.getenv("HF_TOKEN") } }
        assert(rille.async.exec({ "printenv", "HF_TOKEN" }, asked).stdout == "hf_mine\n")
      end]]
    )
    local child = recipes.complete("rollout", { episode = episode, steps = 1 }, { env = { HF_TOKEN = "hf_mine" } })
    assert.equal("<>\n", recipes.lines(child.out .. "/samples.jsonl")[1].turns[2].text)
  end)
end)

describe("more requests than descriptors", function()
  local serve = http_server.per_spec(before_each, after_each)

  it("queue, and all get their reply", function()
    local server = serve(function()
      return { body = "1" }
    end)
    local code = [[
      local sum = 0
      rille.async.map(rille.zeros({ 200 }):totable(), function()
        local reply = assert(rille.async.request(arg[1], { direct = true }))
        sum = sum + reply.body
      end)
      print(sum)]]
    local child = command.run({ "-e", code, server.url }, with_descriptors(64))
    assert.equal("200\n", child.stdout, child.stderr)
  end)
end)
