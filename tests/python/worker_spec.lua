local command = require("support.command")
local files = require("support.files")
local python = require("support.python")
local recipes = require("support.recipes")
local rille = require("rille")
local uv = require("luv")

-- A reward that leaves a program running, and then does this.
local function with_child(statements)
  return python.file([[
import atexit
note("ids", os.getpid())
note("ids", subprocess.Popen(["sleep", "1000"]).pid)
atexit.register(note, "atexit")
def score(completions, trainer_state, **kwargs):
]] .. statements .. "\n    return [letters(text) for text in completions]")
end

local function assert_all_end(path)
  local ids = python.notes(path, "ids")
  assert.equal(2, #ids)
  python.eventually(function()
    return not (python.is_running(ids[1]) or python.is_running(ids[2]))
  end)
end

local function await_note(path, name)
  python.eventually(function()
    return python.notes(path, name)[1]
  end)
end

local function options_with(path)
  local options = { model = "tests/fixtures/models/llama", data = recipes.DATA, reward = path, steps = 1 }
  options.max_new_tokens, options.out = 4, files.folder() .. "/run"
  return options
end

describe("the Python worker", function()
  it("ends with the run, as a script does, and takes its programs with it", function()
    local path = with_child("    pass")
    recipes.complete("grpo", { reward = path })
    assert.equal(1, #python.notes(path, "atexit"))
    assert_all_end(path)
  end)

  it("ends when Rille is killed, though it is in a loop in C", function()
    local path = with_child('    note("busy")\n    sum(range(10**15))')
    local child = recipes.start("grpo", { reward = path })
    await_note(path, "busy")
    child.kill("sigkill")
    assert_all_end(path)
  end)

  for outcome, statement in pairs({ finished = "    pass", failed = "    1 / 0" }) do
    it("ends with a run in the background that has " .. outcome, function()
      local path = with_child(statement)
      local run = rille.run.spawn("grpo", options_with(path))
      pcall(run.await, run)
      assert.equal(outcome, run.status)
      assert.is_false(python.is_running(python.notes(path, "ids")[1]))
      assert_all_end(path)
    end)
  end

  it("ends with a chunk that has only loaded a job", function()
    local path = with_child("    pass")
    local code = "rille.rl.load(rille.run.options(arg, '', rille.rl.OPTIONS))"
    local flags = { "--model", "tests/fixtures/models/llama", "--reward", path, "--out", files.folder() }
    assert.equal(0, command.run({ "-e", "arg[0] = 'mine' " .. code, unpack(flags) }).status)
    assert.equal(1, #python.notes(path, "atexit"))
    assert_all_end(path)
  end)

  it("does not hear Ctrl-C, so the step is finished and saved", function()
    local path = with_child([[
    note("busy")
    while not os.path.exists(HERE + "/go"):
        time.sleep(0.01)]])
    local child = recipes.start("grpo", { reward = path, steps = 50 }, { detached = true })
    await_note(path, "busy")
    uv.kill(-child.pid, "sigint")
    require("rille.base.fs").write(path:gsub("mine.py$", "go"), "")
    assert.equal(130, child.wait().status)
    assert.matches("interrupted after step 1; go on with %-%-resume", child.stderr)
    assert.equal(0, recipes.lines(child.out .. "/metrics.jsonl")[1].unscored)
    assert_all_end(path)
  end)

  it("is given up after Ctrl-C if it hangs", function()
    local path = with_child('    if trainer_state.global_step: note("busy"); time.sleep(1000)')
    local child = recipes.start("grpo", { reward = path }, { detached = true })
    await_note(path, "busy")
    uv.kill(-child.pid, "sigint")
    assert.equal(130, child.wait().status)
    assert.matches("Step 1 is saved", child.stderr)
    assert_all_end(path)
  end)

  it("keeps the hub's token from the programs that it starts", function()
    local path = with_child('    note("seen", [os.environ["HF_TOKEN"], subprocess.getoutput("echo $HF_TOKEN")])')
    recipes.complete("grpo", { reward = path, steps = 1 }, { env = { HF_TOKEN = "made-up" } })
    assert.same({ { "made-up", "" } }, python.notes(path, "seen"))
  end)

  it("imports a file again once it has been edited", function()
    finally(python.stop)
    local path = files.write("edited.py", "def one(completions): return [1] * len(completions)")
    local function reward()
      return python.roll_out(python.job({ { prompt = "a" } }, { "--reward", path }))[1].samples[1].reward
    end
    assert.equal(1, reward())
    require("rille.base.fs").write(path, "def twenty(completions): return [20] * len(completions)")
    assert.equal(20, reward())
  end)
end)
