-- A recipe with a loss of its own: of each prompt's samples, make the best likelier than the worst by a margin.
-- It takes the options of `rille run grpo` for the model, the data and the rewards. From the repository's root:
--
--   build/rille run examples/custom_loss/best_and_worst.lua
--   build/rille run examples/custom_loss/best_and_worst.lua --data train.jsonl --reward number
local rille = require("rille")
local rl = rille.rl

local options = rille.run.options(arg, "Ranks each prompt's best sample above its worst.", rl.OPTIONS, {
  { "steps", "integer", 40, "Steps in all", min = 0 },
  { "lr", "number", 2e-5, "AdamW's learning rate", min = 0 },
  { "margin", "number", 1, "How far apart the two should be, in nats a token", min = 0 },
})
local job = rl.load(options)
local optimizer = rille.optim.adamw(job.model, { lr = options.lr, max_grad_norm = 1 })
local run = rille.run.start(options, optimizer)
local report = rl.report(run, job)

--- The logistic loss on the gap between two samples' mean log-probs.
---@param prompt integer[]
---@param best integer[]
---@param worst integer[]
---@return rille.Tensor
local function loss_of(prompt, best, worst)
  local pair = { prompt = prompt, completions = { best, worst } }
  local logprobs = job.model:completion_logprobs({ pair }, { temperature = options.temperature })
  local gap = logprobs:narrow(1, 1, #best):mean() - logprobs:narrow(1, #best + 1, #worst):mean()
  return (options.margin - gap):exp():log1p()
end

report:evaluate_if_due()
for step in run:steps() do
  local groups, metrics = job:sample(job:batch(step), { step = step }), { loss = 0 }
  job:score(groups)
  for _, group in ipairs(groups) do
    local best, worst
    for _, sample in ipairs(group.samples) do
      if sample.reward then -- nil: not scored
        best = best and best.reward >= sample.reward and best or sample
        worst = worst and worst.reward <= sample.reward and worst or sample
      end
    end
    if best ~= worst then
      rille.scope(function()
        local loss = loss_of(group.prompt, best.tokens, worst.tokens) / #groups
        loss:backward()
        metrics.loss = metrics.loss + loss:item()
      end)
    end
  end
  metrics.grad_norm, metrics.updated = optimizer:step()
  report:step(groups, metrics)
  report:evaluate_if_due()
end
report:show_before_and_after()
run:finish(function(folder)
  job:save(folder)
end)
