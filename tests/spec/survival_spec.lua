-- A run that is left alone hands over what it has learned, whatever its tools and its weights do.
local command = require("support.command")
local files = require("support.files")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local merged = require("support.merged")
local recipes = require("support.recipes")

local function checkpoints(child)
  return table.concat(fs.kind(child.out .. "/checkpoints") and fs.list(child.out .. "/checkpoints") or {}, " ")
end

local function resume(recipe, child, ...)
  local again = command.run({ "run", recipe, "--resume", "--out", child.out, ... })
  assert(again.status == 0, again.stderr)
  return again
end

-- An episode of one turn, with Lua for before and after it.
local function episode(before, after)
  return files.write("episode.lua", ("return function(e) %s e:generate() %s end"):format(before, after))
end

-- An environment that pays for action 1, with Lua for the start of each step.
local function environment(in_step)
  local source = [[
    local env, calls = { observation_size = 1, action_count = 2, max_steps = 5 }, 0
    function env.reset() return { 0 } end
    function env.step(_, action)
      calls = calls + 1
      %s
      return { action }, action, false
    end
    return env]]
  return files.write("env.lua", source:format(in_step))
end

local SIGTERM = "require('luv').kill(require('luv').os_getpid(), 'sigterm')"

describe("checkpoints by time", function()
  it("are written without --save-every, and a killed run goes on from them to the same bits", function()
    local kill = "if calls == 49 and os.getenv('TRAP') then require('luv').kill(require('luv').os_getpid(), 9) end "
    local flags = { steps = 5, reward = recipes.reward(kill .. recipes.LETTERS) }
    local whole = recipes.complete("grpo", flags)
    assert.same({ 5, "step-5" }, { json.read(whole.out .. "/config.json").save_minutes, checkpoints(whole) })
    local killed = recipes.run("grpo", merged(flags, { ["save-minutes"] = 1e-9 }), { env = { TRAP = "1" } })
    assert.equal("step-2 step-3", checkpoints(killed))
    resume("grpo", killed)
    recipes.assert_same_run(whole.out, killed.out, 5)
  end)
end)

describe("an episode's time limit", function()
  local HANG = "if e.step == 2 and e.member == 3 then rille.async.sleep(1e5) end"
  for when, file in pairs({
    ["before its first turn"] = episode(HANG, ""),
    ["after a turn"] = episode("", HANG),
    ["in a loop that tries again"] = episode("", ("repeat until pcall(function() %s end)"):format(HANG)),
    ["in its cleaning up"] = episode(("e:defer(function() %s end)"):format(HANG), ""),
  }) do
    it("leaves one that hangs " .. when .. " unscored, and the run goes on", function()
      local child = recipes.complete("grpo", { episode = file, ["episode-timeout"] = 0.5, steps = 3, beta = 0.1 })
      local failures = {}
      for step, line in ipairs(recipes.lines(child.out .. "/metrics.jsonl")) do
        failures[step] = line.reward_failures
        assert.is_number(line.loss)
      end
      assert.same({ 0, 2, 0 }, failures)
      local sample = recipes.lines(child.out .. "/samples.jsonl", "failure")[1]
      assert.equal(json.null, sample.reward)
      assert.matches("--episode-timeout", sample.failure, 1, true)
      assert.matches("warning: .*%-%-episode%-timeout", child.stderr)
    end)
  end

  it("stops the run, with a checkpoint, when every episode hangs", function()
    local file = episode("", "if e.step > 1 then rille.async.sleep(1e5) end")
    local child = recipes.run("grpo", { episode = file, ["episode-timeout"] = 0.2, steps = 9 })
    assert.same({ 1, "step-2" }, { child.status, checkpoints(child) })
    assert.matches("32 samples in a row .*%-%-episode%-timeout", child.stderr)
  end)

  it("does not count the time of sampling", function()
    local flags = { episode = episode("", ""), ["episode-timeout"] = 0.01, ["max-new-tokens"] = 40, steps = 1 }
    local child = recipes.complete("grpo", merged(flags, { ["ignore-eos"] = true, ["group-size"] = 256 }))
    assert.equal(0, recipes.lines(child.out .. "/metrics.jsonl")[1].unscored)
  end)
end)

describe("a signal while a step only waits", function()
  local TRAP = ("if %%s and os.getenv('TRAP') then %s rille.async.exec({ 'sleep', '1000' }) end "):format(SIGTERM)
  local CASES = {
    ["a tool"] = { episode = episode("", TRAP:format("e.step == 3 and e.key == 1 and e.member == 1")) },
    ["a reward"] = { reward = recipes.reward(TRAP:format("calls == 33") .. recipes.LETTERS), ["reward-timeout"] = 0 },
    ["an evaluation"] = {
      reward = recipes.reward(TRAP:format("calls == 38") .. recipes.LETTERS),
      ["eval-data"] = recipes.DATA,
      ["eval-every"] = 2,
    },
  }
  for what, flags in pairs(CASES) do
    it(("for %s saves the finished steps, which go on to the same bits"):format(what), function()
      flags.steps = 4
      local stopped = recipes.run("grpo", flags, { env = { TRAP = "1" } })
      assert.same({ 130, "step-2" }, { stopped.status, checkpoints(stopped) })
      assert.matches("Step 2 is saved; go on with %-%-resume", stopped.stderr)
      resume("grpo", stopped)
      recipes.assert_same_run(recipes.complete("grpo", flags).out, stopped.out, 4)
    end)
  end
end)

describe("a signal", function()
  it("lets the episodes that it drops clean up, also by waiting", function()
    local path = files.write("cleaned", "")
    local defer = ("e:defer(function() rille.async.exec({ 'sh', '-c', 'sleep 0.2; echo >> %s' }) end)"):format(path)
    local wait = ("if e.key == 1 and e.member == 1 then %s end rille.async.sleep(1e5)"):format(SIGTERM)
    assert.equal(130, recipes.run("grpo", { episode = episode(defer, wait) }).status)
    assert.equal(("\n"):rep(16), fs.read(path))
  end)

  it("lets an environment that waits often, but not for long, finish its rollout", function()
    local env = environment(("if calls == 1 then %s end rille.async.sleep(0.05)"):format(SIGTERM))
    local out = files.folder() .. "/run"
    local flags = { "--env", env, "--envs", "1", "--horizon", "32", "--eval-every", "0", "--out", out }
    assert.matches("interrupted after step 1", command.run({ "run", "ppo_control", unpack(flags) }).stderr)
  end)
end)

describe("os.exit", function()
  for where, flags in pairs({
    ["a reward"] = { reward = recipes.reward("if calls == 17 then os.exit(0) end " .. recipes.LETTERS) },
    ["an episode's own task"] = { episode = episode("", "if e.step == 2 then rille.async.timeout(9, os.exit) end") },
  }) do
    it(("in %s is its failure, after a checkpoint"):format(where), function()
      local child = recipes.run("grpo", flags)
      assert.same({ 1, "step-1" }, { child.status, checkpoints(child) })
      assert.matches("train.csv:%d: .* failed: .*it called os.exit", child.stderr)
    end)
  end

  it("in an environment is a failure too, after which the run goes on", function()
    local env = environment("if calls == 70 and os.getenv('TRAP') then os.exit(0) end")
    local child = { out = files.folder() .. "/run" }
    local flags = { "--env", env, "--envs", "4", "--horizon", "8", "--steps", "4", "--eval-every", "0" }
    local failed = command.run({ "run", "ppo_control", "--out", child.out, unpack(flags) }, { env = { TRAP = "1" } })
    assert.same({ 1, "step-2" }, { failed.status, checkpoints(child) })
    assert.matches("new episodes start", resume("ppo_control", child).stderr)
  end)

  it("in a script still exits", function()
    assert.equal(3, command.run({ "-e", "local _ = rille.rl os.exit(3)" }).status)
  end)
end)

describe("best/", function()
  -- Held-out rows score by the number of the evaluation.
  local HELD_OUT = files.write("test.csv", "prompt,held\nunseen,1\n")
  local function flags_for(scores, more)
    local held = "if sample.row.held then evaluated = (evaluated or tonumber(os.getenv('DONE') or 0)) + 1 "
      .. ("return ({ %s })[evaluated] end "):format(scores)
    local flags = { reward = recipes.reward(held .. recipes.LETTERS), ["eval-data"] = HELD_OUT, ["eval-every"] = 1 }
    return merged(flags, { steps = 4, ["save-every"] = 1 }, more)
  end

  local function model_in(child, name)
    return fs.read(("%s/%s/model.safetensors"):format(child.out, name))
  end

  it("holds the model of an early peak, through pruning and resuming, and is named", function()
    local flags = flags_for("0.1, 0.75, 0.5, 0.75, 0.2")
    local at_peak = model_in(recipes.complete("grpo", merged(flags, { steps = 1 })), "final")
    local first = recipes.complete("grpo", merged(flags, { steps = 2 }))
    local child = recipes.complete("grpo", merged(flags, { out = first.out, resume = true }), { env = { DONE = "3" } })
    assert.equal("step-3 step-4", checkpoints(child))
    assert.is_true(at_peak == model_in(child, "best"))
    local sentence = ("The best held-out reward was 0.75, at step 1; that model is in %s/best"):format(child.out)
    assert.matches(sentence, child.stdout, 1, true)
    assert.equal(0, command.run({ "report", child.out }).status)
    assert.matches(sentence, fs.read(child.out .. "/report.html"), 1, true)
  end)

  it("is set aside when a resumed run scores in another way", function()
    local first = recipes.complete("grpo", flags_for("1, 9", { steps = 1 }))
    local earlier = model_in(first, "best")
    local child = recipes.complete("grpo", flags_for("0.5", { steps = 2, out = first.out, resume = true }))
    assert.is_true(earlier == model_in(child, "best-step-1"))
    assert.matches("reward since step 2 was 0.5", child.stdout, 1, true)
    assert.is_true(model_in(child, "final") == model_in(child, "best"))
  end)

  it("ranks a mean that leaves out many samples below a whole one", function()
    local data = files.write("test.csv", "prompt,held\nunseen,1\nanother,1\n")
    local child = recipes.complete("grpo", flags_for("1, nil, 0.5, 0.5, nil, 0.9", { steps = 2, ["eval-data"] = data }))
    assert.matches("reward was 0.5, at step 1;", child.stdout, 1, true)
  end)

  it("is left alone if it holds the user's own model", function()
    local first = recipes.complete("grpo", flags_for("0.5, 0", { steps = 1 }))
    fs.write(first.out .. "/best/model.safetensors", model_in(first, "final"))
    local before = files.contents(first.out .. "/best")
    local again = flags_for("0.5, 0", { steps = 2, out = first.out, resume = true, ["max-new-tokens"] = 5 })
    local child = recipes.complete("grpo", again)
    assert.same(before, files.contents(first.out .. "/best"))
    assert.matches("best/ holds a model that this run did not put there", child.stderr)
    assert.not_matches("The best", child.stdout)
  end)

  it("is the model of the lowest held-out loss in sft", function()
    local flags = { reward = false, ["max-new-tokens"] = false, steps = 8, lr = 0.02, ["eval-every"] = 1 }
    flags["eval-data"] = files.write("test.csv", "prompt,answer\nhello,zq\n")
    local child, lowest = recipes.complete("sft", flags), nil
    for _, line in ipairs(recipes.lines(child.out .. "/metrics.jsonl", "eval_loss")) do
      lowest = lowest and lowest.eval_loss <= line.eval_loss and lowest or line
    end
    local again = recipes.complete("sft", merged(flags, { model = child.out .. "/best", steps = 0 }))
    assert.is_true(lowest.step > 0 and lowest.step < 8, lowest.step)
    assert.equal(lowest.eval_loss, recipes.lines(again.out .. "/metrics.jsonl")[1].eval_loss)
  end)
end)

describe("a run's health", function()
  -- Fits one weight, with Lua for the end of each step.
  local function fit(after_step, ...)
    local recipe = files.write(
      "fit.lua",
      ([[
      local weight = rille.ones({ 2 }):requires_grad(true)
      local optimizer = rille.optim.adamw({ weight = weight }, { lr = 0.1 })
      local run, factor = rille.run.start(rille.run.options(arg, "Fits."), optimizer), 1
      for step in run:steps() do
        local loss = (weight * factor):sum()
        loss:backward()
        run:log({ loss = loss:item(), grad_norm = (optimizer:step()) })
        %s
      end
      run:finish(function() end)]]):format(after_step)
    )
    local out = files.folder() .. "/run"
    local child = command.run({ "run", recipe, "--out", out, "--steps", "12", ... })
    child.out = out
    return child
  end

  local POISON = "if step == %d then rille.no_grad(weight.mul_, weight, 1 / 0) end"

  it("fails rather than save weights that are not finite, and keeps the last good checkpoints", function()
    local child = fit(POISON:format(5), "--save-every", "1")
    assert.same({ 1, "step-3 step-4" }, { child.status, checkpoints(child) })
    assert.matches("after step 5, weight holds NaN or an infinity.*checkpoint of step 4 stays", child.stderr)
    child = fit(POISON:format(12), "--save-every", "0")
    assert.same({ 1, nil }, { child.status, fs.kind(child.out .. "/final") })
  end)

  it("fails when gradients stay not finite, and prunes nothing meanwhile", function()
    local child = fit("if step == 3 then factor = 0 / 0 end", "--save-every", "1")
    assert.same({ 1, "step-2 step-3 step-4 step-5 step-6 step-7" }, { child.status, checkpoints(child) })
    assert.matches("not finite in 5 steps in a row", child.stderr)
    assert.matches("last step's loss is not finite", fit("if step == 11 then factor = 0 / 0 end").stderr)
    assert.equal(0, fit("factor = step == 3 and 0 / 0 or 1").status)
  end)

  it("is warned of when every gradient is exactly 0", function()
    local child = recipes.complete("grpo", { reward = recipes.reward("return 1"), beta = 0.1 })
    assert.matches("warning: step 2: the gradient was exactly 0 in every step", child.stderr)
    assert.matches("gradient was exactly 0", command.run({ "report", child.out }).stderr)
    assert.not_matches("exactly 0", fit("factor = 0").stderr)
  end)
end)

describe("math.random in a reward", function()
  it("follows --seed, and goes on alike after resuming", function()
    local flags = { reward = recipes.reward("return math.random()"), steps = 3 }
    local whole, short = recipes.complete("grpo", flags), recipes.complete("grpo", merged(flags, { steps = 1 }))
    resume("grpo", short, "--steps", "3")
    recipes.assert_same_run(whole.out, short.out, 3)
    local other = recipes.complete("grpo", merged(flags, { seed = 2, steps = 1 }))
    local function first_mean(child)
      return recipes.lines(child.out .. "/metrics.jsonl")[1].reward
    end
    assert.not_equal(first_mean(whole), first_mean(other))
  end)
end)
