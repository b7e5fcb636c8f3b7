-- Rollout: sample and score a data set without training, to try a template, a reward or a trained model.
--
--   rille run rollout --data test.jsonl --reward number --group-size 4
--   rille run rollout --model runs/mine/final --temperature 0 --group-size 1
local rille = require("rille")
local terminal = require("rille.terminal")
local dist, rl = rille.dist, rille.rl

local options = rille.run.options(arg, "Samples and scores a data set, in its order.", rl.OPTIONS, dist.OPTIONS, {
  { "steps", "integer", nil, "Batches to sample [all of the data, once]", min = 0, max = 2 ^ 31 },
  { "batch-size", "integer", 16, "Prompts per step", min = 1, max = 2 ^ 20, fixed = true },
  { "lr", "number", nil, "Not used: nothing is trained", min = 0 },
})

local job = rl.load(options, { trains = false })
-- With no --data, the default task's held-out split is the one worth sampling.
local prompts = not options.data and job.held_out or job.prompts
options.steps = math.min(options.steps or math.huge, math.ceil(prompts:count() / options.batch_size))

-- Checkpoints hold these, so a resumed run ends on the means of all its samples.
local sampled, held_out = { sum = 0, scored = 0, unscored = 0 }, { sum = 0, scored = 0, unscored = 0 }
local run = rille.run.start(options, nil, { sampled = sampled, held_out = held_out })
local report = rl.report(run, job, { trains = false })

---@param total table<string, number>
---@param summary table<string, number> of more samples
local function add(total, summary)
  local scored = summary.samples - summary.unscored
  if scored > 0 then
    total.sum = total.sum + summary.reward * scored
  end
  total.scored = total.scored + scored
  total.unscored = total.unscored + summary.unscored
end

---@param total table<string, number>
---@param what string
local function show(total, what)
  if total.scored > 0 then
    local text = "Mean reward %.4f over the %d %s that were scored; %d unscored"
    terminal.print(text, total.sum / total.scored, total.scored, what, total.unscored)
  elseif total.unscored > 0 then
    terminal.print("No mean reward over the %s; all %d unscored", what, total.unscored)
  end
end

if options.data and job.held_out then
  run.data_name = options.data
  local summary = report:evaluate_if_due() -- once, since the weights never change
  if summary then
    add(held_out, summary)
  end
end
for step in run:steps() do
  local batch = prompts:range((step - 1) * options.batch_size + 1, step * options.batch_size)
  add(sampled, report:step(run:protect(job.roll_out, job, batch, { step = step }, run)))
end
run:finish()
local source = options.data or options.eval_data or "the default task's held-out rows"
local rows_sampled = options.steps * options.batch_size
if rows_sampled < prompts:count() then
  source = string.format("%s (the first %d of %d rows)", source, rows_sampled, prompts:count())
end
show(sampled, "samples of " .. source)
show(held_out, "greedy answers to held-out " .. (options.eval_data or "rows"))
