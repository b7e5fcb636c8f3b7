--- `rille.control`: what a recipe for control tasks needs around its loss: a policy, rollouts, minibatches, evaluation.
local Folder = require("rille.run.folder")
local Moments = require("rille.rl.moments")
local Policy = require("rille.control.policy")
local Rollouts = require("rille.control.rollouts")
local async = require("rille.async")
local capture = require("rille.control.capture")
local check = require("rille.check")
local env = require("rille.env")
local errors = require("rille.errors")
local fs = require("rille.fs")
local handle = require("rille.tensor.handle")
local raw = require("rille.tensor.raw")
local run = require("rille.run")
local scope = require("rille.scope")
local streams = require("rille.control.streams")
local tensors = require("rille.tensor")
local terminal = require("rille.terminal")
local transfer = require("rille.tensor.transfer")

local control = { policy = Policy.new, load = Policy.load, backward_of = capture.backward_of, moments = Moments.new }

--- The defaults that depend on the environment. Pendulum's episodes all end together, so a shorter rollout would often
--- hold no swing-up, and the policy would forget it.
local DEFAULTS = { total_steps = 500000, envs = 64, horizon = 64 }
local OWN_DEFAULTS = {
  ["CartPole-v1"] = { total_steps = 130000 },
  ["Pendulum-v1"] = { envs = 20, horizon = 200 },
}

---@param text string
---@param key string
---@return string
local function with_defaults(text, key)
  local parts = { tostring(DEFAULTS[key]) }
  for _, name in ipairs(env.NAMES) do
    local own = (OWN_DEFAULTS[name] or {})[key]
    parts[#parts + 1] = own and name .. ": " .. own
  end
  return ("%s [%s]"):format(text, table.concat(parts, "; "))
end

-- stylua: ignore
---@type rille.Option[]
local OPTIONS = {
  { "env", "string", "CartPole-v1", table.concat(env.NAMES, ", ") .. ", a Lua file or a shared library", file = true },
  { "total-steps", "integer", nil, with_defaults("Environment steps in all", "total_steps"), min = 0, max = 2 ^ 50 },
  { "steps", "integer", nil, "Rollouts in all, in place of --total-steps", min = 0, max = 2 ^ 31 },
  { "envs", "integer", nil, with_defaults("Copies of the environment", "envs"), min = 1, max = 2 ^ 20, fixed = true },
  { "horizon", "integer", nil, with_defaults("Steps of each copy in a rollout", "horizon"),
    min = 1, max = 2 ^ 20, fixed = true },
  { "minibatches", "integer", 4, "Updates in each pass over a rollout", min = 1 },
  { "width", "integer", 32, "Of each hidden layer of the actor and the critic", min = 1, max = 4096, fixed = true },
  { "layers", "integer", 2, "Hidden layers in each", min = 0, max = 64, fixed = true },
  { "normalize", { "on", "off" }, "on", "Scale observations by their running mean and deviation", fixed = true },
  { "eval-episodes", "integer", 100, "Greedy episodes in an evaluation", min = 1 },
  { "graph-capture", { "on", "off" }, "on", "Replay the policy and the loss from C; the bits are the same" },
  { "threads", "integer", 1, "CPU threads; more pay off with wider layers", min = 1, max = 1024 },
}

--- Whether --steps decides the run's length. A config.json holds both, so what was changed since counts.
---@param options table<string, any>
---@param arguments string[]
---@return boolean
local function steps_decide(options, arguments)
  local flags, path = getmetatable(options).set:from_flags(arguments), options.out .. "/config.json"
  if flags.steps and flags.total_steps then
    errors.usage("give --total-steps or --steps, not both")
  elseif flags.steps or flags.total_steps or not options.steps then
    return flags.steps ~= nil
  end
  return not options.total_steps or fs.kind(path) ~= nil and Folder.read_record(path).steps ~= options.steps
end

--- As `rille.run.options`, with the options of environments and policies, and both `steps` and `total_steps` set.
---@param arguments string[]
---@param description string
---@param ... rille.Option[]
---@return table<string, any>
function control.options(arguments, description, ...)
  local options = run.options(arguments, description, OPTIONS, ...)
  local is_by_steps = steps_decide(options, arguments)
  for key, default in pairs(DEFAULTS) do
    options[key] = options[key] or (OWN_DEFAULTS[options.env] or {})[key] or default
  end
  local rollout_size = options.envs * options.horizon
  if rollout_size > 2 ^ 28 then
    errors.usage("--envs times --horizon is %d, but a rollout holds at most %d steps", rollout_size, 2 ^ 28)
  elseif 2 * options.minibatches > rollout_size then
    errors.usage("--minibatches is %d, but each needs two of a rollout's %d steps", options.minibatches, rollout_size)
  elseif is_by_steps then
    options.total_steps = options.steps * rollout_size
  end
  options.steps = math.ceil(options.total_steps / rollout_size)
  errors.as_usage(check.integer, options.steps, "the number of rollouts", 0, 2 ^ 31)
  return options
end

--- An environment's copies, and the policy that plays in them.
---@class rille.ControlTask
---@field definition rille.EnvDefinition
---@field policy rille.Policy
---@field rollouts rille.ControlRollouts
---@field package options table<string, any>
---@field package act fun(inputs: rille.NamedTensors): rille.Tensor greedy
local Task = { __name = "task" }
Task.__index = Task

--- The environments and a new policy, as the options describe them.
---@param options table<string, any> from `control.options`
---@return rille.ControlTask
function control.task(options)
  local definition, seed, is_captured = env.load(options.env), options.seed, options.graph_capture == "on"
  local policy = Policy.new(definition, {
    width = options.width,
    layers = options.layers,
    normalize = options.normalize == "on",
    dtype = options.dtype,
    seed = seed,
  })
  local copies = env.open(definition, { count = options.envs, seed = seed, stream = streams.TRAINING_ENVIRONMENTS })
  local rollouts =
    Rollouts.new(copies, policy, { horizon = options.horizon, seed = seed, use_graph_capture = is_captured })
  local act = capture.forward(function(inputs)
    return policy:for_environment((policy:sample(inputs.observations)))
  end, is_captured)
  local on_job = async._shared().on_job
  if on_job then
    on_job({ model = policy })
  end
  return setmetatable(
    { definition = definition, policy = policy, rollouts = rollouts, options = options, act = act },
    Task
  )
end

--- Each copy plays a fixed number of episodes. Taking the first to end would favour short ones.
---@param self rille.ControlTask
---@param copies rille.Env
---@param wanted integer
---@return rille.EnvEpisode[]
local function play_greedily(self, copies, wanted)
  local played, counted, step = {}, {}, { observations = copies:reset() }
  while #counted < wanted do
    local _, episodes = copies:step(
      self.act({ observations = transfer.to(step.observations, self.policy.device) }),
      step --[[@as rille.EnvStep]]
    )
    for _, episode in ipairs(episodes) do
      local earlier = played[episode.copy] or 0
      played[episode.copy] = earlier + 1
      counted[#counted + 1] = earlier * copies.count + episode.copy <= wanted and episode or nil
    end
  end
  return counted
end

--- Greedy episodes in copies of their own, which start alike in every evaluation of a run.
---@return table<string, number> metrics
function Task:evaluate()
  local options = self.options
  local wanted, stream = options.eval_episodes, streams.EVALUATION_ENVIRONMENTS
  -- No more copies than training has, and no more than it takes for as few rounds.
  local count = math.ceil(wanted / math.ceil(wanted / options.envs))
  local copies = env.open(self.definition, { count = count, seed = options.seed, stream = stream })
  local episodes = scope(play_greedily, self, copies, wanted)
  copies:close()
  local reward, length, squares = 0, 0, 0
  for _, episode in ipairs(episodes) do
    reward, length = reward + episode.reward, length + episode.length
  end
  for _, episode in ipairs(episodes) do
    squares = squares + (episode.reward - reward / wanted) ^ 2
  end
  return { eval_reward = reward / wanted, eval_reward_std = math.sqrt(squares / wanted), eval_length = length / wanted }
end

--- Logs and shows an evaluation, if the run is due for one.
---@param current rille.Run
function Task:evaluate_if_due(current)
  if current:evaluation_due() then
    current:phase("evaluation")
    local metrics = self:evaluate()
    current:phase(nil)
    current:log_evaluation(metrics)
    local text = "step %d: greedy return %.1f, deviation %.1f over %d episodes"
    terminal.print(text, current.step, metrics.eval_reward, metrics.eval_reward_std, self.options.eval_episodes)
  end
end

--- 0 to count - 1 in a random order.
---@param count integer
---@param key { seed: integer, stream: integer }
---@param device rille.Device
---@return rille.Tensor
local function permutation(count, key, device)
  local order, rows = handle.to_fill({ count }, "i32")
  -- An f32 draw has 24 bits, which would favour some places of a long list.
  local draws = tensors.rand({ count, 2 }, { seed = key.seed, stream = key.stream, device = "cpu" })
  local units = handle.pointer(draws)
  for i = 0, count - 1 do
    local other = math.floor((units[2 * i] + units[2 * i + 1] * 2 ^ -24) * (i + 1))
    rows[i] = rows[other]
    rows[other] = i
  end
  draws:free()
  return transfer.placed(order, device)
end

--- Shuffles the rows of the tensors alike, and deals them into `count` tables like `batch`, as evenly as can be.
---@param batch rille.NamedTensors
---@param count integer
---@param key { seed: integer, step: integer, epoch: integer } decides the order
---@return rille.NamedTensors[]
function control.minibatches(batch, count, key)
  local _, first = next(check.type(batch, "table", "minibatches: the batch"))
  local rows = handle.checked(first, "minibatches: an entry of the batch"):size(1)
  check.integer(count, "minibatches: the count", 1, rows)
  key = check.options(key, { "seed", "step", "epoch" }, "minibatches")
  local step = check.integer(key.step, "minibatches: step", 0, 2 ^ 31)
  local stream = streams.of_shuffle(step, check.integer(key.epoch, "minibatches: epoch", 1, 2 ^ 20))
  return scope(function()
    local order, minibatches = permutation(rows, { seed = key.seed, stream = stream }, assert(first):device()), {}
    for name, tensor in pairs(batch) do
      if handle.checked(tensor, "minibatches: " .. name):size(1) ~= rows then
        errors.raise("minibatches: %s is %s, but another tensor has %d rows", name, handle.describe(tensor), rows)
      end
      local shuffled = tensor:detach():index_select(1, order)
      for i = 1, count do
        local before = math.floor((i - 1) * rows / count)
        minibatches[i] = minibatches[i] or {}
        minibatches[i][name] = raw.narrowed(shuffled, 1, before + 1, math.floor(i * rows / count) - before)
      end
    end
    return minibatches
  end)
end

return control
