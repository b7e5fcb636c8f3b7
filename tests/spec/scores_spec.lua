-- What runs make of their rewards: weights, each reward's curve, unscored samples, and episodes that run out.
local command = require("support.command")
local files = require("support.files")
local flux = require("support.flux")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local merged = require("support.merged")
local recipes = require("support.recipes")
local rille = require("rille")

local function reward_file(name, body)
  return files.write(name, "return function(sample) " .. body .. " end")
end

local function metrics(child, key)
  return recipes.lines(child.out .. "/metrics.jsonl", key)
end

local function shows(text, output)
  assert.matches(text, output, 1, true)
end

-- Rows whose column n goes from 1 to `count`.
local function numbered(count, name)
  local lines = { "prompt,n" }
  for n = 1, count do
    lines[n + 1] = ("row %d,%d"):format(n, n)
  end
  return files.write(name or "train.csv", table.concat(lines, "\n") .. "\n")
end

local NOTHING = reward_file("nothing.lua", "return nil")
local SIZE = reward_file("size.lua", "return tonumber(sample.row.n)")
local EVEN = reward_file("even.lua", "return sample.row.n % 2 == 0 and sample.row.n * 10 or nil")
local FIVE = numbered(5)
-- Each step takes each of the five rows twice.
local WHOLE = { data = FIVE, ["eval-data"] = FIVE, ["batch-size"] = 5, ["group-size"] = 2 }

describe("several rewards", function()
  local config = files.write("config.json", json.encode({ reward = { SIZE, EVEN }, reward_weights = { 1, 0.5 } }))
  local FLAGS = merged(WHOLE, { config = config, reward = false })

  -- The sums are 1, 2 + 10, 3, 4 + 20 and 5.
  local function assert_means(line, prefix, unscored)
    local got = {}
    for i, key in ipairs({ "reward", "unscored", "reward/size", "unscored/size", "reward/even", "unscored/even" }) do
      got[i] = line[prefix .. key]
    end
    assert.same({ 9, 0, 3, 0, 30, unscored }, got)
  end

  for _, recipe in ipairs({ "grpo", "ppo", "rollout" }) do
    it("are weighted in " .. recipe .. ", and each has its own mean and values", function()
      local child = recipes.complete(recipe, FLAGS)
      assert_means(metrics(child, "reward")[1], "", 6)
      assert_means(metrics(child, "eval_reward")[1], "eval_", 3)
      local samples = fs.read(child.out .. "/samples.jsonl")
      shows('"reward":1,"rewards":{"even":null,"size":1}', samples)
      shows('"reward":24,"rewards":{"even":40,"size":4}', samples)
      local events = fs.read(child.out .. "/events.out.tfevents.000001.rille")
      shows("train/reward/even", events)
      shows("eval/reward/size", events)
    end)
  end

  it("keep their weights in a resumed run, and in one that takes its config.json", function()
    local first = recipes.complete("grpo", merged(FLAGS, { steps = 1, ["reward-weights"] = "2,0" }))
    local again = recipes.complete("grpo", merged(FLAGS, { config = first.out .. "/config.json" }))
    local resumed = command.run({ "run", "grpo", "--resume", "--out", first.out, "--steps", "2" })
    assert.not_matches("weights", resumed.stderr)
    assert.same({ 6, 6 }, { metrics(first, "reward")[2].reward, metrics(again, "reward")[2].reward })
  end)

  it("refuse another number of weights before they look for the model", function()
    for _, run in ipairs({
      recipes.start("grpo", { model = "./none", ["reward-weights"] = "1,2" }),
      recipes.start("flow_grpo", flux.flags({ model = "./none", ["reward-weights"] = "1,2" })),
    }) do
      local child = run.wait()
      assert.equal(2, child.status)
      shows("--reward-weights needs one number for each --reward, which makes 1, but has 2", child.stderr)
    end
  end)
end)

describe("unscored samples", function()
  it("are counted beside each mean of a run", function()
    local output = recipes.complete("grpo", merged(WHOLE, { reward = EVEN })).stdout
    shows("step 0  held-out reward 30.000 (3 unscored)  length", output)
    shows("step 1/2  reward 30.000 (6 unscored)  length", output)
    shows("Held-out reward: 30.000 (3 unscored) at step 0, 30.000 (3 unscored) at step 2", output)
  end)

  it("are counted in a background run's line, whose reward goes by its name in rille.app", function()
    finally(function()
      rille.app.last_row = nil
    end)
    function rille.app.last_row(sample)
      return sample.row.n == "5" and 2 or nil
    end
    local flags = { model = "tests/fixtures/models/llama", reward = "last_row", steps = 1, out = files.folder() }
    local run = rille.run.spawn("rollout", merged(WHOLE, flags, { ["max-new-tokens"] = 1, ["ignore-eos"] = true }))
    assert.equal("finished", run:await())
    shows("reward 2.000 (8 unscored)", tostring(run))
    assert.equal(2, run:latest()["reward/last_row"])
  end)

  it("leave no mean where they are all that there is", function()
    local output = recipes.complete("grpo", merged(WHOLE, { reward = EVEN, ["eval-data"] = numbered(1) })).stdout
    shows("step 0  held-out reward none (1 unscored)", output)
    shows("Held-out reward: none (1 unscored) at step 0, none (1 unscored) at step 2", output)
  end)

  it("are counted for pictures too, whose rewards have weights and curves", function()
    local half = recipes.reward("return calls % 2 == 0 and 3 or nil")
    local flags = { reward = half, ["reward-weights"] = 0.5, ["eval-every"] = 2, ["eval-size"] = 1 }
    local child = flux.complete(flags)
    shows("step 0  evaluation: reward 1.500 (2 unscored)", child.stdout)
    shows("step 1/2  reward 1.500 (3 unscored)", child.stdout)
    assert.same({ 3, 3 }, { metrics(child)[1]["eval_reward/reward"], metrics(child)[2]["reward/reward"] })
    assert.same({ reward = 3 }, recipes.lines(child.out .. "/samples.jsonl", "timesteps")[2].rewards)
  end)
end)

describe("a run that scores nothing", function()
  local function assert_fails(child, message)
    assert.equal(1, child.status, child.stderr)
    shows(message, child.stderr)
    assert.not_matches("%f[%a]nan%f[%A]", child.stdout)
    assert.is_nil(fs.kind(child.out .. "/final"))
  end

  for _, recipe in ipairs({ "grpo", "ppo", "rollout", "flow_grpo" }) do
    it("fails in " .. recipe .. ", and names the cause", function()
      local flags = { reward = NOTHING }
      local child = recipes.run(recipe, recipe == "flow_grpo" and flux.flags(flags) or flags)
      assert_fails(child, "sample was scored up to step 2: the reward nothing gave nil for each")
      shows("step 2/2  reward none (", child.stdout)
    end)
  end

  it("names a reward's failure, or the episode that is missing", function()
    local late = { reward = reward_file("late.lua", "rille.async.sleep(60)"), steps = 1 }
    late["reward-timeout"], late["reward-retries"] = 0.01, 0
    assert_fails(recipes.run("grpo", late), "late.lua gave no answer within 0.01 s")
    assert_fails(recipes.run("grpo", { reward = "episode" }), "--reward episode needs an --episode")
  end)

  local QUICK = { ["batch-size"] = 20, ["group-size"] = 1, ["max-new-tokens"] = 1, steps = 60 }

  it("stops after a pass over the data, of 64 prompts at least and 1,000 at most", function()
    for rows, step in pairs({ [5] = 4, [100] = 5, [1100] = 50 }) do
      local child = recipes.run("grpo", merged(QUICK, { reward = NOTHING, data = numbered(rows) }))
      assert_fails(child, ("no training sample was scored up to step %d:"):format(step))
    end
  end)

  it("is not one whose reward judges a single row, wherever that is", function()
    local last = reward_file("last.lua", "return sample.row.n == '1100' and 1100 or nil")
    local output = recipes.complete("rollout", merged(QUICK, { reward = last, data = numbered(1100) })).stdout
    assert.matches("Mean reward 1100.0000 over the 1 samples of .* that were scored; 1099 unscored", output)
    local seventh = reward_file("seventh.lua", "return sample.row.n == '7' and 1 or nil")
    local trained = recipes.complete("grpo", merged(QUICK, { reward = seventh, data = numbered(100), steps = 15 }))
    assert.equal(15, #metrics(trained))
  end)

  it("is judged by its training, or by its evaluation if it has no steps", function()
    local flags = merged(WHOLE, { reward = EVEN, data = numbered(1) })
    assert_fails(recipes.run("grpo", flags), "no training sample was scored")
    recipes.complete("grpo", merged(flags, { steps = 0 }))
    assert_fails(recipes.run("grpo", merged(flags, { steps = 0, reward = NOTHING })), "no sample was scored")
    recipes.complete("grpo", { steps = 0, reward = NOTHING })
  end)

  it("is judged with the steps before a resume", function()
    local failed = recipes.run("grpo", { reward = NOTHING, ["save-every"] = 1 })
    for _, steps in ipairs({ 1, 3 }) do
      local resumed = recipes.run("grpo", { reward = NOTHING, out = failed.out, resume = true, steps = steps })
      assert_fails(resumed, ("no training sample was scored up to step %d"):format(steps))
    end
    recipes.complete("grpo", { out = failed.out, resume = true, steps = 3 })
    recipes.complete("grpo", { reward = NOTHING, out = failed.out, resume = true, steps = 4 })
  end)
end)

describe("rollout with both data sets", function()
  local TEST = numbered(7, "test.csv")
  local FLAGS = { data = FIVE, ["eval-data"] = TEST, reward = EVEN, ["group-size"] = 2, steps = 3 }
  local ENDING = ("Mean reward 30.0000 over the 4 samples of %s that were scored; 6 unscored\n"):format(FIVE)
    .. ("Mean reward 40.0000 over the 3 greedy answers to held-out %s that were scored; 4 unscored\n"):format(TEST)

  it("says which rows each figure is of, and ends on both", function()
    local output = recipes.complete("rollout", FLAGS).stdout
    shows("step 0  held-out reward 40.000 (4 unscored)", output)
    shows(("step 1/3 of %s  reward 20.000 (2 unscored)"):format(FIVE), output)
    assert.equal(ENDING, output:sub(-#ENDING))
  end)

  it("ends on the same figures when it is resumed", function()
    local out = recipes.complete("rollout", merged(FLAGS, { steps = 1 })).out
    shows(ENDING, recipes.complete("rollout", merged(FLAGS, { out = out, resume = true })).stdout)
  end)

  it("says so if --steps leaves rows out", function()
    local output = recipes.complete("rollout", merged(FLAGS, { steps = 1 })).stdout
    shows(("samples of %s (the first 2 of 5 rows) that were scored"):format(FIVE), output)
  end)

  it("says how many of the held-out rows --eval-size takes", function()
    shows("7 held out (3 evaluated)", recipes.complete("rollout", merged(FLAGS, { ["eval-size"] = 3 })).stderr)
  end)

  it("says so if one of them has no score", function()
    local output = recipes.complete("rollout", merged(FLAGS, { data = numbered(1) })).stdout
    assert.matches("No mean reward over the samples of .*train.csv; all 2 unscored\nMean reward 40.0000", output)
  end)
end)

describe("a game that is played until it is won", function()
  local function game(is_won)
    local source = [[
      return function(episode)
        while true do
          local text = episode:generate({ max_new_tokens = 1, ignore_eos = true }).text
          if %s then return 1 end
          episode:append({ 7 })
        end
      end]]
    return { episode = files.write("game.lua", source:format(is_won)), reward = "episode", ["max-new-tokens"] = 2 }
  end

  it("shows 0.28 if it is won 14 times in 50", function()
    local rows = numbered(50)
    local flags = { data = rows, ["eval-data"] = rows, ["batch-size"] = 50, ["group-size"] = 1, steps = 1 }
    local output = recipes.complete("grpo", merged(game("tonumber(episode.row.n) <= 14"), flags)).stdout
    shows("step 0  held-out reward 0.280  length", output)
    shows("step 1/1  reward 0.280  length", output)
  end)

  it("is learned, and dynamic sampling keeps the groups that have wins and losses", function()
    local child =
      recipes.complete("grpo", merged(game("text:find('^%l')"), { steps = 12, ["dynamic-sampling"] = true }))
    local lines = metrics(child)
    assert.same({ 0, true }, { lines[1].unscored, lines[1].updated })
    assert.is_true(lines[1].reward < 0.6 and lines[12].reward > 0.9, json.encode({ lines[1].reward, lines[12].reward }))
  end)
end)
