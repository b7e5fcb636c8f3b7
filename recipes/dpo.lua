-- DPO: make the model favour chosen answers over rejected ones, by more than it did at the start.
--
--   rille run dpo                                  learn the default task
--   rille run dpo --data pairs.jsonl               learn rows of "prompt", "chosen" and "rejected"
--   rille run dpo --data labels.jsonl --loss kto   or of "prompt", "completion" and "label"
--   rille new dpo mine.lua                         copy this file to change it
local rille = require("rille")
local dist, preferences, rl = rille.dist, rille.preferences, rille.rl

local OWN = {
  { "steps", "integer", 40, "Steps in all", min = 0, max = 2 ^ 31 },
  { "lr", "number", nil, "AdamW's learning rate [5e-6, or 5e-5 with --lora]", min = 0, max = 10 },
  {
    "loss",
    { "sigmoid", "ipo", "sigmoid_norm", "kto" },
    "sigmoid",
    "sigmoid_norm goes by the mean over an answer's tokens",
  },
  { "beta", "number", 0.1, "The higher, the closer it stays to the starting model", min = 1e-9 },
  { "sft-weight", "number", 0, "The weight of a term that imitates the chosen answers", min = 0 },
  { "desirable-weight", "number", 1, "The weight of a good answer under --loss kto", min = 0 },
  { "undesirable-weight", "number", 1, "That of a bad one", min = 0 },
}
local about = "Fine-tunes a model on preferences with DPO, IPO or KTO."
local options = rille.run.options(arg, about, preferences.OPTIONS, dist.OPTIONS, rl.TRAINING_OPTIONS, OWN)

local is_kto = options.loss == "kto"
local job = preferences.load(options, { reference = true, unpaired = is_kto }) -- which sets options.lora for an adapter
options.lr = options.lr or (options.lora and 5e-5 or 5e-6)
local optimizer = rille.run.adamw(job.layout, job.model, options, { lr = options.lr, updates = options.steps })
local run = rille.run.start(options, optimizer)
local trainer = rl.trainer(run, job)

--- For each answer, the log of how much likelier it has become since the start; and its tokens' log-probs.
---@param batch rille.MicroBatch
---@return rille.Tensor
---@return rille.Tensor
local function log_ratios_of(batch)
  local reference = job:reference_logprobs(batch.groups)
  local logprobs = trainer:logprobs(batch)
  return batch:sample_sums(logprobs - reference), logprobs
end

--- Each pair's loss.
---@param batch rille.MicroBatch
---@param log_ratios rille.Tensor
---@return rille.Tensor
local function pair_losses(batch, log_ratios)
  local chosen, rejected = batch:sides(options.loss == "sigmoid" and log_ratios or log_ratios / batch:lengths())
  if options.loss == "ipo" then
    return (chosen - rejected - 1 / (2 * options.beta)):square()
  end
  local lead = (chosen - rejected) * options.beta ---@type rille.Tensor
  return -lead:logsigmoid()
end

--- KTO has no other answer to compare with, so it takes the model's KL from the starting one.
local kl = 0

--- Estimates that from the step's prompts with each other's answers.
---@param groups rille.Group[]
local function estimate_kl(groups)
  local sums = trainer:measure(preferences.mismatched(groups, job.model), function(batch, totals)
    return log_ratios_of(batch):sum() / totals.samples
  end)
  kl = math.max(sums.loss, 0)
end

--- Each answer's loss under KTO, and its lead: how far it is on its own side of the KL.
---@param batch rille.MicroBatch
---@param log_ratios rille.Tensor
---@return rille.Tensor
---@return rille.Tensor
local function kto_losses(batch, log_ratios)
  local is_good = batch:per_sample("is_chosen")
  local leads = (log_ratios - kl) * (is_good * 2 - 1)
  local weights = is_good * options.desirable_weight + (1 - is_good) * options.undesirable_weight
  return (-leads * options.beta):sigmoid() * weights, leads
end

---@param sums table<string, number>
---@param name string
---@param values rille.Tensor
---@param count integer of such values in the whole step
local function add_mean(sums, name, values, count)
  sums[name] = (sums[name] or 0) + values:detach():to("f32"):sum():item() / math.max(count, 1)
end

--- One micro-batch's part of the loss. Totals are the whole step's, so the loss and its gradient do not depend on how
--- the step is cut into micro-batches. What it adds to `sums` is logged.
---@type rille.LossOf
local function loss_of(batch, totals, sums)
  local log_ratios, logprobs = log_ratios_of(batch)
  local chosen, rejected = batch:sides(log_ratios * options.beta) -- DPO's implied rewards, for the metrics
  local count, losses, leads
  if is_kto then
    count = totals.samples
    losses, leads = kto_losses(batch, log_ratios)
    sums.kl = (sums.kl or 0) + kl * #batch.samples / count
  else
    count = totals.chosen
    losses, leads = pair_losses(batch, log_ratios), chosen - rejected
  end
  add_mean(sums, "accuracy", leads:gt(0), count)
  add_mean(sums, "chosen_reward", chosen, totals.chosen)
  add_mean(sums, "rejected_reward", rejected, totals.samples - totals.chosen)
  sums.margin = sums.chosen_reward - sums.rejected_reward

  local loss = losses:sum() / count
  if options.sft_weight > 0 then
    local chosen_logprobs = batch:sides(batch:sample_sums(logprobs))
    loss = loss - chosen_logprobs:sum() * options.sft_weight / math.max(totals.chosen_tokens, 1)
  end
  return loss
end

local prepare = is_kto and estimate_kl or nil
trainer:evaluate_if_due(loss_of, prepare)
for step in run:steps() do
  local groups = job:batch(step)
  if prepare then
    run:phase("estimate")
    prepare(groups)
  end
  run:log(trainer:update(optimizer, groups, loss_of))
  trainer:evaluate_if_due(loss_of, prepare)
end
run:finish(function(folder)
  job:save(folder)
end)
