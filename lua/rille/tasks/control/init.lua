--- `rille.control`: what a recipe for control tasks needs around its loss: a policy, rollouts, minibatches, evaluation.
local Moments = require("rille.train.moments")
local Policy = require("rille.tasks.control.policy")
local Rollouts = require("rille.tasks.control.rollouts")
local async = require("rille.base.async")
local capture = require("rille.tasks.control.capture")
local env = require("rille.tasks.control.env")
local scope = require("rille.tensor.scope")
local streams = require("rille.tasks.control.streams")
local terminal = require("rille.base.terminal")
local transfer = require("rille.tensor.transfer")
local user_code = require("rille.train.user_code")

local control = {
  options = require("rille.tasks.control.options"),
  minibatches = require("rille.tasks.control.minibatches"),
  policy = Policy.new,
  load = Policy.load,
  backward_of = capture.backward_of,
  moments = Moments.new,
}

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
  local episodes = user_code.call(scope, play_greedily, self, copies, wanted)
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
    local metrics = current:protect_evaluation(self.evaluate, self)
    current:phase(nil)
    current:log_evaluation(metrics, function(folder)
      self.policy:save(folder)
    end)
    local text = "step %d: greedy return %.1f, deviation %.1f over %d episodes"
    terminal.print(text, current.step, metrics.eval_reward, metrics.eval_reward_std, self.options.eval_episodes)
  end
end

return control
