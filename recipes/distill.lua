-- Distillation: at each token of an answer, move the student's whole distribution towards a teacher's. The answers are
-- the student's own, so it is corrected where it really goes, and the data needs only prompts.
--
--   rille run distill --teacher HuggingFaceTB/SmolLM2-360M-Instruct          on the default task
--   rille run distill --teacher runs/big/final --data prompts.jsonl          on your prompts
--   rille run distill --teacher ... --data chats.jsonl --learn-from data     on given answers
--   rille new distill mine.lua                                               copy this file to change it
local rille = require("rille")
local dist, rl, sft = rille.dist, rille.rl, rille.sft

local OWN = {
  { "teacher", "string", nil, "A model with the student's tokenizer", file = "model", required = true },
  { "teacher-quantize", { "int8" }, nil, "Hold and multiply its weights as integers [as --quantize]" },
  { "learn-from", { "samples", "data" }, "samples", "The student's own answers, or those in --data", fixed = true },
  { "beta", "number", 1, "1 is the reverse KL, 0 the forward KL, and between them is the JSD", min = 0, max = 1 },
  { "steps", "integer", 40, "Steps in all", min = 0, max = 2 ^ 31 },
  { "batch-size", "integer", 16, "Rows per step", min = 1, max = 2 ^ 20, fixed = true },
  { "group-size", "integer", 1, "Samples per prompt", min = 1, max = 2 ^ 20 },
  { "temperature", "number", 1, "Of sampling and of both distributions; 0 is greedy, and compares at 1", min = 0 },
  { "lr", "number", nil, "AdamW's learning rate [2e-5, or 2e-4 with --lora]", min = 0, max = 10 },
  { "reward", "list", nil, "As for grpo, but it only scores the answers to --eval-data [none]", file = true },
  rl.KEEP_ACTIVATIONS,
}
local about = "Distils a teacher into a student."
local options = rille.run.options(arg, about, sft.OPTIONS, rl.OPTIONS, dist.OPTIONS, rl.TRAINING_OPTIONS, OWN)

local samples = options.learn_from == "samples"
local needs = { teacher = options.teacher, teacher_quantize = options.teacher_quantize, scored = false }
local job = (samples and rl or sft).load(options, needs) -- which sets options.lora if --model is an adapter
options.lr = options.lr or (options.lora and 2e-4 or 2e-5)
local optimizer = rille.run.adamw(job.layout, job.model, options, { lr = options.lr, updates = options.steps })
local run = rille.run.start(options, optimizer)
local trainer = rl.trainer(run, job)
trainer.scoring.temperature = options.temperature

--- One micro-batch's part of the mean divergence over the answers' tokens. Totals are the whole step's, so the loss
--- and its gradient do not depend on how the step is cut into micro-batches. What it adds to `sums` is logged.
---@type rille.LossOf
local function loss_of(batch, totals, sums)
  local divergence, kl =
    job.model:completion_divergence(batch.groups, assert(job.teacher), options.beta, trainer.scoring)
  sums.kl = (sums.kl or 0) + kl:sum():item() / totals.tokens
  return divergence:sum() / totals.tokens
end

---@param groups rille.Group[]
---@return table<string, number>
local function measure(groups)
  return trainer:measure(groups, loss_of)
end

if samples then
  local rollouts, report = rl.rollouts(job), rl.report(run, job)
  report:evaluate_if_due(measure)
  for _ in run:steps() do
    local groups = rollouts:take(run)
    report:step(groups, trainer:update(optimizer, groups, loss_of))
    report:evaluate_if_due(measure)
  end
  report:show_before_and_after()
else
  trainer:evaluate_if_due(loss_of)
  for step in run:steps() do
    local groups = job:batch(step)
    run:log(trainer:update(optimizer, groups, loss_of))
    trainer:evaluate_if_due(loss_of)
  end
end
run:finish(function(folder)
  job:save(folder)
end)
