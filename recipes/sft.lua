-- Supervised fine-tuning: make a model imitate given answers, as a warm start for RL.
--
--   rille run sft                                       learn the default task
--   rille run sft --data chats.jsonl --out runs/warm    learn every assistant turn of a "messages" column
--   rille run grpo --model runs/warm/final ...          and go on from there
local rille = require("rille")
local dist, rl, sft = rille.dist, rille.rl, rille.sft

local OWN = {
  { "steps", "integer", 40, "Steps in all", min = 0, max = 2 ^ 31 },
  { "lr", "number", nil, "AdamW's learning rate [2e-5, or 2e-4 with --lora]", min = 0, max = 10 },
}
local about = "Fine-tunes a language model on given answers."
local options = rille.run.options(arg, about, sft.OPTIONS, dist.OPTIONS, rl.TRAINING_OPTIONS, OWN)

local job = sft.load(options) -- which sets options.lora if --model is an adapter
options.lr = options.lr or (options.lora and 2e-4 or 2e-5)
local optimizer = rille.run.adamw(job.layout, job.model, options, { lr = options.lr, updates = options.steps })
local run = rille.run.start(options, optimizer)
local trainer = rl.trainer(run, job)

--- One micro-batch's part of the mean negative log-prob. The totals are the whole step's, so the loss and its gradient
--- do not depend on how the step is cut into micro-batches.
---@type rille.LossOf
local function loss_of(batch, totals, sums)
  local logprobs, _, is_top1 = trainer:logprobs(batch)
  sums.token_accuracy = (sums.token_accuracy or 0) + is_top1:sum():item() / totals.tokens
  local logprob = logprobs:sum() ---@type rille.Tensor
  return -logprob / totals.tokens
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
