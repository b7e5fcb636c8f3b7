--- Takes samples from noise to images, on this rank alone. A sample's bits depend on its prompt and its streams, and
--- not on its batch.
local errors = require("rille.base.errors")
local schedule = require("rille.tasks.flow.schedule")
local scope = require("rille.tensor.scope")
local step = require("rille.tasks.flow.step")
local tables = require("rille.base.tables")
local tensors = require("rille.tensor")

local sampler = {}

--- One image of a prompt.
---@class rille.FlowSample
---@field prompt string
---@field row table
---@field place string of the row
---@field stream? integer of its noise, once it is to be drawn
---@field first_stream? integer of its first noise, which may be another sample's
---@field picture? rille.Tensor on the rank that drew it, while it is scored
---@field logprobs? number[] of each step
---@field reward? number nil if it is not scored
---@field failure? string why it is not scored, unless the rewards chose so
---@field advantage? number which the recipe sets

--- The model's inputs that stay the same along these samples' paths.
---@param job rille.FlowJob
---@param samples rille.FlowSample[]
---@param embedded rille.EmbeddedPrompts
---@return table
function sampler.conditions(job, samples, embedded)
  local rows = {}
  for i, sample in ipairs(samples) do
    rows[i] = embedded.rows[sample.prompt]
  end
  local text, pooled = embedded.text:index_select(1, rows), embedded.pooled:index_select(1, rows)
  return { text = text, pooled = pooled, guidance = job.options.guidance, image_ids = job.canvas.ids }
end

--- A sample's first latents, and then the noise of `steps` steps.
---@param job rille.FlowJob
---@param stream integer
---@param steps integer
---@return rille.Tensor noise [1 + steps, tokens, features]
local function noise_of(job, stream, steps)
  return tensors.randn(
    { 1 + steps, job.canvas.tokens, job.canvas.features },
    { seed = job.options.seed, stream = stream }
  )
end

--- A function that gives the velocity of these samples' latents before step t.
---@param job rille.FlowJob
---@param samples rille.FlowSample[]
---@param embedded rille.EmbeddedPrompts
---@return fun(latents: rille.Tensor, t: integer): rille.Tensor
local function velocity_for(job, samples, embedded)
  local inputs = sampler.conditions(job, samples, embedded)
  return function(latents, t)
    inputs.latents = latents
    inputs.timestep = schedule.timestep(job.sigmas[t])
    return job.model:forward(inputs)
  end
end

--- Calls `fn` in a scope for each part of the list that goes through the model at once.
---@param job rille.FlowJob
---@param samples rille.FlowSample[]
---@param fn fun(some: rille.FlowSample[], first: integer): any
---@return any[] results
local function in_batches(job, samples, fn)
  local at_once, results = job:samples_in(job.options.rollout_tokens), {}
  for i, some in ipairs(tables.parts(samples, at_once)) do
    results[i] = scope(fn, some, (i - 1) * at_once + 1)
  end
  return results
end

--- Where samples start. Those that share their prompt and their first noise share one pass through the model.
---@class rille.FlowStarts
---@field latents rille.Tensor
---@field velocity rille.Tensor
---@field rows table<integer, integer> of those two, by a sample's first stream

---@param job rille.FlowJob
---@param samples rille.FlowSample[]
---@param embedded rille.EmbeddedPrompts
---@return rille.FlowStarts
local function starts_of(job, samples, embedded)
  local different, noises, rows = {}, {}, {}
  for _, sample in ipairs(samples) do
    if not rows[sample.first_stream] then
      rows[sample.first_stream] = #different
      table.insert(different, sample)
      table.insert(noises, noise_of(job, sample.first_stream, 0))
    end
  end
  local latents = tensors.cat(noises)
  local velocities = in_batches(job, different, function(some, first)
    return velocity_for(job, some, embedded)(latents:narrow(1, first, #some), 1)
  end)
  return { latents = latents, velocity = tensors.cat(velocities), rows = rows }
end

---@param job rille.FlowJob
---@param samples rille.FlowSample[] as many as go through the model at once
---@param velocity_at fun(latents: rille.Tensor, t: integer): rille.Tensor
---@param starts rille.FlowStarts
---@param paths? rille.Tensor
local function draw_batch(job, samples, velocity_at, starts, paths)
  local sigmas, steps = job.sigmas, #job.sigmas - 1
  local rows, noises, logprobs = {}, {}, {}
  for i, sample in ipairs(samples) do
    rows[i] = starts.rows[sample.first_stream]
    noises[i] = paths and noise_of(job, sample.stream, steps)
  end
  local noise = paths and tensors.stack(noises, 2)
  local latents = starts.latents:index_select(1, rows)
  local clean
  for t = 1, steps do
    latents, clean, logprobs[t] = scope(function()
      local move = { latents = latents, sigma = sigmas[t], sigma_next = sigmas[t + 1], noise = noise and noise[t + 1] }
      move.velocity = t == 1 and starts.velocity:index_select(1, rows) or velocity_at(latents, t)
      if not paths then
        return step.ode(move)
      end
      paths:select(2, t):copy_(latents)
      return step.sde(job:with_noise(move))
    end)
  end
  if clean:isfinite():all():item() == 0 then
    errors.raise("the model's latents are not finite; if it has been trained, go back to a checkpoint and lower --lr")
  end
  local images = job.canvas:images(clean)
  local by_sample = paths and tensors.stack(logprobs, 2):totable() or {}
  for i, sample in ipairs(samples) do
    sample.picture = images[i]:keep()
    sample.logprobs = by_sample[i]
  end
end

--- Sets each sample's `picture`. With `paths` the steps are stochastic: it gets the latents before each, and each
--- sample its `logprobs`. Without, they follow the ODE.
---@param job rille.FlowJob
---@param samples rille.FlowSample[]
---@param embedded rille.EmbeddedPrompts of their prompts, and perhaps of more
---@param paths? rille.Tensor [samples or more, steps, tokens, features]
function sampler.draw(job, samples, embedded, paths)
  scope(function()
    local starts = samples[1] and scope(starts_of, job, samples, embedded)
    in_batches(job, samples, function(some, first)
      draw_batch(job, some, velocity_for(job, some, embedded), starts, paths and paths:narrow(1, first, #some))
    end)
  end)
end

--- Lets go of the samples' images.
---@param samples rille.FlowSample[]
function sampler.drop_images(samples)
  for _, sample in ipairs(samples) do
    if sample.picture then
      sample.picture:free()
      sample.picture = nil
    end
  end
end

return sampler
