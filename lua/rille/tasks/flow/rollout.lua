--- A step's samples with their paths. Every rank knows all rewards and log-probs, but a path is large, so it stays with
--- the ranks that train on it: one, or under --ulysses, a set that shares its tokens.
local Tally = require("rille.train.tally")
local check = require("rille.base.check")
local handle = require("rille.tensor.handle")
local sampler = require("rille.tasks.flow.sampler")
local schedule = require("rille.tasks.flow.schedule")
local scope = require("rille.tensor.scope")
local shuffle = require("rille.tensor.shuffle")
local streams = require("rille.tasks.flow.streams")
local tables = require("rille.base.tables")
local tensors = require("rille.tensor")

---@class rille.FlowSample
---@field rewards? table<string, number|false> each reward's own value, by its label; false if it gave none
---@field metrics? table<string, number> what Python rewards gave to `log_metric` for its batch
---@field extra? table<string, any> what they gave to `log_extra` for it
---@field timesteps? integer[] the steps of its path that it trains on, from 1
---@field package share? integer whose ranks train on it, from 1
---@field package path? integer its place among their paths, from 0

--- A step's samples, with the paths that they took from noise to an image.
---@class rille.FlowRollout
---@field samples rille.FlowSample[] a prompt's are adjacent
---@field groups { samples: rille.FlowSample[] }[] by prompt
---@field package job rille.FlowJob
---@field package run? rille.Run whose phases it times
---@field package totals rille.FlowTotals
---@field package latents rille.Tensor [paths · steps, tokens, features]
---@field package embedded rille.EmbeddedPrompts of the samples that this rank trains on
local Rollout = { __name = "rollout" }
Rollout.__index = Rollout

--- What the updates on a rollout have measured on this rank.
---@class rille.FlowTotals
---@field updates integer
---@field figures rille.Tally the losses, and what else was measured for each timestep
---@field timesteps integer
---@field grad_norm number the sum over the updates
---@field mismatch number
---@field lr? number of the first update

--- Steps of paths, to be scored again in one pass. A rank with no work left gets one with no steps.
---@class rille.FlowBatch
---@field inputs rille.FlowInputs for the model
---@field next_latents rille.Tensor
---@field sigma number[]
---@field sigma_next number[]
---@field logprobs rille.Tensor as they were sampled
---@field advantages rille.Tensor
---@field size integer how many steps it has

--- Gives each timestep's loss, its log-prob under the present weights, and more figures for each, to be logged.
---@alias rille.FlowLoss fun(batch: rille.FlowBatch): rille.Tensor, rille.Tensor, table<string, rille.Tensor>?

---@param job rille.FlowJob
---@param step integer
---@param run? rille.Run
---@return rille.FlowRollout
local function plan(job, step, run)
  local options = job.options
  local self = setmetatable({ job = job, run = run, samples = {}, groups = {} }, Rollout)
  self.totals = { updates = 0, figures = Tally.new(), timesteps = 0, grad_norm = 0, mismatch = 0 }
  local count, transitions = options.batch_size * options.group_size, options.sampling_steps - 1
  local draws = tensors.rand(
    { count, transitions },
    { seed = options.seed, stream = streams.of_timesteps(step), device = "cpu" }
  )
  for number, uniforms in ipairs(draws:totable()) do
    local group = math.ceil(number / options.group_size)
    local sample = job.prompts:shuffled((step - 1) * options.batch_size + group)
    self.groups[group] = self.groups[group] or { samples = {} }
    table.insert(self.groups[group].samples, sample)
    self.samples[number] = sample
    sample.stream = streams.of_noise(step, number)
    sample.first_stream = options.first_noise == "shared" and self.groups[group].samples[1].stream or sample.stream
    sample.timesteps = table.move(shuffle.by(uniforms), 1, job.trained_steps, 1, {})
  end
  return self
end

--- Deals the samples out in turn, first to the shares and then to each share's ranks.
---@param self rille.FlowRollout
---@return table<integer, rille.FlowSample[]> by_rank from 0
---@return integer most that any rank draws
local function deal(self)
  local layout, by_rank = self.job.layout, {}
  local ranks_per_share = layout.size / layout.shares
  local most = math.ceil(#self.samples / layout.size)
  for rank = 0, layout.size - 1 do
    by_rank[rank] = {}
  end
  for number, sample in ipairs(self.samples) do
    local share = (number - 1) % layout.shares
    local member = math.floor((number - 1) / layout.shares) % ranks_per_share
    local own = by_rank[share * ranks_per_share + member]
    sample.share = share + 1
    sample.path = member * most + #own
    table.insert(own, sample)
  end
  return by_rank, most
end

---@param run? rille.Run
---@param name string
local function phase(run, name)
  if run then
    run:phase(name)
  end
end

--- `job:roll_out`.
---@param job rille.FlowJob
---@param step integer
---@param run? rille.Run to time the two as its phases
---@return rille.FlowRollout
function Rollout.take(job, step, run)
  phase(run, "rollout")
  local self, layout = plan(job, step, run), job.layout
  local by_rank, most = deal(self)
  local own = by_rank[layout.rank]
  local shape = { most, #job.sigmas - 1, job.canvas.tokens, job.canvas.features }
  local paths = tensors.zeros(shape, { dtype = "f32", device = job.model.device })
  local trained = { self.samples[1] } -- so that an empty batch has its shapes
  for _, sample in ipairs(self.samples) do
    if sample.share == layout.share then
      table.insert(trained, sample)
    end
  end
  local results = job:on_every_rank(function()
    self.embedded = job.embeddings:of_samples(trained, job.model)
    sampler.draw(job, own, self.embedded, paths)
    phase(run, "reward")
    job:score(job.prompts, own)
    sampler.drop_images(own)
    phase(run, "rollout") -- which the other ranks may not have ended
    local sent = {}
    for i, sample in ipairs(own) do
      sent[i] =
        { logprobs = sample.logprobs, reward = sample.reward, rewards = sample.rewards, failure = sample.failure }
      sent[i].metrics, sent[i].extra = sample.metrics, sample.extra
    end
    return sent
  end)
  for rank = 0, layout.size - 1 do
    for i, sample in ipairs(by_rank[rank]) do
      tables.overlay(sample, results[rank + 1][i])
    end
  end
  self.latents = scope(function()
    local all = layout.context and layout.context.group:all_gather(paths) or paths
    return all:reshape({ -1, job.canvas.tokens, job.canvas.features })
  end)
  paths:free()
  return self
end

--- The samples in lists of `size`, one for each update. The last may be shorter.
---@param size integer
---@return rille.FlowSample[][]
function Rollout:updates(size)
  check.self(self, Rollout, "updates")
  return tables.parts(self.samples, check.integer(size, "updates: the size", 1))
end

---@param self rille.FlowRollout
---@param steps { sample: rille.FlowSample, t: integer }[]
---@return rille.FlowBatch
local function batch_of(self, steps)
  local job, batch = self.job, { size = #steps, sigma = {}, sigma_next = {} }
  local rows, next_rows, samples, timesteps, logprobs, advantages = {}, {}, {}, {}, {}, {}
  for i, each in ipairs(steps) do
    local sample, t = each.sample, each.t
    samples[i] = sample
    rows[i] = sample.path * (#job.sigmas - 1) + t - 1
    next_rows[i] = rows[i] + 1
    batch.sigma[i], batch.sigma_next[i] = job.sigmas[t], job.sigmas[t + 1]
    timesteps[i] = schedule.timestep(job.sigmas[t])
    logprobs[i] = sample.logprobs[t]
    advantages[i] = check.number(sample.advantage, "each_batch: a sample's advantage")
  end
  batch.inputs = sampler.conditions(job, samples, self.embedded)
  batch.inputs.latents = self.latents:index_select(1, rows)
  batch.inputs.timestep = timesteps
  batch.next_latents = self.latents:index_select(1, next_rows)
  batch.logprobs = tensors.tensor(logprobs)
  batch.advantages = tensors.tensor(advantages)
  return batch
end

--- Calls `fn(batch)` on this rank's part of the samples' timesteps, in batches of --micro-tokens. Every rank gets as
--- many batches, since their passes go in step.
---@param samples rille.FlowSample[]
---@param fn fun(batch: rille.FlowBatch)
function Rollout:each_batch(samples, fn)
  check.self(self, Rollout, "each_batch")
  local layout, counts, own, most = self.job.layout, {}, {}, 0
  for _, sample in ipairs(samples) do
    counts[sample.share] = (counts[sample.share] or 0) + #sample.timesteps
    most = math.max(most, counts[sample.share])
    if sample.share == layout.share then
      for _, t in ipairs(sample.timesteps) do
        table.insert(own, { sample = sample, t = t })
      end
    end
  end
  layout:each(tables.parts(own, self.job:samples_in(self.job.options.micro_tokens), most), function(steps)
    fn(batch_of(self, steps))
  end)
end

--- Takes one step of the optimizer on the mean loss of the samples' timesteps, with gradient accumulation over the
--- batches of `each_batch`. `report:step` then logs the loss, the time of each phase, the gradient's norm, the learning
--- rate, and the means of any more figures that `losses_of` gives by name.
---@param samples rille.FlowSample[]
---@param optimizer rille.AdamW
---@param losses_of rille.FlowLoss
function Rollout:update(samples, optimizer, losses_of)
  check.self(self, Rollout, "update")
  local totals = self.totals
  totals.updates = totals.updates + 1
  totals.lr = totals.lr or optimizer:rate()
  phase(self.run, "forward")
  self:each_batch(samples, function(batch)
    local losses, logprobs, figures = losses_of(batch)
    totals.figures:add(tables.overlay({ loss = losses }, figures))
    totals.timesteps = totals.timesteps + batch.size
    -- Only the first update sees the weights that sampled, so there the log-probs must be those that were drawn.
    if totals.updates == 1 and batch.size > 0 then
      totals.mismatch = math.max(totals.mismatch, (logprobs - batch.logprobs):abs():max():item())
    end
    phase(self.run, "backward")
    local loss = losses:sum() / (#samples * self.job.trained_steps)
    loss:backward()
    phase(self.run, "forward")
  end)
  phase(self.run, "optimizer")
  totals.grad_norm = totals.grad_norm + optimizer:step()
end

--- What `update` has measured, over all ranks; nothing if it was not called. Every rank must call it.
---@return table<string, number>
function Rollout:_metrics()
  local totals, layout = self.totals, self.job.layout
  if totals.updates == 0 then
    return {}
  end
  local metrics = totals.figures:across(layout):means(layout:sum({ trained_timesteps = totals.timesteps }))
  metrics.grad_norm = totals.grad_norm / totals.updates
  metrics.lr = totals.lr
  metrics.logprob_mismatch = layout:max(totals.mismatch)
  return metrics
end

--- Lets go of the paths now.
function Rollout:free()
  handle.free_all({ self.latents, self.embedded.text, self.embedded.pooled })
end

return Rollout
