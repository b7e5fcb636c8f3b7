-- Supervised fine-tuning: make a model imitate given answers, as a warm start for RL.
--
--   rille run sft                                       learn the default task
--   rille run sft --data chats.jsonl --out runs/warm    learn every assistant turn of a "messages" column
--   rille run grpo --model runs/warm/final ...          and go on from there
local rille = require("rille")
local terminal = require("rille.terminal")
local dist, sft = rille.dist, rille.sft

local options = rille.run.options(arg, "Fine-tunes a language model on given answers.", sft.OPTIONS, dist.OPTIONS, {
  { "steps", "integer", 40, "Steps in all", min = 0, max = 2 ^ 31 },
  { "lr", "number", nil, "AdamW's learning rate [2e-5, or 2e-4 with --lora]", min = 0, max = 10 },
  { "lr-schedule", rille.optim.SCHEDULES, "constant_with_warmup", "How the learning rate changes" },
  { "warmup-steps", "integer", 0, "Updates over which it rises from 0", min = 0 },
  { "weight-decay", "number", 0, "AdamW's weight decay, which spares norms and biases", min = 0 },
  { "max-grad-norm", "number", 1, "Gradients are clipped to this norm; 0: never", min = 0 },
  { "micro-tokens", "integer", 2048, "Tokens per micro-batch; changes memory and rounding only", min = 1 },
  { "recompute", "flag", false, "Recompute activations in backward, to save memory" },
  { "recompute-fraction", "number", nil, "Do so in this share of the blocks, evenly spaced", min = 0, max = 1 },
})

local job = sft.load(options) -- which sets options.lora if --model is an adapter
options.lr = options.lr or (options.lora and 2e-4 or 2e-5)
local model, layout = job.model, job.layout ---@type rille.Model, rille.Layout
local schedule = { lr = options.lr, steps = options.steps, warmup = options.warmup_steps }
local optimizer = layout:adamw(model, {
  lr = rille.optim.schedule(options.lr_schedule, schedule),
  weight_decay = options.weight_decay,
  max_grad_norm = options.max_grad_norm,
})
local run = rille.run.start(options, optimizer)

--- One micro-batch's part of the mean negative log-prob. `tokens` counts those of the whole step, so the loss and its
--- gradient do not depend on how the step is cut into micro-batches.
---@param batch rille.MicroBatch
---@param tokens integer
---@return rille.Tensor
local function loss_of(batch, tokens)
  local recompute = options.recompute_fraction or options.recompute
  local logprobs = model:completion_logprobs(batch.groups, { recompute = recompute })
  return -logprobs:sum() / tokens
end

---@param groups rille.Group[]
---@param tokens integer
---@return table<string, any> metrics
local function update(groups, tokens)
  local sums = { loss = 0, tokens = 0 }
  layout:each(job:micro_batches(groups), function(batch)
    run:phase("forward")
    local loss = loss_of(batch, tokens)
    run:phase("backward")
    loss:backward()
    sums.loss, sums.tokens = sums.loss + loss:item(), sums.tokens + batch.tokens
  end)
  run:phase("optimizer")
  local metrics = layout:sum(sums) ---@type table<string, any>
  metrics.trained_tokens, metrics.lr = tokens, optimizer:rate()
  metrics.grad_norm, metrics.updated = optimizer:step()
  run:warn_unless_finite(metrics.grad_norm)
  return metrics
end

---@param folder string
local function save(folder)
  job:save(folder)
end

local function evaluate_if_due()
  if not (job.held_out and run:evaluation_due()) then
    return
  end
  run:phase("evaluation")
  local sums, groups, tokens = { loss = 0 }, job:held_out_batch()
  layout:each(job:micro_batches(groups), function(batch)
    local part = rille.no_grad(loss_of, batch, tokens):item()
    sums.loss = sums.loss + part
  end)
  local loss = layout:sum(sums).loss
  run:phase(nil)
  run:log_evaluation({ eval_loss = loss }, save)
  terminal.print("step %d  held-out loss %.4f", run.step, loss)
end

evaluate_if_due()
for step in run:steps() do
  run:log(update(job:batch(step)))
  evaluate_if_due()
end
run:finish(save)
