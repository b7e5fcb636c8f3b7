-- GRPO: sample a group of answers to each prompt, and move the model towards those that score above their group.
--
--   rille run grpo                                      learn the default task
--   rille run grpo --data train.jsonl --reward number   learn yours
--   rille run -n 4 grpo --shard full                    on four ranks
--   rille new grpo mine.lua                             copy this file to change it
local rille = require("rille")
local dist, rl = rille.dist, rille.rl

local options = rille.run.options(arg, "Fine-tunes a model with GRPO.", rl.OPTIONS, rl.ROLLOUT_OPTIONS, dist.OPTIONS, {
  { "steps", "integer", 40, "Steps in all", min = 0, max = 2 ^ 31 },
  { "lr", "number", nil, "AdamW's learning rate [2e-5, or 2e-4 with --lora]", min = 0, max = 10 },
  { "lr-schedule", rille.optim.SCHEDULES, "constant_with_warmup", "How the learning rate changes" },
  { "warmup-steps", "integer", 0, "Updates over which it rises from 0", min = 0 },
  { "weight-decay", "number", 0, "AdamW's weight decay, which spares norms and biases", min = 0 },
  { "max-grad-norm", "number", 1, "Gradients are clipped to this norm; 0: never", min = 0 },
  {
    "loss",
    { "dapo", "grpo", "dr_grpo", "gspo", "cispo" },
    "dapo",
    "How ratios are bounded and token losses averaged",
  },
  { "advantage", { "group", "rloo", "reinforce++" }, "group", "What a sample's reward is compared with" },
  { "updates", "integer", 1, "Passes over each rollout, with an update after each", min = 1 },
  { "epsilon", "number", 0.2, "The ratio is clipped to within this of 1", min = 0 },
  { "epsilon-high", "number", nil, "Another bound for ratios above 1 [--epsilon]", min = 0 },
  { "ratio-cap", "number", 5, "The largest weight of a token under --loss cispo", min = 0 },
  { "beta", "number", 0, "The weight of the KL penalty to the starting model", min = 0 },
  { "micro-tokens", "integer", 2048, "Tokens per micro-batch; changes memory and rounding only", min = 1 },
  { "recompute", "flag", false, "Recompute activations in backward, to save memory" },
  { "recompute-fraction", "number", nil, "Do so in this share of the blocks, evenly spaced", min = 0, max = 1 },
  { "keep-activations", "integer", 0, "Reuse the work of a rollout of up to this many tokens", min = 0, max = 2 ^ 24 },
})

local job = rl.load(options) -- which sets options.lora if --model is an adapter
options.lr = options.lr or (options.lora and 2e-4 or 2e-5)
local policy, layout, rollouts = job.model, job.layout, rl.rollouts(job)
local schedule = { lr = options.lr, steps = options.steps * options.updates, warmup = options.warmup_steps }
local optimizer = layout:adamw(policy, {
  lr = rille.optim.schedule(options.lr_schedule, schedule),
  weight_decay = options.weight_decay,
  max_grad_norm = options.max_grad_norm,
})
local run = rille.run.start(options, optimizer, { rollouts = rollouts.state })
local recompute = options.recompute_fraction or options.recompute
local scoring = { temperature = options.temperature, recompute = recompute, activations = job.engine.activations }

--- The weight of each of a sample's tokens in the step's loss. Totals are the whole step's, so the loss and its
--- gradient do not depend on how the step is cut into micro-batches.
---@param sample rille.ScoredSample
---@param totals table<string, number>
---@return number
local function token_weight(sample, totals)
  if options.loss == "grpo" or options.loss == "gspo" then
    return 1 / (#sample.tokens * totals.samples)
  elseif options.loss == "dr_grpo" then
    return 1 / (options.max_new_tokens * totals.samples)
  end
  return 1 / totals.tokens
end

--- Each token's loss, before the KL term.
---@param batch rille.MicroBatch
---@param logprobs rille.Tensor
---@param log_ratio rille.Tensor
---@return rille.Tensor
local function policy_losses(batch, logprobs, log_ratio)
  local advantage = batch:per_token("advantage")
  local ratio = (options.loss == "gspo" and batch:sample_means(log_ratio) or log_ratio):exp()
  if options.loss == "cispo" then
    return -ratio:detach():minimum(options.ratio_cap) * advantage * logprobs
  end
  local clipped = ratio:clamp(1 - options.epsilon, 1 + (options.epsilon_high or options.epsilon))
  return -(ratio * advantage):minimum(clipped * advantage)
end

--- One micro-batch's part of the loss. Adds what it measures to `sums`.
---@param batch rille.MicroBatch
---@param totals table<string, number>
---@param sums table<string, number>
---@return rille.Tensor
local function loss_of(batch, totals, sums)
  local logprobs = policy:completion_logprobs(batch.groups, scoring)
  if not batch.proximal then -- the step's first update, whose weights the ratio is clipped around
    batch.proximal = logprobs:detach():keep()
    batch.reference = options.beta > 0 and job:reference_logprobs(batch.groups, scoring):keep()
    batch.gap = batch:mismatch(logprobs, policy.version)
  end
  local losses = policy_losses(batch, logprobs, logprobs - batch.proximal)
    * batch:staleness_weights(batch.proximal, options.max_stale_weight)
  if batch.reference then
    local gap = batch.reference - logprobs
    local kl = gap:expm1() - gap
    losses = losses + kl * options.beta
    sums.kl = (sums.kl or 0) + kl:sum():item() / totals.tokens
  end
  sums.trained_tokens = sums.trained_tokens + logprobs:numel()
  local weights = batch:per_token(function(sample)
    return token_weight(sample, totals)
  end)
  return (losses * weights):sum()
end

--- Without a KL term, a sample with no advantage has no gradient. It still counts in the totals.
---@param sample rille.ScoredSample
---@return boolean
local function has_gradient(sample)
  return options.beta > 0 or sample.advantage ~= 0
end

--- Kept activations agree with the rollout by construction, so one sample is also scored from scratch.
---@param group rille.Group
---@return number
local function mismatch_from_scratch(group)
  local alone = rl.micro_batches({ { prompt = group.prompt, samples = { group.samples[1] } } }, math.huge)[1]
  local plain = { temperature = options.temperature }
  return alone:mismatch(rille.no_grad(policy.completion_logprobs, policy, alone.groups, plain), policy.version)
end

--- The metrics are the last update's, but only the first sees weights that sampled.
---@param groups rille.Group[]
---@return table<string, any> metrics
local function train(groups)
  run:phase("forward")
  local totals, batches = rl.summary(groups), job:micro_batches(groups, has_gradient) -- this rank's batches
  local metrics, mismatch = {}, scoring.activations and mismatch_from_scratch(groups[1]) or 0
  for _ = 1, options.updates do
    local sums = { loss = 0, trained_tokens = 0 }
    layout:each(batches, function(batch)
      run:phase("forward")
      local loss = loss_of(batch, totals, sums)
      run:phase("backward")
      loss:backward()
      sums.loss, mismatch = sums.loss + loss:item(), math.max(mismatch, batch.gap)
    end)
    run:phase("optimizer")
    metrics = layout:sum(sums)
    metrics.lr, metrics.logprob_mismatch = optimizer:rate(), layout:max(mismatch)
    metrics.grad_norm, metrics.updated = optimizer:step()
  end
  return metrics
end

---@param groups rille.Group[]
local function set_advantages(groups)
  local is_rloo = options.advantage == "rloo"
  local settings = { scale = options.loss ~= "dr_grpo" and not is_rloo, leave_one_out = is_rloo }
  if options.advantage == "reinforce++" then
    return rl.advantages(rl.samples(groups), settings)
  end
  for _, group in ipairs(groups) do
    rl.advantages(group.samples, settings)
  end
end

local report = rl.report(run, job)
report:evaluate_if_due()
for _ in run:steps() do
  local groups = rollouts:take(run)
  set_advantages(groups)
  report:step(groups, train(groups))
  report:evaluate_if_due()
end
report:show_before_and_after()
run:finish(function(folder)
  job:save(folder)
end)
