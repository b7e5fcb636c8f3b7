-- Runs the real PPO recipe on the oracle's samples and minibatches, in place of its own, and writes what it computes
-- on the way to seen.json in the run folder.
local rille = require("rille")

local fixture = rille.json.read("tests/fixtures/ppo_updates.json")
local gae, adamw = rille.ops.gae, rille.optim.adamw
local seen, out = { steps = {}, last_gradients = {} }, nil

local function replayed_sample(job, stored)
  local inserts = stored.insert[1] and { [3] = stored.insert } or nil
  local alone = { { prompt = stored.prompt, completions = { stored.tokens }, inserts = { inserts } } }
  local sample = { tokens = stored.tokens, inserts = inserts, finish = stored.finish, entropy = 0, place = "" }
  sample.logprobs = job.model:completion_logprobs(alone, { temperature = job.options.temperature }):totable()
  sample.versions = rille.full({ #stored.tokens }, job.model.version):totable()
  for t, drift in ipairs(job.options.max_staleness > 0 and stored.drift or {}) do
    sample.logprobs[t], sample.versions[t] = sample.logprobs[t] + drift, job.model.version - 1
  end
  sample.reward = stored.reward ~= rille.json.null and stored.reward or nil
  return sample
end

function rille.rl.rollouts(job)
  out = job.options.out
  local function take()
    local groups = {}
    for i, stored in ipairs(fixture.samples) do
      local g = math.ceil(i / 3)
      groups[g] = groups[g] or { prompt = stored.prompt, samples = {} }
      table.insert(groups[g].samples, replayed_sample(job, stored))
    end
    return groups
  end
  return { take = take, state = {} }
end

function rille.rl.minibatches(groups)
  local alone, minibatches = {}, {}
  for _, group in ipairs(groups) do
    for _, sample in ipairs(group.samples) do
      alone[#alone + 1] = { prompt = group.prompt, samples = { sample } }
    end
  end
  for m, numbers in ipairs(fixture.minibatches) do
    minibatches[m] = {}
    for i, number in ipairs(numbers) do
      minibatches[m][i] = alone[number]
    end
  end
  return minibatches
end

function rille.ops.gae(arguments)
  local advantages, returns = gae(arguments)
  local step = { rewards = arguments.rewards:totable(), advantages = advantages:totable(), returns = returns:totable() }
  table.insert(seen.steps, step)
  return advantages, returns
end

function rille.optim.adamw(network, options)
  local optimizer = adamw(network, options)
  local step = optimizer.step
  function optimizer.step()
    for name, weight in network:parameters() do
      seen.last_gradients[name] = fixture.cases.separate.last_gradients[name] and weight:grad():totable()
    end
    return step(optimizer)
  end
  return optimizer
end

dofile("recipes/ppo.lua")
require("rille.base.fs").write(out .. "/seen.json", rille.json.encode(seen))
