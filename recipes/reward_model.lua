-- A reward model: put a score head on a language model, and teach it to score chosen answers above rejected ones.
--
--   rille run reward_model                                       learn the default task
--   rille run reward_model --data pairs.jsonl --out runs/judge   learn rows of "prompt", "chosen" and "rejected"
--   rille run grpo --reward model:runs/judge/final ...           and train a policy on its scores
--   rille new reward_model mine.lua                              copy this file to change it
local rille = require("rille")
local dist, preferences, rl = rille.dist, rille.preferences, rille.rl

local OWN = {
  { "steps", "integer", 40, "Steps in all", min = 0, max = 2 ^ 31 },
  { "lr", "number", nil, "AdamW's learning rate [5e-5, or 5e-4 with --lora]", min = 0, max = 10 },
  { "center-rewards", "number", 0, "The weight of a term that keeps the scores around 0, such as 0.01", min = 0 },
}
local about = "Trains a reward model on pairs of answers."
local options = rille.run.options(arg, about, preferences.OPTIONS, dist.OPTIONS, rl.TRAINING_OPTIONS, OWN)

local job = preferences.load(options, { reward_model = true }) -- which sets options.lora if --model is an adapter
options.lr = options.lr or (options.lora and 5e-4 or 5e-5)
local optimizer = rille.run.adamw(job.layout, job.model, options, { lr = options.lr, updates = options.steps })
local run = rille.run.start(options, optimizer)
local trainer = rl.trainer(run, job)

--- One micro-batch's part of the Bradley-Terry loss. Totals are the whole step's, so the loss and its gradient do not
--- depend on how the step is cut into micro-batches. What it adds to `sums` is logged.
---@type rille.LossOf
local function loss_of(batch, totals, sums)
  local chosen, rejected = batch:sides(trainer:scores(batch))
  local leads = chosen - rejected
  local wanted_leads = batch:sides(batch:per_sample("margin")) -- 0 unless the rows have that column
  local losses = -(leads - wanted_leads):logsigmoid() + (chosen + rejected):square() * options.center_rewards
  local figures =
    { accuracy = leads:gt(0):to("f32"), margin = leads, chosen_reward = chosen, rejected_reward = rejected }
  for name, values in pairs(figures) do
    sums[name] = (sums[name] or 0) + values:detach():sum():item() / totals.chosen
  end
  return losses:sum() / totals.chosen
end

trainer:evaluate_if_due(loss_of)
for step in run:steps() do
  local groups = job:batch(step)
  run:log(trainer:update(optimizer, groups, loss_of))
  trainer:evaluate_if_due(loss_of)
end
run:finish(function(folder)
  job:save(folder)
end)
