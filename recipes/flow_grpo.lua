-- GRPO for flow-matching image models such as FLUX: draw a group of images for each prompt, with noise in every
-- step, and make the steps of those that score above their group likelier.
--
--   rille run flow_grpo            the demonstration: pre-train a small model on Fashion-MNIST, then improve it
--   rille run flow_grpo --model black-forest-labs/FLUX.1-dev --data prompts/prompts.jsonl --embeddings prompts \
--     --reward http://localhost:8000/score --lora 32 --device cuda --recompute
--   rille new flow_grpo mine.lua   copy this file to change it
local rille = require("rille")
local flow, rl = rille.flow, rille.rl

-- stylua: ignore
local options = rille.run.options(arg, "Improves a flow-matching image model with GRPO.", flow.OPTIONS,
  rille.run.TRAINING_OPTIONS, {
  { "steps", "integer", 300, "Steps in all; each is a rollout and its updates", min = 0, max = 2 ^ 28,
    without_model = 200 },
  { "lr", "number", nil, "AdamW's learning rate [1e-5; with --lora or without --model 3e-4]", min = 0, max = 10 },
  { "ema", "number", nil, "Evaluate and save an EMA of the weights, which keeps this share at each update",
    min = 0, max = 0.999999, fixed = true, without_model = 0.98 },
  { "advantage", { "group", "global" }, "group", "What a sample's reward is compared with" },
  { "max-advantage", "number", 5, "Advantages are clamped to within this of 0; 0: never", min = 0 },
  { "epsilon", "number", 1e-4, "The ratio is clipped to within this of 1", min = 0 },
  { "beta", "number", 0, "The weight of the KL penalty to the starting model", min = 0, without_model = 0.02 },
})

-- This sets options.lora if --model is an adapter.
local job = flow.load(options, { reference = options.beta > 0, within_groups = options.advantage == "group" })
options.lr = options.lr or (options.model and not options.lora and 1e-5 or 3e-4)
local policy, layout = job.model, job.layout
local updates = options.steps * math.ceil(options.batch_size * options.group_size / options.accumulation)
local optimizer = rille.run.adamw(layout, policy, options, { lr = options.lr, updates = updates, ema = options.ema })
local run = rille.run.start(options, optimizer)

--- The clipped loss of each timestep in the batch, its log-prob now, and more figures to log.
---@type rille.FlowLoss
local function losses_of(batch)
  local velocity = policy:forward(batch.inputs, { recompute = options.recompute_fraction or options.recompute })
  local _, _, logprobs = flow.step(job:with_noise({
    latents = batch.inputs.latents,
    velocity = velocity,
    next_latents = batch.next_latents,
    sigma = batch.sigma,
    sigma_next = batch.sigma_next,
  }))
  local ratio = (logprobs - batch.logprobs):exp()
  local clipped = ratio:clamp(1 - options.epsilon, 1 + options.epsilon)
  local losses = (-batch.advantages * ratio):maximum(-batch.advantages * clipped)
  local figures = { clipped = ratio:ne(clipped) }
  if options.beta > 0 then
    figures.kl = flow.kl(job:with_noise({
      velocity = velocity,
      reference = job:reference_velocity(batch.inputs),
      sigma = batch.sigma,
      sigma_next = batch.sigma_next,
    }))
    losses = losses + figures.kl * options.beta
  end
  return losses, logprobs, figures
end

---@param rollout rille.FlowRollout
local function set_advantages(rollout)
  local settings = { eps = 1e-8, limit = options.max_advantage > 0 and options.max_advantage or nil }
  if options.advantage == "global" then
    rl.advantages(rollout.samples, settings)
  else
    for _, group in ipairs(rollout.groups) do
      rl.advantages(group.samples, settings)
    end
  end
end

local report = flow.report(run, job, optimizer)
report:evaluate_if_due()
for step in run:steps() do
  local rollout = run:protect(job.roll_out, job, step, run)
  set_advantages(rollout)
  for _, samples in ipairs(rollout:updates(options.accumulation)) do
    rollout:update(samples, optimizer, losses_of)
  end
  report:step(rollout)
  rollout:free()
  report:evaluate_if_due()
end
optimizer:with_average(function()
  run:finish(function(folder)
    job:save(folder)
  end)
end)
