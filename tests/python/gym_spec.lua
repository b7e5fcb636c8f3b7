local command = require("support.command")
local files = require("support.files")
local fs = require("rille.base.fs")
local python = require("support.python")
local recipes = require("support.recipes")
local refuses = require("support.refuses")
local rille = require("rille")

-- Walks from a random start. It terminates at 3 or more, and Gymnasium truncates it after 4 steps.
local PATH = python.file(
  [=[
import gymnasium, numpy, random
from gymnasium import spaces
class Walk(gymnasium.Env):
    observation_space = spaces.Box(-100, 100, (1, 2))
    action_space = spaces.Discrete(2, start=1)
    def __init__(self, **spaces):
        vars(self).update(spaces)
    def observe(self):
        return numpy.array([[self.at, self.noise]], dtype="float32")
    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.at = 0
        self.noise = random.SystemRandom().random() if os.getenv("UNSEEDED") else self.np_random.random()
        return self.observe(), {}
    def step(self, action):
        Walk.steps = getattr(Walk, "steps", 0) + 1
        if Walk.steps == 70 and os.getenv("FAULT") and first(os.environ["FAULT_NAME"]):
            exec(os.environ["FAULT"])
        self.at += action - 1
        return self.observe(), numpy.float32(action * self.noise), self.at >= 3, False, {}
gymnasium.register("Walk-v0", Walk, max_episode_steps=4)
gymnasium.register("Pair-v0", Walk, kwargs={"action_space": spaces.MultiDiscrete([2, 2])})
]=],
  "walk.py"
)
local FOLDER = PATH:match("^(.*)/")

local function train(flags, variables)
  local out = flags.out or files.folder() .. "/run"
  local arguments = { "run", "ppo_control", "--env", flags.env or "gym:walk:Walk-v0", "--out", out, "--envs", "4" }
  for word in ("--horizon 10 --steps 4 --eval-episodes 4 --save-every 1 " .. (flags.more or "")):gmatch("%S+") do
    table.insert(arguments, word)
  end
  variables = variables or {}
  variables.FAULT_NAME = out:gsub("/", "_")
  local child = command.run(arguments, { cwd = FOLDER, env = variables })
  child.out = out
  return child
end

local function assert_same_run(expected, got)
  assert(got.status == 0, got.stderr)
  assert.same(recipes.lines(expected.out .. "/metrics.jsonl"), recipes.lines(got.out .. "/metrics.jsonl"))
  local weights = "/final/policy.safetensors"
  assert.is_true(fs.read(expected.out .. weights) == fs.read(got.out .. weights))
end

describe("a Gymnasium environment", function()
  local clean
  setup(function()
    require("luv").os_setenv("PYTHONPATH", FOLDER)
    clean = train({})
    assert(clean.status == 0, clean.stderr)
  end)
  teardown(function()
    python.stop()
    require("luv").os_unsetenv("PYTHONPATH")
  end)

  it("tells termination from truncation, and gives the last observation of each", function()
    local env = rille.env.open("gym:walk:Walk-v0", { count = 2 })
    local first = env:reset():totable()
    assert.are_not.equal(first[1][2], first[2][2])
    env:step({ 1, 0 })
    env:step({ 1, 0 })
    local step = env:step({ 1, 0 })
    assert.same({ { 1, 0 }, { 0, 0 } }, { step.terminated:totable(), step.truncated:totable() })
    assert.same({ 3, first[1][2] }, step.last_observations:totable()[1])
    assert.equal(0, step.observations:totable()[1][1])
    assert.same({ 2 * first[1][2], first[2][2] }, step.rewards:totable())
    step = env:step({ 1, 1 })
    assert.same({ { 0, 0 }, { 0, 1 } }, { step.terminated:totable(), step.truncated:totable() })
    assert.same({ 1, first[2][2] }, step.last_observations:totable()[2])
    env:close()
  end)

  it("has its spaces: discrete observations are one-hot, and continuous actions have their bounds", function()
    local lake = rille.env.open("gym:FrozenLake-v1")
    assert.same({ { 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0 } }, lake:reset():totable())
    lake:close()
    local pendulum = rille.env.open("gym:Pendulum-v1")
    local definition = pendulum.definition
    assert.same({ { -2 }, { 2 }, 200 }, { definition.action_low, definition.action_high, definition.max_steps })
    local cosine, sine, speed = unpack(pendulum:reset():totable()[1])
    local cost = math.atan2(sine, cosine) ^ 2 + 0.1 * speed ^ 2 + 0.001 * 2 ^ 2
    assert.near(-cost, pendulum:step({ { 5 } }).rewards:item(), 1e-4)
    pendulum:close()
  end)

  it("is refused if it has other spaces, or does not exist", function()
    refuses("its actions are MultiDiscrete([2 2]), but must be a Box or a Discrete", rille.env.load, "gym:walk:Pair-v0")
    refuses("Environment `CartPol` doesn't exist", rille.env.load, "gym:CartPol-v1")
  end)

  for name, fault in pairs({ dies = "os._exit(1)", hangs = "sum(range(10**15))" }) do
    it("that " .. name .. " once is brought back, and the run has the same bits", function()
      assert_same_run(clean, train({ more = "--env-timeout 3" }, { FAULT = fault }))
    end)
  end

  it("that raises stops the run after a checkpoint, with its traceback", function()
    local run = train({}, { FAULT = "1 / 0" })
    assert.equal(1, run.status)
    assert.matches('Step 1 is saved.*walk.py", line %d+, in step.*ZeroDivisionError', run.stderr)
    assert_same_run(clean, train({ out = run.out, more = "--resume" }))
  end)

  it("that does not follow its seed starts new episodes on resuming, and says so", function()
    local run = train({}, { FAULT = "1 / 0", UNSEEDED = "1" })
    local resumed = train({ out = run.out, more = "--resume" }, { UNSEEDED = "1" })
    assert.equal(0, resumed.status)
    assert.matches("new episodes start", resumed.stderr)
  end)
end)
