--- `rille.control`: what a recipe for control tasks needs around its loss: a policy, rollouts, minibatches, evaluation.
local Moments = require("rille.train.moments")
local Policy = require("rille.tasks.control.policy")
local Rollouts = require("rille.tasks.control.rollouts")
local async = require("rille.base.async")
local capture = require("rille.tasks.control.capture")
local env = require("rille.tasks.control.env")
local minibatches = require("rille.tasks.control.minibatches")
local scope = require("rille.tensor.scope")
local streams = require("rille.tasks.control.streams")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")
local transfer = require("rille.tensor.transfer")
local user_code = require("rille.train.user_code")

local control = {
  options = require("rille.tasks.control.options"),
  minibatches = minibatches,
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
  local definition = env.load(options.env)
  local seed = options.seed
  local is_captured = options.graph_capture == "on"
  local policy = Policy.new(definition, {
    width = options.width,
    layers = options.layers,
    normalize = options.normalize == "on",
    dtype = options.dtype,
    seed = seed,
  })
  local timeout = options.env_timeout
  local copies =
    env.open(definition, { count = options.envs, seed = seed, stream = streams.TRAINING, timeout = timeout })
  local rollouts =
    Rollouts.new(copies, policy, { horizon = options.horizon, seed = seed, use_graph_capture = is_captured })
  local act = capture.forward(function(inputs)
    return policy:for_environment((policy:sample(inputs.observations)))
  end, is_captured)
  local on_job = async._shared().on_job
  if on_job then
    on_job({ model = policy })
  end
  local task = { definition = definition, policy = policy, rollouts = rollouts, options = options, act = act }
  return setmetatable(task, Task)
end

--- Plays the step's rollout, as `rollouts:collect` does, and saves the steps before it if an environment fails. The
--- time from here to the first update counts as `time_advantages`.
---@param run rille.Run
---@return rille.NamedTensors batch
---@return rille.Traces
---@return table<string, any> metrics of the episodes
function Task:collect(run)
  run:phase("rollout")
  local batch, traces = run:protect(self.rollouts.collect, self.rollouts, run.step)
  local metrics = self.rollouts:summary()
  metrics.env_steps = run.step * self.options.envs * self.options.horizon
  run:phase("advantages")
  metrics.reward = traces.rewards:mean():item()
  return batch, traces, metrics
end

--- A function that makes one pass over a batch: it shuffles that into --minibatches, and updates after each. It sets
--- in `metrics` the pass's means of what `loss_of` measures, `grad_norm`, `lr`, `updates` and `logprob_mismatch`.
---@param run rille.Run
---@param optimizer rille.AdamW
---@param loss_of function as for `backward_of`; gives the loss, scalar tensors to log by name, and the log-ratios
---@return fun(batch: rille.NamedTensors, epoch: integer, metrics: table<string, any>)
function Task:trainer(run, optimizer, loss_of)
  local options = self.options
  local backward = capture.backward_of(function(minibatch)
    local loss, measured, log_ratio = loss_of(minibatch)
    return loss, measured, log_ratio:abs():max()
  end, { use_graph_capture = options.graph_capture == "on" })
  return function(batch, epoch, metrics)
    run:phase("update")
    metrics.lr = optimizer:rate()
    local parts = minibatches(batch, options.minibatches, { seed = options.seed, step = run.step, epoch = epoch })
    local means = { grad_norm = 0 }
    for _, minibatch in ipairs(parts) do
      local _, measured, largest_log_ratio = backward(minibatch)
      for name, value in pairs(measured) do
        means[name] = (means[name] or 0) + value:item() / #parts
      end
      -- Only the first minibatch sees the weights that sampled.
      metrics.logprob_mismatch = metrics.logprob_mismatch or largest_log_ratio:item()
      local norm, updated = optimizer:step()
      means.grad_norm = means.grad_norm + norm / #parts
      metrics.updates = (metrics.updates or 0) + (updated and 1 or 0)
      if not updated then
        run:warn("a gradient was not finite, so its update was skipped; try a lower --lr", "not finite")
      end
    end
    tables.overlay(metrics, means)
  end
end

--- Each copy plays a fixed number of episodes. Taking the first to end would favour short ones.
---@param self rille.ControlTask
---@param copies rille.Env
---@param wanted integer
---@return rille.EnvEpisode[]
local function play_greedily(self, copies, wanted)
  local played, counted = {}, {}
  local step = { observations = copies:reset() } ---@type table
  while #counted < wanted do
    local actions = self.act({ observations = transfer.to(step.observations, self.policy.device) })
    local _, episodes = copies:step(actions, step)
    for _, episode in ipairs(episodes) do
      local earlier = played[episode.copy] or 0
      played[episode.copy] = earlier + 1
      if earlier * copies.count + episode.copy <= wanted then
        table.insert(counted, episode)
      end
    end
  end
  return counted
end

--- Greedy episodes in copies of their own, which start alike in every evaluation of a run.
---@return table<string, number> metrics
function Task:evaluate()
  local options = self.options
  local wanted = options.eval_episodes
  -- No more copies than training has, and no more than it takes for as few rounds.
  local count = math.ceil(wanted / math.ceil(wanted / options.envs))
  local settings = { count = count, seed = options.seed, stream = streams.EVALUATION, timeout = options.env_timeout }
  local copies = env.open(self.definition, settings)
  local episodes = user_code.call(scope, play_greedily, self, copies, wanted)
  copies:close()
  local reward = tables.sum(tables.pluck(episodes, "reward"))
  local length = tables.sum(tables.pluck(episodes, "length"))
  local squares = 0
  for _, episode in ipairs(episodes) do
    squares = squares + (episode.reward - reward / wanted) ^ 2
  end
  return { eval_reward = reward / wanted, eval_reward_std = math.sqrt(squares / wanted), eval_length = length / wanted }
end

--- Logs and shows an evaluation, if the run is due for one.
---@param run rille.Run
function Task:evaluate_if_due(run)
  if run:evaluation_due() then
    run:phase("evaluation")
    local metrics = run:protect_evaluation(self.evaluate, self)
    run:phase(nil)
    run:log_evaluation(metrics, function(folder)
      self.policy:save(folder)
    end)
    local text = "step %d: greedy return %.1f, deviation %.1f over %d episodes"
    terminal.print(text, run.step, metrics.eval_reward, metrics.eval_reward_std, self.options.eval_episodes)
  end
end

return control
