-- PPO for control tasks: play the policy in many copies of an environment, and move it towards the actions that did
-- better than its critic expected, but never far in one step.
--
--   rille run ppo_control                        balance CartPole
--   rille run ppo_control --env mine.lua         learn your own environment
--   rille new ppo_control mine.lua               copy this file to change it
local rille = require("rille")
local control = rille.control

local options = control.options(arg, "Trains a policy on a control task with PPO.", {
  { "lr", "number", 5e-3, "Adam's learning rate", min = 0, max = 10 },
  { "lr-schedule", rille.optim.SCHEDULES, "linear", "How the learning rate changes from rollout to rollout" },
  { "max-grad-norm", "number", 0.5, "Gradients are clipped to this norm; 0: never", min = 0 },
  { "gamma", "number", 0.99, "The discount", min = 0, max = 1 },
  { "lambda", "number", 0.97, "GAE's decay", min = 0, max = 1 },
  { "epochs", "integer", 4, "Passes over each rollout", min = 1, max = 2 ^ 20 },
  { "epsilon", "number", 0.2, "The ratio is clipped to within this of 1", min = 0 },
  { "value-weight", "number", 0.5, "The weight of the critic's loss", min = 0 },
  { "entropy-weight", "number", 0, "The weight of the entropy bonus", min = 0 },
  { "target-kl", "number", nil, "No further pass after one whose mean KL is above this", min = 0 },
})

local task = control.task(options)
local policy = task.policy
-- The critic predicts returns in units of these moments, so that one set of options suits rewards of any scale.
local return_moments = control.moments()
local schedule = rille.optim.schedule(options.lr_schedule, { lr = options.lr, steps = options.steps })
local optimizer = rille.optim.adamw(policy, { eps = 1e-5, max_grad_norm = options.max_grad_norm })
local run = rille.run.start(options, optimizer, {
  rollouts = task.rollouts,
  observation_moments = policy.moments,
  return_moments = return_moments,
})

--- One minibatch's loss, and what to log of it. This is recorded once and then replayed, so it cannot read a tensor
--- with `item`, and what changes during the run must be in `batch`. With --graph-capture off it is plain Lua.
---@param batch table<string, rille.Tensor>
---@return rille.Tensor loss
---@return table<string, rille.Tensor> measured
---@return rille.Tensor log_ratio
local function loss_of(batch)
  local logprobs, entropies = policy:logprobs(batch.observations, batch.actions)
  local log_ratio = logprobs - batch.logprobs
  local ratio = log_ratio:exp()
  local advantages = (batch.advantages - batch.advantages:mean()) / (batch.advantages:std() + 1e-8)
  local clipped = ratio:clamp(1 - options.epsilon, 1 + options.epsilon)
  local policy_loss = -(ratio * advantages):minimum(clipped * advantages):mean()
  local value_loss = (policy:values(batch.observations) - batch.targets):square():mean() / 2
  local entropy = entropies:mean()
  local loss = policy_loss + value_loss * options.value_weight - entropy * options.entropy_weight
  local measured = {
    loss = loss,
    policy_loss = policy_loss,
    value_loss = value_loss,
    entropy = entropy,
    approx_kl = (ratio - 1 - log_ratio):mean(),
    clip_fraction = clipped:ne(ratio):mean(),
  }
  return loss, measured, log_ratio
end

local train_epoch = task:trainer(run, optimizer, loss_of)

--- Gives the batch its advantages and the critic's targets. No trace crosses a reset, and one that was cut off, by a
--- time limit or by the rollout's end, goes on with the value of its true last observation.
---@param batch table<string, rille.Tensor>
---@param traces rille.Traces
---@param metrics table<string, any>
local function add_advantages(batch, traces, metrics)
  local advantages, returns = rille.ops.gae({
    rewards = traces.rewards,
    values = return_moments:denormalize(policy:values(traces.observations)),
    cu_seqlens = traces.cu_seqlens,
    bootstrap = traces.bootstrap,
    gamma = options.gamma,
    lambda = options.lambda,
  })
  return_moments:update(returns)
  batch.advantages = advantages
  batch.targets = return_moments:normalize(returns)
  metrics.explained_variance = 1 - advantages:var():item() / returns:var():item()
end

task:evaluate_if_due(run)
for step in run:steps() do
  rille.scope(function()
    local batch, traces, metrics = task:collect(run)
    rille.no_grad(add_advantages, batch, traces, metrics)
    optimizer.lr = schedule(step - 1)
    for epoch = 1, options.epochs do
      train_epoch(batch, epoch, metrics) -- an update for each minibatch; the last pass's metrics are logged
      if options.target_kl and metrics.approx_kl > options.target_kl then
        break
      end
    end
    -- Only now, so that sampling and training saw the same observations.
    policy.moments:update(batch.observations)
    run:log(metrics)
  end)
  task:evaluate_if_due(run)
end
run:finish(function(folder)
  policy:save(folder)
end)
task.rollouts:close()
