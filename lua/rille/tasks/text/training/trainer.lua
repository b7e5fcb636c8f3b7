--- What surrounds a text recipe's loss: micro-batches, the timing of phases, sums across ranks, and self-checks.
local MicroBatch = require("rille.tasks.text.training.micro_batch")
local Packed = require("rille.tasks.text.training.per_token")
local autograd = require("rille.tensor.autograd")
local check = require("rille.base.check")
local handle = require("rille.tensor.handle")
local json = require("rille.base.json")
local logging = require("rille.train.logging")
local samples_of = require("rille.train.groups").samples
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")
local units = require("rille.tasks.text.training.units")

local CHECK_EVERY = 10

--- Runs a recipe's loss over micro-batches, and times that as phases of the run. Every rank must make the same calls.
---@class rille.Trainer
---@field scoring rille.ScoringOptions the run's temperature, gradient checkpointing and kept activations
---@field package run rille.Run
---@field package job rille.Job
---@field package mismatch number the largest gap so far between a sampled log-prob and a trained one
local Trainer = {}
Trainer.__index = Trainer

--- One micro-batch's part of the loss. `totals` counts the `samples` and their `tokens` in the whole update: divided by
--- those, the loss does not depend on how that is cut into micro-batches. It also has the `cut_off_tokens` of samples
--- that reached the limit, and the `chosen` samples with their `chosen_tokens`. What it adds to `sums` is logged.
--- On several ranks a batch may be empty; its loss is then a 0 that comes from the model, such as `logprobs:sum()`.
---@alias rille.LossOf fun(batch: rille.MicroBatch, totals: table<string, integer>, sums: table): rille.Tensor

--- Makes the trainer of a job from `rl.load`, `sft.load` or `preferences.load`.
---@param run rille.Run
---@param job rille.Job
---@return rille.Trainer
function Trainer.new(run, job)
  local scoring = { recompute = job.options.recompute_fraction or job.options.recompute }
  if job.engine then
    scoring.temperature = job.options.temperature
    scoring.activations = job.engine.activations
  end
  return setmetatable({ run = run, job = job, scoring = scoring, mismatch = 0 }, Trainer)
end

---@param groups rille.Group[]
---@return table<string, integer>
local function totals_of(groups)
  local totals = { samples = 0, tokens = 0, cut_off_tokens = 0, chosen = 0, chosen_tokens = 0 }
  for _, sample in ipairs(samples_of(groups)) do
    totals.samples = totals.samples + 1
    totals.tokens = totals.tokens + #sample.tokens
    if sample.finish == "length" then
      totals.cut_off_tokens = totals.cut_off_tokens + #sample.tokens
    end
    if sample.is_chosen then
      totals.chosen = totals.chosen + 1
      totals.chosen_tokens = totals.chosen_tokens + #sample.tokens
    end
  end
  return totals
end

--- Sampling and training must give a token the same log-prob; the metric `logprob_mismatch` shows whether they did.
---@param self rille.Trainer
---@param batch rille.MicroBatch
---@param logprobs rille.Tensor
local function compare_with_sampled(self, batch, logprobs)
  if self.job.engine then
    local gap = batch:mismatch(logprobs, self.job.model.version)
    self.mismatch = math.max(self.mismatch, gap)
  end
end

--- Kept activations agree with the rollout by construction, so now and then one sample is also scored from scratch.
---@param self rille.Trainer
---@param group rille.Group
local function compare_from_scratch(self, group)
  local model = self.job.model
  local batch = MicroBatch.pack({ units.of({ group })[1] }, math.huge)[1]
  local scoring = { temperature = self.scoring.temperature }
  compare_with_sampled(self, batch, autograd.no_grad(model.completion_logprobs, model, batch.groups, scoring))
end

--- The model's log-prob of each completion token under `scoring`, and the entropy there. Both are differentiable.
---@param batch rille.MicroBatch
---@return rille.Tensor logprobs
---@return rille.Tensor entropy
---@return rille.Tensor is_top1 1 where the token is the likeliest, and else 0
function Trainer:logprobs(batch)
  local scoring = tables.overlay({ top1 = true }, self.scoring)
  local logprobs, entropy, _, is_top1 = self.job.model:completion_logprobs(batch.groups, scoring)
  compare_with_sampled(self, batch, logprobs)
  return logprobs, entropy, assert(is_top1)
end

--- A reward model's score of each sample with its prompt. Differentiable.
---@param batch rille.MicroBatch
---@return rille.Tensor
function Trainer:scores(batch)
  local sequences = {}
  for _, group in ipairs(batch.groups) do
    for _, completion in ipairs(group.completions) do
      table.insert(sequences, tables.extend(tables.extend({}, group.prompt), completion))
    end
  end
  local model = self.job.model --[[@as rille.RewardModel]]
  return model:scores(sequences, self.scoring)
end

---@param self rille.Trainer
---@param batches rille.MicroBatch[]
---@param loss_of rille.LossOf
---@param totals table<string, integer>
---@return table<string, any> sums of all ranks
local function accumulate_gradients(self, batches, loss_of, totals)
  local sums = { loss = 0, trained_tokens = 0 }
  self.job.layout:each(batches, function(batch)
    self.run:phase("forward")
    local loss = loss_of(batch, totals, sums)
    self.run:phase("backward")
    loss:backward()
    sums.loss = sums.loss + loss:item()
    sums.trained_tokens = sums.trained_tokens + totals_of({ batch }).tokens
    if not self.job.engine then -- or else the report counts the tokens that were sampled
      sums.tokens = (sums.tokens or 0) + batch.tokens
    end
  end)
  self.run:phase("optimizer")
  return self.job.layout:sum(sums)
end

--- Adds the gradient of the loss on these groups to the weights', for a recipe that steps its optimizers itself.
---@param groups rille.Group[]
---@param loss_of rille.LossOf
---@return table<string, any> sums over all ranks, with `loss` and `trained_tokens`
function Trainer:backward(groups, loss_of)
  return accumulate_gradients(self, self.job:micro_batches(groups), loss_of, totals_of(groups))
end

--- As `backward`, and then a step of the optimizer. With `updates`, it does both that often on the same micro-batches.
--- Samples that are not `wanted` are left out, but still count in the totals.
---@param optimizer rille.AdamW
---@param groups rille.Group[]
---@param loss_of rille.LossOf
---@param settings? { updates: integer?, wanted: (fun(sample: rille.ScoredSample): boolean)? }
---@return table<string, any> metrics the last update's sums, `lr`, `grad_norm`, `updated`, and any `logprob_mismatch`
function Trainer:update(optimizer, groups, loss_of, settings)
  settings = check.options(settings, { "updates", "wanted" }, "update")
  self.run:phase("forward")
  self.mismatch = 0
  local is_checked = self.job.engine and not self.job.teacher -- a divergence needs no token's own log-prob
  if is_checked and self.scoring.activations and groups[1] and self.run.step % CHECK_EVERY == 1 then
    compare_from_scratch(self, groups[1])
  end
  local batches = self.job:micro_batches(groups, settings.wanted)
  local metrics
  for _ = 1, check.integer(settings.updates or 1, "update: updates", 1) do
    metrics = accumulate_gradients(self, batches, loss_of, totals_of(groups))
    metrics.lr = optimizer:rate()
    metrics.grad_norm, metrics.updated = optimizer:step()
  end
  self.run:warn_unless_finite(metrics.grad_norm)
  if is_checked then
    metrics.logprob_mismatch = self.job.layout:max(self.mismatch)
  end
  return metrics
end

--- A pass without gradients, before a step's updates. `measure` gives per-token tensors by name, `old_logprobs` among
--- them; on every rank, each sample gets its part of each as a list under that name.
---@param groups rille.Group[]
---@param measure fun(batch: rille.MicroBatch): table<string, rille.Tensor>
---@return table<string, any> metrics with `logprob_mismatch`
function Trainer:observe(groups, measure)
  self.run:phase("estimate")
  self.mismatch = 0
  local batches, names = self.job:micro_batches(groups), {}
  self.job.layout:each(batches, function(batch)
    local measured = autograd.no_grad(measure, batch)
    Packed.new(batch.samples):split(measured)
    compare_with_sampled(self, batch, handle.checked(measured.old_logprobs, "observe: old_logprobs"))
    names = json.keys(measured)
  end)
  self.job:exchange(groups, batches, names)
  return { logprob_mismatch = self.job.layout:max(self.mismatch) }
end

--- The loss on these groups, and what it adds to its `sums`, with no gradient.
---@param groups rille.Group[]
---@param loss_of rille.LossOf
---@return table<string, number> sums over all ranks, with `loss`
function Trainer:measure(groups, loss_of)
  local totals, sums = totals_of(groups), { loss = 0 }
  self.job.layout:each(self.job:micro_batches(groups), function(batch)
    local part = autograd.no_grad(loss_of, batch, totals, sums):item()
    sums.loss = sums.loss + part
  end)
  return self.job.layout:sum(sums)
end

--- Logs the loss on a job's held-out rows as `eval_loss`, and its sums likewise, if it has such rows and an evaluation
--- is due.
---@param loss_of rille.LossOf
---@param prepare? fun(groups: rille.Group[]) is called with those rows first
function Trainer:evaluate_if_due(loss_of, prepare)
  local run, job = self.run, self.job
  if not (job.held_out and run:evaluation_due()) then
    return
  end
  run:phase("evaluation")
  local groups = job:held_out_batch()
  if prepare then
    prepare(groups)
  end
  local sums = self:measure(groups, loss_of)
  run:phase(nil)
  run:log_evaluation(logging.held_out(sums), function(folder)
    job:save(folder)
  end)
  local accuracy = sums.accuracy and ("  accuracy %.3f"):format(sums.accuracy) or ""
  terminal.print("step %d  held-out loss %.4f%s", run.step, sums.loss, accuracy)
end

return Trainer
