--- One step of sampling, from one noise level to the next. docs/images.md has the formulae.
local autograd = require("rille.tensor.autograd")
local check = require("rille.base.check")
local dtypes = require("rille.tensor.dtypes")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local scope = require("rille.tensor.scope")
local shapes = require("rille.tensor.shapes")
local tensors = require("rille.tensor")

local step = {}

--- Noise levels: one for all samples, or one for each.
---@alias rille.Levels number|number[]

--- What `flow.step` takes. The first dimension of each tensor counts the samples.
---@class rille.FlowStep
---@field latents rille.Tensor
---@field velocity rille.Tensor
---@field sigma rille.Levels
---@field sigma_next rille.Levels
---@field eta? number how much noise a step adds; 0.3 by default, or 0.7 in Flow-GRPO's variant
---@field variant? "dance_grpo"|"flow_grpo" the second scales eta by sqrt(sigma / (1 - sigma))
---@field sde? boolean false leaves out the drift that makes up for the noise
---@field next_latents? rille.Tensor to score a step that was taken before
---@field noise? rille.Tensor standard normal; or else it is drawn
---@field seed? integer
---@field stream? integer

step.VARIANTS = { "dance_grpo", "flow_grpo" }
step.USUAL_ETA = { dance_grpo = 0.3, flow_grpo = 0.7 }

---@param options table
---@param names string[] of the tensors, which must have one shape
---@param what string
---@return integer[] shape as [samples, elements]
local function common_shape(options, names, what)
  local first = handle.checked(options[names[1]], what .. ": " .. names[1])
  for _, name in ipairs(names) do
    local tensor = handle.checked(options[name], what .. ": " .. name)
    if not dtypes.is_floating(tensor._dtype) or #tensor._shape == 0 then
      errors.raise("%s: %s must be f32 or bf16 [samples, ...], got %s", what, name, handle.describe(tensor))
    elseif not shapes.equal(tensor._shape, first._shape) then
      errors.raise("%s: %s is %s, but %s is %s", what, name, handle.describe(tensor), names[1], handle.describe(first))
    end
  end
  return { first._shape[1], shapes.count(first._shape, 2, #first._shape) }
end

--- Each sample's level, and the change to its next one.
---@param options table
---@param count integer
---@param what string
---@return number[] sigmas
---@return number[] changes
local function levels(options, count, what)
  local function level(name, sample)
    local given = options[name]
    if type(given) == "table" and (handle.is_tensor(given) or #given ~= count) then
      errors.raise("%s: %s must be a number, or a list with one for each of the %d samples", what, name, count)
    end
    return check.number(type(given) == "table" and given[sample] or given, what .. ": " .. name, 0, 1)
  end
  local sigmas, changes = {}, {}
  for i = 1, count do
    sigmas[i] = level("sigma", i)
    changes[i] = level("sigma_next", i) - sigmas[i]
    if changes[i] >= 0 then
      errors.raise("%s: sigma_next must be below sigma, got %g after %g", what, sigmas[i] + changes[i], sigmas[i])
    end
  end
  return sigmas, changes
end

--- The kernel's terms [samples, 4]. With the score -(x + (1 - sigma) v) / sigma, the mean is linear in x and v.
---@param options table
---@param count integer
---@param what string
---@return rille.Tensor
local function terms_of(options, count, what)
  local variant = check.one_of(options.variant or "dance_grpo", step.VARIANTS, what .. ": variant")
  local level = check.number(options.eta or step.USUAL_ETA[variant], what .. ": eta", 0)
  local has_drift = options.sde == nil or check.type(options.sde, "boolean", what .. ": sde")
  if level == 0 then
    errors.raise("%s: with eta 0 there is no noise, and so no log-prob; use ode_step", what)
  end
  local terms, sigmas, changes = {}, levels(options, count, what)
  for i, sigma in ipairs(sigmas) do
    local change = changes[i]
    local eta = variant == "flow_grpo" and level * math.sqrt(sigma / (sigma < 1 and 1 - sigma or -change)) or level
    local drift = has_drift and eta ^ 2 * change / (2 * sigma) or 0
    terms[i] = { sigma, 1 + drift, change + drift * (1 - sigma), eta * math.sqrt(-change) }
  end
  return tensors.tensor(terms, { device = options.velocity._device }):reshape({ count, 4 })
end

local fused = autograd.op({
  name = "flow_step",
  forward = function(context, latents, velocity, terms, draw, is_given)
    local following, clean, logprobs = kernels.get("flow_step")(latents, velocity, terms, draw, is_given)
    context:save(latents, velocity, terms, following)
    return following, clean, logprobs
  end,
  backward = function(context, _, dclean, dlogprobs)
    local latents, velocity, terms, following = context:saved()
    dlogprobs = dlogprobs or tensors.zeros({ latents._shape[1] }, { device = latents._device })
    local dlatents, dvelocity = kernels.get("flow_step_backward")(latents, velocity, terms, following, dlogprobs)
    if dclean then
      return dlatents + dclean, dvelocity - dclean * terms:narrow(2, 1, 1)
    end
    return dlatents, dvelocity
  end,
})

local LEVELS = { "sigma", "sigma_next" }
local NOISY = { "eta", "variant", "sde", unpack(LEVELS) }
local STEP = { "latents", "velocity", "next_latents", "noise", "seed", "stream", unpack(NOISY) }

--- A step with noise, from one level to the next, in f32. The log-probs and the clean estimate are differentiable, with
--- the next latents constant.
---@param options rille.FlowStep
---@return rille.Tensor next_latents
---@return rille.Tensor clean
---@return rille.Tensor logprobs one for each sample
function step.sde(options)
  check.options(check.type(options, "table", "step: its argument"), STEP, "step")
  local source = options.next_latents ~= nil and "next_latents" or options.noise ~= nil and "noise" or nil
  if source and (options.seed or options.stream or source ~= "noise" and options.noise) then
    errors.raise("step: give only one of next_latents, noise and seed")
  end
  local flat, latents = common_shape(options, { "latents", "velocity", source }, "step"), options.latents
  if flat[2] == 0 then
    errors.raise("step: the samples of %s have no elements", handle.describe(latents))
  end
  return scope(function()
    local terms = terms_of(options, flat[1], "step")
    local draw = source and options[source]:detach():to("f32"):reshape(flat)
      or tensors.randn(flat, { seed = options.seed, stream = options.stream, device = latents._device })
    local following, clean, logprobs =
      fused(latents:to("f32"):reshape(flat), options.velocity:reshape(flat), terms, draw, source == "next_latents")
    return following:detach():reshape(latents._shape), clean:reshape(latents._shape), logprobs
  end)
end

--- An Euler step with no noise, in f32.
---@param options { latents: rille.Tensor, velocity: rille.Tensor, sigma: rille.Levels, sigma_next: rille.Levels }
---@return rille.Tensor next_latents
---@return rille.Tensor clean
function step.ode(options)
  check.options(
    check.type(options, "table", "ode_step: its argument"),
    { "latents", "velocity", unpack(LEVELS) },
    "ode_step"
  )
  local flat, latents = common_shape(options, { "latents", "velocity" }, "ode_step"), options.latents
  local sigmas, changes = levels(options, flat[1], "ode_step")
  return scope(function()
    local function times(numbers)
      local column = tensors.tensor(numbers, { device = latents._device }):unsqueeze(2)
      return (options.velocity:reshape(flat) * column):reshape(latents._shape)
    end
    return latents + times(changes), latents - times(sigmas)
  end)
end

--- For each sample, the KL divergence per element between the steps that two velocities give from the same latents.
---@param options table `velocity` and `reference`; and as for `step`, `sigma`, `sigma_next`, `eta`, `variant` and `sde`
---@return rille.Tensor
function step.kl(options)
  check.options(check.type(options, "table", "kl: its argument"), { "velocity", "reference", unpack(NOISY) }, "kl")
  local flat = common_shape(options, { "velocity", "reference" }, "kl")
  return scope(function()
    local terms = terms_of(options, flat[1], "kl")
    local gap = (options.velocity:to("f32") - options.reference):reshape(flat)
    return gap:square():mean(2) * ((terms:select(2, 3) / terms:select(2, 4)):square() / 2)
  end)
end

return step
