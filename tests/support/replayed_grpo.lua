-- Runs the real GRPO recipe on the samples and rewards of TRL's update, in place of its own. With --max-staleness
-- they are the stale samples, with tool replies, of decoupled.json.
local rille = require("rille")

local update = rille.json.read("tests/fixtures/grpo_update/update.json")
local decoupled = rille.json.read("tests/fixtures/grpo_update/decoupled.json")

function rille.rl.rollouts(job)
  local function take()
    local groups = {}
    for g, group in ipairs(update.groups) do
      groups[g] = { prompt = group.prompt, samples = {} }
      for i, tokens in ipairs(group.completions) do
        local alone = { { prompt = group.prompt, completions = { tokens } } }
        local logprobs = job.model:completion_logprobs(alone, { temperature = job.options.temperature }):totable()
        local sample = { tokens = tokens, logprobs = logprobs, reward = group.rewards[i], entropy = 0, place = "" }
        sample.rewards = {}
        sample.finish = tokens[#tokens] == job.tokenizer.eos_id and "stop" or "length"
        sample.versions = rille.full({ #tokens }, job.model.version):totable()
        if job.options.max_staleness > 0 then
          sample.logprobs, sample.versions = table.remove(decoupled.behaviour, 1), {}
          sample.inserts = { [decoupled.reply_before] = tokens[decoupled.reply_before] and decoupled.reply }
        end
        groups[g].samples[i] = sample
      end
    end
    return groups
  end
  return { take = take, state = {} }
end

dofile("recipes/grpo.lua")
