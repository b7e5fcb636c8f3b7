--- A step's samples with their paths. Every rank knows all rewards and log-probs, but a path is large, so it stays with
--- the ranks that train on it: one, or under --ulysses, a set that shares its tokens.
local check = require("rille.base.check")
local sampler = require("rille.tasks.flow.sampler")
local schedule = require("rille.tasks.flow.schedule")
local scope = require("rille.tensor.scope")
local shuffle = require("rille.tensor.shuffle")
local streams = require("rille.tasks.flow.streams")
local tables = require("rille.base.tables")
local tensors = require("rille.tensor")

---@class rille.FlowSample
---@field rewards? table<string, number|false> each reward's own value, by its label; false if it gave none
---@field timesteps? integer[] the steps of its path that it trains on, from 1
---@field package share? integer whose ranks train on it, from 1
---@field package path? integer its place among their paths, from 0

--- A step's samples, with the paths that they took from noise to a picture.
---@class rille.FlowRollout
---@field samples rille.FlowSample[] a prompt's are adjacent
---@field groups { samples: rille.FlowSample[] }[] by prompt
---@field package job rille.FlowJob
---@field package latents rille.Tensor [paths · steps, tokens, features]
---@field package embedded rille.EmbeddedPrompts of the samples that this rank trains on
local Rollout = { __name = "rollout" }
Rollout.__index = Rollout

--- Steps of paths, to be scored again in one pass. A rank with no work left gets one with no steps.
---@class rille.FlowBatch
---@field inputs rille.FlowInputs for the model
---@field next_latents rille.Tensor
---@field sigma number[]
---@field sigma_next number[]
---@field logprobs rille.Tensor as they were sampled
---@field advantages rille.Tensor
---@field size integer how many steps it has

---@param job rille.FlowJob
---@param step integer
---@return rille.FlowRollout
local function plan(job, step)
  local options, self = job.options, setmetatable({ job = job, samples = {}, groups = {} }, Rollout)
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
    sample.stream, self.samples[number] = streams.of_noise(step, number), sample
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
  local sharing, most = layout.size / layout.shares, math.ceil(#self.samples / layout.size)
  for rank = 0, layout.size - 1 do
    by_rank[rank] = {}
  end
  for number, sample in ipairs(self.samples) do
    local share, member = (number - 1) % layout.shares, math.floor((number - 1) / layout.shares) % sharing
    local own = by_rank[share * sharing + member]
    sample.share, sample.path, own[#own + 1] = share + 1, member * most + #own, sample
  end
  return by_rank, most
end

--- `job:roll_out`.
---@param job rille.FlowJob
---@param step integer
---@param run? rille.Run to time the two as its phases
---@return rille.FlowRollout
function Rollout.take(job, step, run)
  local function phase(name)
    return run and run:phase(name)
  end
  phase("rollout")
  local self, layout = plan(job, step), job.layout
  local by_rank, most = deal(self)
  local own, paths = by_rank[layout.rank], sampler.new_paths(job, most)
  local trained = { self.samples[1] } -- so that an empty batch has its shapes
  for _, sample in ipairs(self.samples) do
    trained[#trained + 1] = sample.share == layout.share and sample or nil
  end
  local results = job:on_every_rank(function()
    self.embedded = job.embeddings:of_samples(trained, job.model)
    sampler.draw(job, own, self.embedded, paths)
    phase("reward")
    job:score(job.prompts, own)
    sampler.drop_pictures(own)
    phase("rollout") -- which the other ranks may not have ended
    local sent = {}
    for i, sample in ipairs(own) do
      sent[i] =
        { logprobs = sample.logprobs, reward = sample.reward, rewards = sample.rewards, failure = sample.failure }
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
    rows[i], samples[i] = sample.path * (#job.sigmas - 1) + t - 1, sample
    next_rows[i], batch.sigma[i], batch.sigma_next[i] = rows[i] + 1, job.sigmas[t], job.sigmas[t + 1]
    timesteps[i], logprobs[i] = schedule.timestep(job.sigmas[t]), sample.logprobs[t]
    advantages[i] = check.number(sample.advantage, "each_batch: a sample's advantage")
  end
  batch.inputs = sampler.conditions(job, samples, self.embedded)
  batch.inputs.latents, batch.inputs.timestep = self.latents:index_select(1, rows), timesteps
  batch.next_latents = self.latents:index_select(1, next_rows)
  batch.logprobs, batch.advantages = tensors.tensor(logprobs), tensors.tensor(advantages)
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
    for _, t in ipairs(sample.share == layout.share and sample.timesteps or {}) do
      own[#own + 1] = { sample = sample, t = t }
    end
  end
  layout:each(tables.parts(own, self.job:samples_in(self.job.options.micro_tokens), most), function(steps)
    fn(batch_of(self, steps))
  end)
end

--- Lets go of the paths now.
function Rollout:free()
  for _, tensor in ipairs({ self.latents, self.embedded.text, self.embedded.pooled }) do
    tensor:free()
  end
end

return Rollout
