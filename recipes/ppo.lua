-- PPO: a critic learns what each state is worth, and the model moves towards the tokens that did better than that.
--
--   rille run ppo                                          learn the default task
--   rille run ppo --data train.jsonl --reward reward.lua   learn yours
--   rille new ppo mine.lua                                 copy this file to change it
local rille = require("rille")
local dist, rl = rille.dist, rille.rl

local OWN = {
  { "steps", "integer", 40, "Steps in all", min = 0, max = 2 ^ 31 },
  { "batch-size", "integer", 16, "Prompts per step", min = 1, max = 2 ^ 20, fixed = true },
  { "group-size", "integer", 2, "Samples per prompt", min = 1, max = 2 ^ 20 },
  { "epochs", "integer", 2, "Passes over each rollout", min = 1, max = 1000 },
  { "minibatches", "integer", 2, "Updates in each pass", min = 1 },
  { "lr", "number", nil, "The policy's learning rate [1e-5, or 2e-4 with --lora]", min = 0, max = 10 },
  { "epsilon", "number", 0.2, "The ratio is clipped to within this of 1", min = 0 },
  { "epsilon-high", "number", nil, "Another bound for ratios above 1 [--epsilon]", min = 0 },
  { "dual-clip", "number", nil, "A token's loss is at most this times |advantage| [no bound]", min = 1 },
  { "max-ratio", "number", 5, "A minibatch with a higher mean ratio ends the step's updates", min = 1 },
  { "beta", "number", 0.02, "The price of a nat of KL to the starting model", min = 0 },
  { "kl-target", "number", nil, "Adapt beta towards this many nats a sample [beta is fixed]", min = 1e-9 },
  { "kl-horizon", "integer", 1000, "Beta changes by at most a fifth over this many samples", min = 1 },
  { "score-clip", "number", nil, "Scores are clipped to within this of 0 [no bound]", min = 0 },
  { "gamma", "number", 1, "GAE's discount", min = 0, max = 1 },
  { "lambda", "number", 0.95, "GAE's trace decay", min = 0, max = 1 },
  { "bootstrap", { "on", "off" }, "off", "Give a sample that was cut off its last value, besides its score" },
  { "whiten", { "on", "off" }, "on", "Give each step's advantages mean 0 and variance 1" },
  { "critic", "string", nil, "A model for a separate critic [a head on the policy]", fixed = true, file = "model" },
  { "critic-lr", "number", nil, "The critic's learning rate [3e-4 for a head, 1e-5 for a model]", min = 0, max = 10 },
  { "value-weight", "number", 0.1, "The weight of the value loss", min = 0 },
  { "value-clip", "number", 0.5, "Values are clipped to within this of those before the step", min = 0 },
  { "value-norm", { "on", "off" }, "on", "Normalise returns by their running mean and variance", fixed = true },
}
local about = "Fine-tunes a model with PPO."
local options = rille.run.options(arg, about, rl.OPTIONS, rl.ROLLOUT_OPTIONS, dist.OPTIONS, rl.TRAINING_OPTIONS, OWN)

local needs = { reference = options.beta > 0, critic = options.critic, minibatches = options.minibatches }
local job = rl.load(options, needs) -- which sets options.lora if --model is an adapter
options.lr = options.lr or (options.lora and 2e-4 or 1e-5)
options.critic_lr = options.critic_lr or (options.critic and 1e-5 or 3e-4)
local critic = rl.critic(job.model, options.critic)
local updates = options.steps * options.epochs * math.min(options.minibatches, options.batch_size * options.group_size)
local optimizer = rille.run.adamw(job.layout, job.model, options, { lr = options.lr, updates = updates })
local critic_optimizer = rille.run.adamw(job.layout, critic, options, { lr = options.critic_lr, updates = updates })
local rollouts = rl.rollouts(job)
local moments = rl.moments() -- of all returns so far
local adaptive = { factor = 1 } -- on --beta
local extras = { critic = critic_optimizer, moments = moments, beta = adaptive, rollouts = rollouts.state }
local run = rille.run.start(options, optimizer, extras)
local trainer = rl.trainer(run, job)
local report = rl.report(run, job)

--- What the policy, the critic and the reference make of each sample, before the step changes any weight.
---@param batch rille.MicroBatch
---@return table<string, rille.Tensor>
local function measure(batch)
  local logprobs, _, values = critic:forward(batch, trainer.scoring)
  local measured = { old_logprobs = logprobs, values = values }
  if options.beta > 0 then
    measured.reference = job:reference_logprobs(batch.groups, trainer.scoring)
  end
  return measured
end

--- Each token pays for its KL to the reference, and a sample's last token gets the score.
---@param packed rille.PackedSamples
---@param metrics table<string, any>
---@return rille.Tensor
local function shaped_rewards(packed, metrics)
  local bound = options.score_clip or math.huge
  local rewards = packed:at_ends("reward"):clamp(-bound, bound)
  if options.beta == 0 then
    return rewards
  end
  local log_ratio = packed:join("logprobs") - packed:join("reference")
  metrics.kl = log_ratio:sum():item() / #packed.samples
  metrics.beta = options.beta * adaptive.factor
  if options.kl_target then
    local excess = math.max(-0.2, math.min(metrics.kl / options.kl_target - 1, 0.2))
    adaptive.factor = adaptive.factor * (1 + excess * math.min(#packed.samples / options.kl_horizon, 1))
  end
  return rewards - log_ratio * metrics.beta
end

--- Gives each sample its `advantages`, and the critic's `targets`.
---@param packed rille.PackedSamples
---@param metrics table<string, any>
local function estimate(packed, metrics)
  local advantages, returns = rille.ops.gae({
    rewards = shaped_rewards(packed, metrics),
    values = moments:denormalize(packed:join("values")),
    cu_seqlens = packed.offsets,
    bootstrap = options.bootstrap == "on" and packed.cut_off or nil,
    gamma = options.gamma,
    lambda = options.lambda,
  })
  metrics.mean_return = returns:mean():item()
  metrics.explained_variance = 1 - advantages:var():item() / returns:var():item()
  local whitening = rl.moments() -- Moments change nothing until they are updated.
  if options.whiten == "on" then
    whitening:update(advantages)
  end
  if options.value_norm == "on" then
    moments:update(returns)
  end
  packed:split({ advantages = whitening:normalize(advantages), targets = moments:normalize(returns) })
  packed:average("advantages", "advantage") -- for samples.jsonl
end

--- The sum of a micro-batch's token losses.
---@param batch rille.MicroBatch
---@param tally rille.Tally
---@return rille.Tensor
local function loss_of(batch, tally)
  local logprobs, values = critic:forward(batch, trainer.scoring)
  local advantages = batch:per_token("advantages")
  local old_logprobs = batch:per_token("old_logprobs")
  local ratio = (logprobs - old_logprobs):exp()
  local unclipped = -advantages * ratio
  local clipped = -advantages * ratio:clamp(1 - options.epsilon, 1 + (options.epsilon_high or options.epsilon))
  local policy_loss = unclipped:maximum(clipped)
  if options.dual_clip then
    policy_loss = policy_loss:minimum(advantages:abs() * options.dual_clip)
    tally:add({ dual_clip_fraction = policy_loss:lt(unclipped) })
  end
  policy_loss = policy_loss * batch:staleness_weights(old_logprobs, options.max_stale_weight) -- 1 unless stale

  local targets = batch:per_token("targets")
  local before = batch:per_token("values")
  local miss = (values - targets):square()
  local held_miss = (values:clamp(before - options.value_clip, before + options.value_clip) - targets):square()
  local value_loss = miss:maximum(held_miss) / 2

  local loss = policy_loss + value_loss * options.value_weight
  tally:add({ loss = loss, policy_loss = policy_loss, value_loss = value_loss, ratio = ratio })
  tally:add({ clip_fraction = clipped:gt(unclipped), value_clip_fraction = held_miss:gt(miss) })
  return loss:sum()
end

--- One update of both networks. Its loss is a mean over the whole minibatch, however that is cut into micro-batches.
---@param minibatch rille.Group[]
---@param step_tally rille.Tally
---@return boolean done false if the ratio has run away, and then nothing is updated
local function update(minibatch, step_tally)
  local tally = rl.tally()
  trainer:backward(minibatch, function(batch, totals)
    return loss_of(batch, tally) / totals.tokens
  end)
  local figures = tally:across(job.layout):means()
  if figures.ratio > options.max_ratio then
    optimizer:zero_grad()
    critic_optimizer:zero_grad()
    return false
  end
  figures.grad_norm = optimizer:step()
  figures.critic_grad_norm = critic_optimizer:step()
  step_tally:add(figures)
  return true
end

---@param groups rille.Group[] with scored samples only
---@return table<string, any> metrics
local function train(groups)
  local metrics = trainer:observe(groups, measure)
  rille.scope(estimate, rl.pack(rl.samples(groups)), metrics)
  metrics.lr = optimizer:rate()
  local tally = rl.tally()
  local updates_before = optimizer.steps
  for _, minibatch in ipairs(rl.minibatches(groups, options, run.step)) do
    metrics.stopped_early = not update(minibatch, tally)
    if metrics.stopped_early then
      break
    end
  end
  metrics.updates = optimizer.steps - updates_before
  return tally:means(metrics)
end

report:evaluate_if_due()
for _ in run:steps() do
  local groups = rollouts:take(run) -- sampled and scored
  local scored = rl.scored(groups)
  report:step(groups, scored[1] and train(scored) or { updates = 0 })
  report:evaluate_if_due()
end
report:show_before_and_after()
run:finish(function(folder)
  job:save(folder)
  critic:save(folder .. "/critic", moments)
end)
