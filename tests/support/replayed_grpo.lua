-- Runs the real GRPO recipe on the samples and rewards of TRL's update, in place of its own.
local rille = require("rille")

local update = rille.json.read("tests/fixtures/grpo_update/update.json")
local load_job = rille.rl.load

function rille.rl.load(options)
  local job = load_job(options)
  function job.score() end
  function job.sample()
    local groups = {}
    for g, group in ipairs(update.groups) do
      groups[g] = { prompt = group.prompt, samples = {} }
      for i, tokens in ipairs(group.completions) do
        local alone = { { prompt = group.prompt, completions = { tokens } } }
        local logprobs = job.model:completion_logprobs(alone, { temperature = options.temperature }):totable()
        groups[g].samples[i] =
          { tokens = tokens, logprobs = logprobs, reward = group.rewards[i], entropy = 0, place = "" }
      end
    end
    return groups
  end
  return job
end

dofile("recipes/grpo.lua")
