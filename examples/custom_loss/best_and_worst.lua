-- A recipe with a loss of its own: of each prompt's samples, make the best likelier than the worst by a margin.
-- It takes the options of `rille run grpo` for the model, the data and the rewards. From the repository's root:
--
--   build/rille run examples/custom_loss/best_and_worst.lua
--   build/rille run examples/custom_loss/best_and_worst.lua --data train.jsonl --reward number
local rille = require("rille")
local rl = rille.rl

local about = "Ranks each prompt's best sample above its worst."
local options = rille.run.options(arg, about, rl.OPTIONS, rl.TRAINING_OPTIONS, rille.dist.OPTIONS, {
  { "steps", "integer", 40, "Steps in all", min = 0 },
  { "lr", "number", 2e-5, "AdamW's learning rate", min = 0 },
  { "margin", "number", 1, "How far apart the two should be, in nats a token", min = 0 },
})
local job = rl.load(options)
local optimizer = rille.run.adamw(job.layout, job.model, options, { lr = options.lr, updates = options.steps })
local run = rille.run.start(options, optimizer)
local trainer = rl.trainer(run, job)
local report = rl.report(run, job)

--- A pair from each group whose rewards differ. It is indivisible, so one micro-batch holds both of its samples.
---@param groups rille.Group[]
---@return rille.Group[]
local function best_and_worst(groups)
  local chosen = {}
  for _, group in ipairs(rl.scored(groups)) do
    local best, worst = group.samples[1], group.samples[1]
    for _, sample in ipairs(group.samples) do
      if sample.reward > best.reward then
        best = sample
      elseif sample.reward < worst.reward then
        worst = sample
      end
    end
    if best ~= worst then
      table.insert(chosen, { prompt = group.prompt, samples = { best, worst }, indivisible = true })
    end
  end
  return chosen
end

--- The logistic loss on the gap between the mean log-probs of each pair's samples.
---@type rille.LossOf
local function loss_of(batch)
  local logprobs = trainer:logprobs(batch)
  local loss = logprobs:sum() * 0 -- one of several ranks may get no pair, and must still run backward
  local first = 1
  for _, pair in ipairs(batch.groups) do
    local best, worst = #pair.completions[1], #pair.completions[2]
    local gap = logprobs:narrow(1, first, best):mean() - logprobs:narrow(1, first + best, worst):mean()
    loss = loss + (options.margin - gap):exp():log1p()
    first = first + best + worst
  end
  return loss / options.batch_size
end

report:evaluate_if_due()
for step in run:steps() do
  local groups = job:roll_out(job:batch(step), { step = step }, run)
  report:step(groups, trainer:update(optimizer, best_and_worst(groups), loss_of))
  report:evaluate_if_due()
end
report:show_before_and_after()
run:finish(function(folder)
  job:save(folder)
end)
