local async = require("rille.base.async")
local command = require("support.command")
local files = require("support.files")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local merged = require("support.merged")
local recipes = require("support.recipes")

-- Two prompts of eight samples, and an evaluation of five rows before steps 1, 3 and 5.
local FLAGS = { steps = 6, ["save-every"] = 3, ["eval-every"] = 2, ["eval-data"] = recipes.DATA }

-- A reward that runs the Lua in the variable AT_STEP_5, once, while step 5 is scored.
local TRAPPED =
  recipes.reward('if calls == 4 * 16 + 3 * 5 + 1 then load(os.getenv("AT_STEP_5") or "")() end ' .. recipes.LETTERS)

local function run(changes, trap)
  return recipes.run("grpo", merged({ reward = TRAPPED }, FLAGS, changes), { env = { AT_STEP_5 = trap } })
end

local function signal(name)
  return ("local uv = require('luv') uv.kill(uv.os_getpid(), '%s')"):format(name)
end

local function resume(out, ...)
  return command.run({ "run", "grpo", "--resume", "--out", out, ... })
end

describe("a run folder", function()
  local whole

  setup(function()
    whole = run()
    assert.equal(0, whole.status, whole.stderr)
  end)

  local function assert_same_run(out)
    recipes.assert_same_run(whole.out, out, 6)
  end

  it("holds every option as resolved, and its format's version", function()
    local names = table.concat(fs.list(whole.out), " ")
    local logs = "events.out.tfevents.000001.rille final metrics.jsonl samples.jsonl"
    assert.equal("best checkpoints config.json " .. logs, names)
    local config = json.read(whole.out .. "/config.json")
    assert.same({ 1, 6, 8, json.null }, { config.format_version, config.steps, config.group_size, config.template })
    assert.equal(1, json.read(whole.out .. "/checkpoints/step-6/state.json").format_version)
  end)

  it("resumes after kill -9 to the same bits, with no line doubled", function()
    local killed = run({}, signal("sigkill"))
    assert.equal(9, killed.signal)
    assert.equal(4, #recipes.lines(killed.out .. "/metrics.jsonl", "reward"))
    fs.append(killed.out .. "/metrics.jsonl", '{"step":5,"rew')
    fs.make_folder(killed.out .. "/checkpoints/.step-5.partial")
    assert.equal(0, resume(killed.out).status)
    assert_same_run(killed.out)
    assert.same({ "step-3", "step-6" }, fs.list(killed.out .. "/checkpoints"))
  end)

  it("starts again after a kill before the first checkpoint", function()
    local killed = run({ ["save-every"] = 50 }, signal("sigkill"))
    assert.equal(0, resume(killed.out).status)
    assert_same_run(killed.out)
  end)

  it("finishes and saves the step under way on Ctrl-C", function()
    local stopped = run({}, signal("sigint"))
    assert.equal(130, stopped.status)
    assert.matches("interrupted after step 5; go on with %-%-resume", stopped.stderr)
    assert.matches("after step 5", resume(stopped.out).stderr)
    assert_same_run(stopped.out)
  end)

  it("saves the steps so far when a reward raises", function()
    local failed = run({}, "error('the judge is out')")
    assert.equal(1, failed.status)
    assert.matches("train.csv:%d: the reward .*reward.lua failed: .*the judge is out\n$", failed.stderr)
    assert.not_matches("traceback", failed.stderr)
    assert.same({ "step-3", "step-4" }, fs.list(failed.out .. "/checkpoints"))
    assert.equal(0, resume(failed.out).status)
    assert_same_run(failed.out)
  end)

  it("goes further when given more steps, and changes nothing when there are none left", function()
    local short = run({ steps = 4 })
    assert.equal(0, resume(short.out, "--steps", "6").status)
    assert_same_run(short.out)
    assert.equal(0, resume(short.out).status)
    assert_same_run(short.out)
  end)

  it("never holds a final model that is newer than its checkpoints", function()
    local short = run({ steps = 4 })
    assert.equal(0, resume(short.out, "--steps", "6", "--save-every", "0").status)
    assert.equal(2, resume(short.out, "--steps", "4").status)
    assert_same_run(short.out)
  end)

  it("keeps only the newest checkpoints", function()
    assert.same({ "step-5", "step-6" }, fs.list(run({ ["save-every"] = 1 }).out .. "/checkpoints"))
  end)

  it("is never written over by a run that is refused", function()
    local before = files.contents(whole.out)
    local again = run({ out = whole.out })
    assert.equal(1, again.status)
    assert.matches("holds an earlier run; add %-%-resume", again.stderr)
    assert.matches("%-%-seed is 1 in .*cannot change it", resume(whole.out, "--seed", "2").stderr)
    assert.matches("has done 6 already", resume(whole.out, "--steps", "2").stderr)
    assert.same(before, files.contents(whole.out))
  end)

  it("names a checkpoint that is damaged or from a later format", function()
    local out = run({ steps = 1 }).out
    local checkpoint = out .. "/checkpoints/step-1"
    fs.truncate(checkpoint .. "/optimizer.safetensors", 100000)
    assert.matches("step%-1/optimizer.safetensors.*too soon", resume(out).stderr)
    fs.write(checkpoint .. "/state.json", '{"format_version": 99}')
    assert.matches("has format 99, but this Rille reads format 1", resume(out).stderr)
  end)

  it("takes one process at a time", function()
    local stalled = recipes.reward("io.stderr:write('scoring') require('rille').async.sleep(60)")
    local first = recipes.start("grpo", { reward = stalled })
    while not (first.stderr:find("scoring") or first.status) do
      async.sleep(0.01)
    end
    local second = recipes.run("grpo", { out = first.out })
    first.kill("sigkill")
    first.wait()
    assert.matches("another run is using", second.stderr)
  end)

  it("repeats from its config.json", function()
    local out = files.folder()
    assert.equal(0, command.run({ "run", "grpo", "--config", whole.out .. "/config.json", "--out", out }).status)
    assert_same_run(out)
  end)
end)
