-- Samples in batches of 8 on two threads, scores in batches of 1 and 3 on three, and counts the log-probs that differ.
-- It is a script because a process has one kernel set. The sequences cross attention's 128-key tiles.
local rille = require("rille")

local prompt, differing, total = rille.arange(110):totable(), 0, 0
for _, name in ipairs({ "llama", "qwen3", "gpt2" }) do
  for _, dtype in ipairs({ "bf16", "f32" }) do
    local model = rille.models.load("tests/fixtures/models/" .. name, { dtype = dtype })
    rille.threads(2)
    local options = { n = 8, max_new_tokens = 30, temperature = 0.7, ignore_eos = true }
    local samples = rille.rollout.new(model):generate({ prompt }, options)
    rille.threads(3)
    for _, size in ipairs({ 1, 3 }) do
      for first = 1, #samples, size do
        local completions, sampled = {}, {}
        for i = first, math.min(#samples, first + size - 1) do
          completions[#completions + 1] = samples[i].tokens
          table.move(samples[i].logprobs, 1, 30, #sampled + 1, sampled)
        end
        local trained = model:completion_logprobs(
          { { prompt = prompt, completions = completions } },
          { temperature = 0.7 }
        )
        differing, total = differing + trained:ne(rille.tensor(sampled)):sum():item(), total + #sampled
      end
    end
  end
end
print(("%d of %d log-probs differ"):format(differing, total))
