local command = require("support.command")
local files = require("support.files")
local fs = require("rille.base.fs")
local lines = require("support.recipes").lines
local numbers = require("support.numbers")
local refuses = require("support.refuses")
local rille = require("rille")

local control = rille.control

local SMALL = "--envs 4 --horizon 8 --width 8 --epochs 2 --minibatches 3 --eval-episodes 2 --steps 6 "

-- Runs the recipe with flags in one string, in a new folder unless they name one.
local function run(flags, options)
  local out = flags:match("%-%-out (%S+)") or files.folder() .. "/run"
  local arguments = { "run", options and options.recipe or "ppo_control", "--out", out }
  for word in flags:gmatch("%S+") do
    arguments[#arguments + 1] = word
  end
  local child = command.run(arguments, options)
  child.out = out
  return child
end

local function complete(flags, options)
  local child = run(flags, options)
  assert(child.status == 0, child.stderr)
  return child
end

local function results(child)
  return { lines(child.out .. "/metrics.jsonl"), fs.read(child.out .. "/final/policy.safetensors") }
end

-- A random walk, which kills its process at the step that KILL_AT counts. `more` is code for the end of its file.
local function walk(more)
  return files.write("walk.lua", [[
    local walk, calls = { observation_size = 1, action_count = 2, max_steps = 11 }, 0
    function walk.reset(state, random)
      state.place = random:normal()
      return { state.place }
    end
    function walk.step(state, action, random)
      calls = calls + 1
      if calls == tonumber(os.getenv("KILL_AT") or "") then
        require("luv").kill(require("luv").os_getpid(), "sigkill")
      elseif os.getenv("WAITS") and calls % 7 < 2 then
        rille.async.sleep(0.001 * (calls % 3))
      end
      state.place = state.place + action - 0.5 + random:uniform(-0.2, 0.2)
      return { state.place }, -math.abs(state.place), math.abs(state.place) > 2
    end
  ]] .. (more or "") .. " return walk")
end

describe("the recipe ppo_control", function()
  local KINDS = { discrete = "action_count = 3", continuous = "action_low = { 0, 0 }, action_high = { 1, 1 }" }
  for kind, actions in pairs(KINDS) do
    it(("has PyTorch's loss and gradient for %s actions"):format(kind), function()
      local path = ("tests/fixtures/control/%s.safetensors"):format(kind)
      local env = files.write(
        "env.lua",
        ("return { observation_size = 3, max_steps = 1, reset = error, step = error, %s }"):format(actions)
      )
      local child = complete(
        "--steps 1 --width 5 --epochs 1 --minibatches 1 --eval-every 0 --save-every 0 --gamma 0.9 --lambda 0.8 "
          .. "--epsilon 0.15 --value-weight 0.7 --entropy-weight 0.05 --env "
          .. env,
        { recipe = "tests/support/replayed_control.lua", env = { FIXTURE = path } }
      )
      local actual = { metric = lines(child.out .. "/metrics.jsonl")[1] }
      actual.grad = rille.safetensors.load(child.out .. "/gradients.safetensors")
      local compared = 0
      for key, expected in pairs(rille.safetensors.load(path)) do
        local group, name = key:match("^(%a+)%.(.*)")
        if actual[group] then
          numbers.close(expected, actual[group][name], 2e-6, key)
          compared = compared + 1
        end
      end
      assert.equal(kind == "discrete" and 20 or 21, compared)
    end)
  end

  it("raises the return on CartPole, on policy, and leaves a policy that loads and acts", function()
    local child =
      complete("--envs 16 --horizon 64 --width 16 --lr 0.01 --minibatches 2 --total-steps 12000 --eval-episodes 8")
    local steps, evaluations =
      lines(child.out .. "/metrics.jsonl", "loss"), lines(child.out .. "/metrics.jsonl", "eval_reward")
    assert.same({ 12, 12288, 0, 12 }, { #steps, steps[12].env_steps, evaluations[1].step, evaluations[2].step })
    assert.is_true(steps[1].episode_return < 30 and steps[12].episode_return > 60 and evaluations[2].eval_reward > 150)
    for _, step in ipairs(steps) do
      assert.equal(0, step.logprob_mismatch)
    end

    -- Stream 1 has the evaluation's starts.
    local policy, copies =
      control.load(child.out .. "/final"), rille.env.open("CartPole-v1", { count = 8, seed = 1, stream = 1 })
    local step, first_returns = { observations = copies:reset() }, {}
    assert.equal(policy:act(step.observations)[3]:item(), policy:act(step.observations[3]:totable()))
    for _ = 1, 500 do
      for _, episode in ipairs(select(2, copies:step(policy:act(step.observations), step))) do
        first_returns[episode.copy] = first_returns[episode.copy] or episode.reward
      end
    end
    assert.equal(evaluations[2].eval_reward, rille.tensor(first_returns):mean():item())
  end)

  describe("with examples/custom_env", function()
    local library = files.folder() .. "/reach.so"
    setup(function()
      local flags = { "cc", "-shared", "-fPIC", "-Ihost/include", "examples/custom_env/reach.c", "-o", library, "-lm" }
      assert.equal("", rille.async.exec(flags).stderr)
    end)

    for language, env in pairs({ C = library, Lua = "examples/custom_env/reach.lua" }) do
      it(("learns continuous actions in %s"):format(language), function()
        local flags = "--envs 16 --horizon 32 --width 16 --lr 0.01 --minibatches 2 --steps 10 --eval-episodes 16 --env "
        local log = complete(flags .. env).out .. "/metrics.jsonl"
        local evaluations = lines(log, "eval_reward")
        assert.is_true(evaluations[1].eval_reward < -25 and evaluations[2].eval_reward > -12)
        assert.equal(0, lines(log, "loss")[10].logprob_mismatch)
      end)
    end

    it("resumes the one in C to the same bits, and goes further by either measure", function()
      local flags = SMALL .. "--lr-schedule constant --eval-every 0 --dtype bf16 --env " .. library
      local resumed = complete(flags .. " --steps 2")
      complete("--resume --steps 4 --out " .. resumed.out)
      complete("--resume --total-steps 190 --out " .. resumed.out)
      assert.same(results(complete(flags)), results(resumed))
    end)
  end)

  describe("on an environment in Lua", function()
    local unbroken
    setup(function()
      unbroken = results(complete(SMALL .. "--env " .. walk()))
    end)

    local function killed_and_resumed(env)
      local killed = run(SMALL .. "--save-every 3 --env " .. env, { env = { KILL_AT = 170 } })
      assert.equal(9, killed.signal)
      local resumed = complete("--resume --out " .. killed.out)
      assert.matches("after step 3", resumed.stderr)
      return resumed, killed
    end

    it("gives the same bits with waits, more threads and no graph capture, but not with another seed", function()
      local flags = SMALL .. "--env " .. walk()
      assert.same(unbroken, results(complete(flags .. " --threads 2 --graph-capture off", { env = { WAITS = 1 } })))
      assert.are_not.same(unbroken, results(complete(flags .. " --seed 2")))
    end)

    it("resumes after kill -9 to the same bits", function()
      assert.same(unbroken, results(killed_and_resumed(walk())))
    end)

    local HOLDS_A_FUNCTION = "function walk.create(state) state.tool = print end "

    it("does so through save and load where the state is not plain data", function()
      local methods =
        "function walk.save(state) return state.place end function walk.load(state, x) state.place = x end"
      assert.same(unbroken, results(killed_and_resumed(walk(HOLDS_A_FUNCTION .. methods))))
    end)

    it("warns without those, and resumes with new episodes", function()
      local resumed, killed = killed_and_resumed(walk(HOLDS_A_FUNCTION))
      assert.matches("cannot be saved: state.tool is a function", killed.stderr, 1, true)
      assert.matches("new episodes start", resumed.stderr)
      assert.equal(#unbroken[1], #results(resumed)[1])
    end)
  end)

  it("skips and reports the updates of a rollout whose returns overflow, and goes on", function()
    local overflow = [[
      local step = walk.step
      function walk.step(...)
        local observation, reward = step(...)
        return observation, calls <= 32 and -3e38 or reward
      end
    ]]
    local child = complete(SMALL .. "--eval-every 0 --env " .. walk(overflow))
    local steps = lines(child.out .. "/metrics.jsonl")
    assert.same({ 0, 6, 6 }, { steps[1].updates, steps[2].updates, steps[6].updates })
    assert.matches("step 1: a gradient was not finite", child.stderr)
    for _, part in ipairs({ "optimizer", "return_moments" }) do
      local path = ("%s/checkpoints/step-6/%s.safetensors"):format(child.out, part)
      for name, tensor in pairs(rille.safetensors.load(path)) do
        assert.equal(1, tensor:to("f32"):isfinite():all():item(), name)
      end
    end
  end)

  it("gives one message for bad options and for a bad environment", function()
    local cases = {
      { 2, "give --total-steps or --steps, not both", "--steps 1 --total-steps 5" },
      { 2, "--minibatches is 3, but each needs two of a rollout's 4 steps", "--envs 2 --horizon 2 --minibatches 3" },
      { 1, "walk.lua: step of copy 1: ", "--env " .. walk("function walk.step(state) return state.no.field end") },
    }
    for _, case in ipairs(cases) do
      local child = run(case[3])
      assert.equal(case[1], child.status)
      assert.matches(case[2], child.stderr, 1, true)
      assert.not_matches("traceback", child.stderr)
    end
  end)
end)

describe("control.options", function()
  it("takes an environment's own defaults, unless flags are given", function()
    local threads = rille.threads()
    local function resolved(...)
      local options = control.options({ "--threads", tostring(threads), ... }, "")
      return { options.envs, options.total_steps, options.steps }
    end
    assert.same({ 64, 500000, 123 }, resolved("--env", "mine.lua"))
    assert.same({ 20, 500000, 125 }, resolved("--env", "Pendulum-v1"))
    assert.same({ 5, 2000, 2 }, resolved("--env", "Pendulum-v1", "--envs", "5", "--steps", "2"))
  end)
end)

describe("rollouts", function()
  it("bootstrap a time limit from the true last observation, and let no trace cross a reset", function()
    -- Copy 1 is cut off after each step, and copy 2 ends. An observation is its own value.
    local env = files.write(
      "env.lua",
      [[return {
      observation_size = 1, action_count = 1, max_steps = 1,
      create = function(state, copy) state.ends = copy == 2 end,
      reset = function() return { 0.5 } end,
      step = function(state) return { 2 }, 1, state.ends end,
    }]]
    )
    local task = control.task({ env = env, envs = 2, horizon = 2, seed = 1 })
    local _, traces = task.rollouts:collect(1)
    traces.values, traces.observations, traces.gamma = traces.observations:squeeze(2), nil, 0.9
    numbers.close({ 2.3, 2.3, 0.5, 0.5 }, rille.ops.gae(traces), 1e-6)
  end)

  it("go on where the last one stopped, and average the last 100 episodes", function()
    local env = files.write(
      "env.lua",
      [[return {
      observation_size = 1, action_count = 1, max_steps = 3,
      reset = function(state) state.time, state.episode = 0, (state.episode or 0) + 1 return { 0 } end,
      step = function(state) state.time = state.time + 1 return { state.time }, state.episode end,
    }]]
    )
    local rollouts = control.task({ env = env, envs = 1, horizon = 4, seed = 1, graph_capture = "on" }).rollouts
    rollouts:collect(1)
    local batch, traces = rollouts:collect(2)
    numbers.close({ 1, 2, 0, 1 }, batch.observations)
    numbers.close({ 1, 2, 3, 0, 1, 2 }, traces.observations)
    assert.same({ { 0, 2, 4 }, { true, true } }, { traces.cu_seqlens, traces.bootstrap })
    for step = 3, 90 do
      rille.scope(rollouts.collect, rollouts, step)
    end
    assert.same({ episodes = 120, episode_return = 3 * (21 + 120) / 2, episode_length = 3 }, rollouts:summary())
  end)
end)

describe("a policy", function()
  local BOX = { observation_size = 2, action_low = { 0, -3 }, action_high = { 10, -1 } }

  it("starts with orthogonal weights", function()
    local weight = control.policy(BOX, { width = 6 }).critic[1].weight
    numbers.close({ 2, 0, 0, 2 }, weight:transpose(1, 2):matmul(weight), 1e-6)
  end)

  it("samples discrete actions with their probabilities", function()
    local policy = control.policy({ observation_size = 1, action_count = 3 }, { layers = 0 })
    policy.actor[1].bias:detach():copy_(rille.tensor({ 0.1, 0.2, 0.7 }):log())
    local actions = policy:act(rille.zeros({ 10000, 1 }), { sample = true, seed = 1 })
    numbers.close({ 0.1, 0.2, 0.7 }, actions:unsqueeze(2):eq(rille.arange(3)):mean(1), 0.015)
  end)

  it("samples continuous actions with its deviation, and keeps them within their bounds", function()
    local policy = control.policy(BOX)
    policy.log_std:detach():copy_(rille.tensor({ 0.1, 5 }):log())
    assert.same({ 5, -2 }, policy:act({ 0, 0 }))
    local actions = policy:act(rille.zeros({ 4000, 2 }), { sample = true, seed = 1 })
    numbers.close({ 0.5, -3, -1 }, { actions:std(1)[1], actions:min(1)[2], actions:max(1)[2] }, 0.02)
    refuses("takes observations of shape [N, 2], got f32[1, 3]", policy.act, policy, { 1, 2, 3 })
  end)

  it("is not loaded from another format, or with weights that do not fit", function()
    local folder = files.folder()
    refuses("holds no policy.json", control.load, folder)
    control.policy(BOX, { width = 4 }):save(folder)
    local text = fs.read(folder .. "/policy.json")
    fs.write(folder .. "/policy.json", (text:gsub('"width": 4', '"width": 5')))
    refuses("has no actor.1.bias[5]", control.load, folder)
    fs.write(folder .. "/policy.json", (text:gsub('"format_version": 1', '"format_version": 2')))
    refuses("has format 2, but this Rille reads format 1", control.load, folder)
  end)
end)

describe("minibatches", function()
  it("hold every row once, with its fields together, in another order in each epoch", function()
    local function order(epoch)
      local batch, rows = { a = rille.arange(11), b = rille.arange(11) * 2 }, {}
      for i, minibatch in ipairs(control.minibatches(batch, 3, { seed = 1, step = 1, epoch = epoch })) do
        numbers.close(minibatch.a * 2, minibatch.b)
        assert.equal(i == 1 and 3 or 4, minibatch.a:numel())
        rows[i] = minibatch.a
      end
      return numbers.flat(rows)
    end
    local first = order(1)
    assert.are_not.same(first, order(2))
    table.sort(first)
    numbers.close(rille.arange(11), first)
  end)
end)

describe("backward_of", function()
  it("gives gradients to every leaf on each replay, and refuses what a recording cannot do", function()
    local weight = rille.tensor({ 2 }, { requires_grad = true })
    local backward = control.backward_of(function(inputs)
      return (weight:square() * inputs.x):sum()
    end)
    for x = 1, 3 do
      weight:zero_grad()
      numbers.close({ 4 * x, 4 * x }, { backward({ x = rille.tensor({ x }) }), weight:grad() })
    end
    refuses("cannot add to gradients", backward, { x = rille.tensor({ 1 }) })
    local reads = control.backward_of(function(inputs)
      return weight * inputs.x:item()
    end)
    refuses("cannot be read while a graph is recorded", reads, { x = rille.tensor({ 1 }) })
  end)
end)
