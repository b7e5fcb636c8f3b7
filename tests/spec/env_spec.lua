local files = require("support.files")
local numbers = require("support.numbers")
local refuses = require("support.refuses")
local rille = require("rille")

local async, env = rille.async, rille.env

-- Counts its steps. `changes` replace its fields, and false removes one.
local function counter(changes)
  local code = { observation_size = 1, action_count = 2, max_steps = 3 }
  function code.reset(state)
    state.time = 0
    return { 0 }
  end
  function code.step(state, action)
    state.time = state.time + 1
    return { state.time }, 0.5, action == 1
  end
  for name, value in pairs(changes or {}) do
    code[name] = value or nil
  end
  return code
end

local function started(source, options)
  local copies = env.open(source, options)
  copies:reset()
  return copies
end

local function returning(...)
  local results = { ... }
  return function()
    return unpack(results, 1, 4)
  end
end

describe("the built-in environments", function()
  local STATES = {
    ["CartPole-v1"] = { "cartpole", { "position", "velocity", "angle", "spin" }, { 0.05, 0.05, 0.05, 0.05 } },
    ["Acrobot-v1"] = { "acrobot", { "shoulder", "elbow", "shoulder_spin", "elbow_spin" }, { 0.1, 0.1, 0.1, 0.1 } },
    ["Pendulum-v1"] = { "pendulum", { "angle", "spin" }, { math.pi, 1 } },
  }

  -- The built-in environment, with `after(state)` at the end of each reset.
  local function watched(name, after)
    local original, code = require("rille.tasks.control.env." .. STATES[name][1]), {}
    for key, value in pairs(original) do
      code[key] = value
    end
    function code.reset(state, random)
      local observation = original.reset(state, random)
      after(state)
      return observation
    end
    return code
  end

  local function one_rounding(value)
    return math.abs(value) * 2 ^ -22 + 1e-9
  end

  for _, case in ipairs(rille.json.read("tests/fixtures/control/environments.json")) do
    it(("step as Gymnasium's %s: %s"):format(case.env, case.about), function()
      local copies = started(watched(case.env, function(state)
        for i, field in ipairs(STATES[case.env][2]) do
          state[field] = case.start[i]
        end
      end))
      local step = {}
      for t, expected in ipairs(case.steps) do
        local _, episodes = copies:step({ expected[1] }, step)
        local flags = { step.terminated:item() == 1, step.truncated:item() == 1 }
        assert(flags[1] == expected[3] and flags[2] == expected[4], "the flags differ at step " .. t)
        local observation = episodes[1] and step.last_observations or step.observations
        numbers.close({ expected[2], unpack(expected, 5) }, { step.rewards, observation }, one_rounding, "step " .. t)
      end
    end)
  end

  for name, facts in pairs(STATES) do
    it(("start %s uniformly within Gymnasium's ranges"):format(name), function()
      local rows = {}
      local code = watched(name, function(state)
        rows[#rows + 1] = {}
        for i, field in ipairs(facts[2]) do
          rows[#rows][i] = state[field] / facts[3][i]
        end
      end)
      started(code, { count = 1000 })
      local draws, ones = rille.tensor(rows), rille.ones({ #facts[2] })
      numbers.close(ones * 0.99, draws:max(1), 0.01)
      numbers.close(ones * -0.99, draws:min(1), 0.01)
      numbers.close(ones / 3, draws:square():mean(1), 0.04)
    end)
  end
end)

describe("a batch of environments", function()
  it("resets a copy whose episode is over, and keeps its last observation", function()
    local copies = started(counter(), { count = 3 })
    copies:step({ 0, 0, 0 })
    local step, episodes = copies:step({ 0, 1, 0 })
    assert.same({ { copy = 2, reward = 1, length = 2 } }, episodes)
    numbers.close({ 2, 0, 2, 2 }, { step.observations, step.last_observations[2] })
    step = copies:step({ 0, 0, 1 })
    numbers.close({ 0, 1, 0, 3, 3 }, { step.observations, step.last_observations[1], step.last_observations[3] })
    assert.same({ { 0, 0, 1 }, { 1, 0, 1 } }, { step.terminated:totable(), step.truncated:totable() })
  end)

  it("keys random numbers by seed, stream, copy and episode alone", function()
    local function second_starts(options, steps)
      local code = counter({ max_steps = steps })
      function code.reset(_, random)
        return { random:normal() }
      end
      function code.step(_, _, random)
        return { random:integer(1, 6) }, 0
      end
      local copies, step = started(code, options), nil
      for _ = 1, steps do
        step = copies:step(rille.zeros({ options.count }, { dtype = "i32" }))
      end
      return numbers.flat(step.observations)
    end
    local starts = second_starts({ count = 3, seed = 5 }, 1)
    assert.are_not.equal(starts[1], starts[2])
    assert.same({ starts[1], starts[2] }, second_starts({ count = 2, seed = 5 }, 4))
    assert.are_not.same(starts, second_starts({ count = 3, seed = 6 }, 1))
    assert.are_not.same(starts, second_starts({ count = 3, seed = 5, stream = 1 }, 1))
  end)

  it("overlaps copies that wait, and keeps each result in its row", function()
    -- Each copy can finish only after the next one has, so the last must start while all others wait.
    local code, turns = counter(), {}
    function code.create(state, copy)
      state.copy, turns[copy] = copy, async.channel(1)
    end
    function code.step(state)
      local value = state.copy == 20 and 1 or turns[state.copy + 1]:receive() + 1
      turns[state.copy]:send(value)
      return { value }, state.copy
    end
    local step = started(code, { count = 20 }):step(rille.zeros({ 20 }, { dtype = "i32" }))
    numbers.close({ 20 - rille.arange(20), rille.arange(20) + 1 }, { step.observations, step.rewards })
  end)

  it("cancels the copies that wait when one fails", function()
    local code, never, ended = counter(), async.channel(1), {}
    function code.step(_, action)
      assert(action == 0, "it broke")
      ended[#ended + 1] = select(2, pcall(never.receive, never))
    end
    local copies = started(code, { count = 3 })
    assert.matches("it broke", refuses("step of copy 2: ", copies.step, copies, { 0, 1, 0 }))
    assert.same({ "task cancelled" }, ended)
  end)

  it("lets step_all write into the caller's tensors", function()
    local code = counter({ step = false })
    function code.step_all(_, actions, into)
      into.observations:copy_((actions + 7):unsqueeze(2))
      into.terminated:copy_(actions)
    end
    local into = { observations = rille.zeros({ 2, 1 }) }
    local _, episodes = started(code, { count = 2 }):step({ 0, 1 }, into)
    numbers.close({ 7, 0, 8, 2 }, { into.observations, into.last_observations[2], episodes[1].copy })
  end)

  it("restores any plain state exactly", function()
    local function fill(state)
      state.list, state[0.5], state[true], state["\255"] = { 0.1, -math.huge, { 2 ^ -1074 } }, "a\0b", false, 1 / 3
      return state
    end
    local seen
    local copies = started(counter({ create = fill }))
    copies:step({ 0 })
    local other = env.open(counter({
      close = function(state)
        seen = state
      end,
    }))
    assert.is_true(other:load_state(copies:state()))
    other:step({ 0 })
    assert.same({ { copy = 1, reward = 1.5, length = 3 } }, select(2, other:step({ 0 })))
    other:close()
    assert.same(fill({ time = 0 }), seen)
  end)

  it("refuses a wrong definition", function()
    local cases = {
      ['unknown option "max_step"; did you mean "max_steps"'] = { max_step = 1 },
      ["max_steps, an episode's time limit, must be an integer"] = { max_steps = false },
      ["observation_size must be an integer"] = { observation_size = 0 },
      ["give either action_count"] = { action_low = { 0 }, action_high = { 1 } },
      ["got 1 and 2 numbers"] = { action_count = false, action_low = { 0 }, action_high = { 1, 1 } },
      ["action_high[1] must be a number from 0"] = { action_count = false, action_low = { 0 }, action_high = { -1 } },
      ["reset must be a function"] = { reset = false },
      ["give either step"] = { step = false },
      ["give both save and load"] = { save = print },
    }
    for message, changes in pairs(cases) do
      refuses(message, env.load, counter(changes))
    end
    refuses('no file or built-in environment named "CartPole"; built in: CartPole-v1,', env.load, "CartPole")
    refuses("must return a table with reset and step, but returns nil", env.load, files.write("empty.lua", ""))
    refuses("broken.lua:1:", env.load, files.write("broken.lua", "return {"))
    refuses("it does not load", env.load, files.write("text.so", "text"))
  end)

  it("names the copy and the fault when an environment gives wrong results", function()
    local cases = {
      ["the observation must be a list of 1 numbers, got a list of 2"] = returning({ 1, 2 }, 0),
      ["the observation must be a list of 1 numbers, got 4"] = returning(4, 0),
      ['entry 1 of the observation must be a number, got "a"'] = returning({ "a" }, 0),
      ["entry 1 of the observation is nan"] = returning({ 0 / 0 }, 0),
      ["entry 1 of the observation is inf"] = returning({ 1e39 }, 0),
      ["the reward must be a number, got nil"] = returning({ 1 }),
      ["the reward is -inf"] = returning({ 1 }, -math.huge),
      ["terminated must be true, false or nil, got 0"] = returning({ 1 }, 0, 0),
    }
    for message, step in pairs(cases) do
      local copies = started(counter({ step = step }))
      refuses("the environment: step of copy 1: " .. message, copies.step, copies, { 0 })
    end
    refuses("reset of copy 1: entry 1 of the observation is nan", started, counter({ reset = returning({ 0 / 0 }) }))
    local idle = started(counter({ step = false, step_all = returning() }))
    refuses("entry 1 of the observation is not written", idle.step, idle, { 0 })
  end)

  it("refuses wrong actions and buffers, and calls out of order", function()
    local copies = env.open("CartPole-v1", { count = 2 })
    refuses("call reset first", copies.step, copies, { 0, 0 })
    copies:reset()
    refuses("action 2 is not from 0 to 1", copies.step, copies, { 0, 2 })
    refuses("actions must be a contiguous i32[2], got i32[1]", copies.step, copies, { 0 })
    refuses("rewards must be a contiguous f32[2]", copies.step, copies, { 0, 0 }, { rewards = rille.zeros({ 1 }) })
    copies:close()
    refuses("was closed", copies.reset, copies)
    local pendulum = started("Pendulum-v1")
    refuses("an action is NaN", pendulum.step, pendulum, { { 0 / 0 } })
  end)
end)

describe("an environment in C", function()
  local SOURCE = [[
    #include "rille_env.h"
    static const char *create(void **batch, int count, void *data) { *batch = data; return count > 1 ? "one only" : 0; }
    static void destroy(void *batch) {}
    static const char *reset(void *batch, int copy, uint64_t seed, float *to) { *to = *(float *)batch; return 0; }
    // Reports a part of the address that it writes to.
    static const char *step(void *batch, const rille_env_buffers *buffers) {
        *buffers->observations = (uintptr_t)buffers->observations %% 1000003;
        *buffers->truncated = *buffers->discrete_actions == 1 ? 255 : 0;
        return *buffers->discrete_actions == 2 ? "no such move" : 0;
    }
    static float start = 42;
    const rille_env_definition %s = {%s, 1, 3, .max_steps = 9, .user_data = &start, create, destroy, reset, %s};
  ]]

  local function library(...)
    local source = files.write("env.c", SOURCE:format(...))
    local result = async.exec({ "cc", "-shared", "-fPIC", "-Ihost/include", source, "-o", source .. ".so" })
    assert(result.status == 0, result.stderr)
    return source .. ".so"
  end

  it("writes straight into the caller's tensor, and its messages are raised", function()
    local path = library("rille_env", "RILLE_ENV_ABI", "step")
    local copies = started(path)
    local step = copies:step({ 0 })
    local address = require("ffi").cast("uintptr_t", require("rille.tensor.handle").address(step.observations))
    assert.equal(tonumber(address % 1000003), step.observations:item())
    step = copies:step({ 1 })
    numbers.close({ 42, 1, 0 }, { step.observations, step.truncated, step.terminated })
    refuses(path .. ": step: no such move", copies.step, copies, { 2 })
    refuses(path .. ": create: one only", env.open, path, { count = 2 })
  end)

  it("is refused if it exports nothing, is for another ABI or lacks a function", function()
    refuses("must export a rille_env_definition named rille_env", env.load, library("other", "1", "step"))
    refuses("abi is 99", env.load, library("rille_env", "99", "step"))
    refuses("must not be NULL", env.load, library("rille_env", "RILLE_ENV_ABI", "0"))
  end)
end)
