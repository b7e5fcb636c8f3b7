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

local job = rl.load(options)
-- With no --data, the default task's held-out split is the one worth sampling.
local prompts = not options.data and job.held_out or job.prompts
options.steps = math.min(options.steps or math.huge, math.ceil(prompts:count() / options.batch_size))

local run = rille.run.start(options)
local report = rl.report(run, job)
if prompts ~= job.held_out then
  report:evaluate_if_due() -- once, since the weights never change
end

local total, scored = 0, 0
for step in run:steps() do
  local batch = prompts:range((step - 1) * options.batch_size + 1, step * options.batch_size)
  local metrics = report:step(run:protect(job.roll_out, job, batch, { step = step }, run))
  local count = metrics.samples - metrics.unscored
  total, scored = total + (count > 0 and metrics.reward * count or 0), scored + count
end
run:finish()
if scored > 0 then
  terminal.print("Mean reward %.4f over the %d samples that were scored now", total / scored, scored)
end
