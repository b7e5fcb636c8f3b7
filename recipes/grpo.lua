-- GRPO: sample a group of answers to each prompt, and move the model towards those that score above their group.
--
--   rille run grpo                                      learn the default task
--   rille run grpo --data train.jsonl --reward number   learn yours
--   rille run -n 4 grpo --shard full                    on four ranks
--   rille new grpo mine.lua                             copy this file to change it
local rille = require("rille")
local dist, rl = rille.dist, rille.rl

local OWN = {
  { "steps", "integer", 40, "Steps in all", min = 0, max = 2 ^ 31 },
  { "lr", "number", nil, "AdamW's learning rate [2e-5, or 2e-4 with --lora]", min = 0, max = 10 },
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
  { "entropy-coef", "number", 0, "The weight of a bonus for the mean entropy", min = 0 },
  { "mask-truncated", "flag", false, "Leave samples that were cut off out of the loss" },
  {
    "overlong-buffer",
    "integer",
    nil,
    "Over this many last tokens of the limit, a penalty grows to 1 [none]",
    min = 1,
  },
  rl.KEEP_ACTIVATIONS,
}
local about = "Fine-tunes a model with GRPO."
local options = rille.run.options(arg, about, rl.OPTIONS, rl.ROLLOUT_OPTIONS, dist.OPTIONS, rl.TRAINING_OPTIONS, OWN)

local job = rl.load(options, { reference = options.beta > 0 }) -- which sets options.lora if --model is an adapter
options.lr = options.lr or (options.lora and 2e-4 or 2e-5)
local schedule = { lr = options.lr, updates = options.steps * options.updates }
local optimizer = rille.run.adamw(job.layout, job.model, options, schedule)
local rollouts = rl.rollouts(job)
local run = rille.run.start(options, optimizer, { rollouts = rollouts.state })
local trainer = rl.trainer(run, job)
local report = rl.report(run, job)

--- DAPO's soft penalty for length, which is logged as the reward "overlong".
---@param groups rille.Group[]
local function penalize_length(groups)
  local buffer = math.min(options.overlong_buffer, options.max_new_tokens)
  for _, sample in ipairs(rl.samples(groups)) do
    sample.rewards.overlong = math.min(0, (options.max_new_tokens - buffer - #sample.tokens) / buffer)
    sample.reward = sample.reward and sample.reward + sample.rewards.overlong
  end
  for _, group in ipairs(groups) do
    penalize_length(group.discarded or {}) -- which count in the metrics
  end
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

--- The step's tokens that are in the loss.
---@param totals table<string, number>
---@return number
local function tokens_in(totals)
  return totals.tokens - (options.mask_truncated and totals.cut_off_tokens or 0)
end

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
  return 1 / tokens_in(totals)
end

--- Each token's loss before the KL term, and whether its ratio was clipped.
---@param batch rille.MicroBatch
---@param logprobs rille.Tensor
---@param log_ratio rille.Tensor
---@return rille.Tensor
---@return rille.Tensor
local function policy_losses(batch, logprobs, log_ratio)
  local advantage = batch:per_token("advantage")
  local ratio = (options.loss == "gspo" and batch:sample_means(log_ratio) or log_ratio):exp()
  if options.loss == "cispo" then
    local capped = ratio:detach():minimum(options.ratio_cap) * advantage
    return -capped * logprobs, capped:lt(ratio * advantage)
  end
  local unclipped = ratio * advantage
  local clipped = ratio:clamp(1 - options.epsilon, 1 + (options.epsilon_high or options.epsilon)) * advantage
  return -unclipped:minimum(clipped), clipped:lt(unclipped)
end

--- One micro-batch's part of the share of ratios that were clipped. GSPO has one ratio for each sample.
---@param batch rille.MicroBatch
---@param is_clipped rille.Tensor
---@param totals table<string, number>
---@return number
local function clipped_share(batch, is_clipped, totals)
  if options.loss == "gspo" then
    return (batch:sample_sums(is_clipped) / batch:lengths()):sum():item() / totals.samples
  end
  return is_clipped:sum():item() / tokens_in(totals)
end

--- One micro-batch's part of the loss. What it adds to `sums` is logged.
---@type rille.LossOf
local function loss_of(batch, totals, sums)
  local logprobs, entropy = trainer:logprobs(batch)
  if not batch.old_logprobs then -- the step's first update, whose weights the ratio is clipped around
    batch.old_logprobs = logprobs:detach():keep()
    if options.beta > 0 then
      batch.reference = job:reference_logprobs(batch.groups, trainer.scoring):keep()
    end
  end
  local losses, is_clipped = policy_losses(batch, logprobs, logprobs - batch.old_logprobs)
  sums.clip_fraction = (sums.clip_fraction or 0) + clipped_share(batch, is_clipped:to("f32"), totals)
  losses = losses * batch:staleness_weights(batch.old_logprobs, options.max_stale_weight) -- 1 unless samples are stale
  if batch.reference then
    local gap = batch.reference - logprobs
    local kl = gap:expm1() - gap
    losses = losses + kl * options.beta
    sums.kl = (sums.kl or 0) + kl:sum():item() / tokens_in(totals)
  end
  local weights = batch:per_token(function(sample)
    return token_weight(sample, totals)
  end)
  local loss = (losses * weights):sum()
  return options.entropy_coef > 0 and loss - entropy:sum() * options.entropy_coef / tokens_in(totals) or loss
end

--- Without a KL term or an entropy bonus, a sample with no advantage has no gradient. It still counts in the totals.
---@param sample rille.ScoredSample
---@return boolean
local function has_gradient(sample)
  if options.mask_truncated and sample.finish == "length" then
    return false
  end
  return options.beta > 0 or options.entropy_coef > 0 or sample.advantage ~= 0
end

report:evaluate_if_due()
for _ in run:steps() do
  local groups = rollouts:take(run) -- sampled and scored
  if options.overlong_buffer then
    penalize_length(groups)
  end
  set_advantages(groups)
  local metrics = trainer:update(optimizer, groups, loss_of, { updates = options.updates, wanted = has_gradient })
  report:step(groups, metrics)
  report:evaluate_if_due()
end
report:show_before_and_after()
run:finish(function(folder)
  job:save(folder)
end)
