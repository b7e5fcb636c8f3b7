local command = require("support.command")
local files = require("support.files")
local fs = require("rille.base.fs")
local recipes = require("support.recipes")

local rows = { "prompt" }
for i = 1, 24 do
  rows[i + 1] = "row " .. i
end
local DATA = files.write("rows.csv", table.concat(rows, "\n"))

local function lines(child, key)
  return recipes.lines(child.out .. "/metrics.jsonl", key or "reward")
end

local function samples(child)
  return recipes.lines(child.out .. "/samples.jsonl")
end

-- Lua for a reward: how many steps the run in RUN has logged.
local STEPS_DONE = [[
  local function steps_done()
    local file = io.open(os.getenv("RUN") .. "/metrics.jsonl")
    return file and select(2, file:read("*a"):gsub("\n", "")), file and file:close()
  end
]]

local function run(flags, env)
  flags.out, flags.data, env = files.folder() .. "/run", DATA, env or {}
  env.RUN = flags.out
  return recipes.run("grpo", flags, { env = env })
end

describe("asynchronous training", function()
  it("starts (staleness + steps done + 1) batches, and no more", function()
    local reward = recipes.reward(STEPS_DONE .. [[
      local done = steps_done() or 0
      assert(calls <= (os.getenv("STALENESS") + done + 1) * 16, "too far ahead")
      furthest = math.max(furthest or 0, calls - done * 16)
      if calls == 8 * 16 then print("furthest " .. furthest) end
    ]] .. recipes.LETTERS)
    for staleness = 0, 2, 2 do
      local child = run({ reward = reward, steps = 8, ["max-staleness"] = staleness }, { STALENESS = staleness })
      assert.equal(0, child.status, child.stderr)
      assert.matches("furthest " .. (staleness + 1) * 16 .. "\n", child.stdout)
    end
  end)

  it("raises the reward from stale samples", function()
    local steps, stalest = lines(run({ steps = 60, ["max-staleness"] = 2 })), 0
    for _, line in ipairs(steps) do
      stalest = math.max(stalest, line.staleness_max)
      assert.equal(0, line.logprob_mismatch)
    end
    assert.is_true(stalest >= 2)
    assert.is_true(steps[60].reward > steps[1].reward + 0.4)
  end)

  it("trains on while one reward waits, and after kill -9 neither skips nor repeats a prompt", function()
    -- The first prompt to be scored is held back for ever, and the process dies after a checkpoint that lacks it.
    local reward = recipes.reward(STEPS_DONE .. [[
      local uv = require("luv")
      if calls == 1 and os.getenv("TRAP") then
        repeat rille.async.sleep(0.001) until (steps_done() or 0) >= 4
        uv.kill(uv.os_getpid(), "sigkill")
      end
      rille.async.sleep(0.005)
    ]] .. recipes.LETTERS)
    local child = run({ reward = reward, steps = 12, ["max-staleness"] = 2, ["save-every"] = 3 }, { TRAP = "1" })
    assert.equal(9, child.signal)
    assert.equal(0, command.run({ "run", "grpo", "--resume", "--out", child.out }).status)
    local counts, held_back = {}, samples(run({ steps = 1 }))[1].prompt
    for _, sample in ipairs(samples(child)) do
      counts[sample.prompt] = (counts[sample.prompt] or 0) + 1
      assert.is_true(sample.prompt ~= held_back or sample.step > 3)
    end
    for i = 1, 24 do
      assert.equal(8, counts["row " .. i], i)
    end
    assert.equal(12, #lines(child))
  end)

  it("stops with a checkpoint when a reward fails ahead of training", function()
    local reward = recipes.reward('assert(calls < 5 * 16, "gone") ' .. recipes.LETTERS)
    local child = run({ reward = reward, steps = 9, ["max-staleness"] = 2 })
    assert.equal(1, child.status)
    assert.matches("gone", child.stderr)
    assert.same({ "step-" .. #lines(child) }, fs.list(child.out .. "/checkpoints"))
  end)
end)

describe("dynamic sampling", function()
  -- Only the rows with an even number can give different rewards.
  local reward = recipes.reward([[
    rille.async.sleep(math.random() * (os.getenv("DELAY") or 0))
    return sample.prompt:match("%d+") % 2 == 0 and sample.tokens[1] or 0
  ]])

  it("fills each step with groups whose rewards differ, and logs the others", function()
    local child = run({ reward = reward, steps = 3, ["dynamic-sampling"] = true, ["batch-size"] = 4 })
    local kept, discarded, total = 0, 0, 0
    for _, sample in ipairs(samples(child)) do
      assert.equal(sample.prompt:match("%d+") % 2 == 1, sample.discarded == true)
      kept, discarded = kept + (sample.discarded and 0 or 1), discarded + (sample.discarded and 1 or 0)
    end
    for _, line in ipairs(lines(child)) do
      total = total + line.discarded_groups
      assert.equal(8 * (4 + line.discarded_groups), line.samples)
    end
    assert.is_true(discarded > 0)
    assert.same({ 3 * 4 * 8, 8 * total }, { kept, discarded })

    local late = run({ reward = reward, steps = 3, ["dynamic-sampling"] = true, ["batch-size"] = 4 }, { DELAY = 0.01 })
    for _, name in ipairs({ "samples.jsonl", "final/model.safetensors" }) do
      assert.is_true(fs.read(child.out .. "/" .. name) == fs.read(late.out .. "/" .. name), name)
    end
  end)

  it("gives up after --max-redraws, and refuses groups of one", function()
    local child = run({ reward = recipes.reward("return 1"), ["dynamic-sampling"] = true, ["max-redraws"] = 3 })
    assert.same({ 2 * 3, false }, { lines(child)[1].discarded_groups, lines(child)[1].updated })
    assert.matches("every group has equal rewards", child.stderr)
    assert.matches("group%-size of 2 or more", run({ ["dynamic-sampling"] = true, ["group-size"] = 1 }).stderr)
  end)
end)
