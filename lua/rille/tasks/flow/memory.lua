--- The memory plan of an image model's run. It leaves out the decoder's activations, and the samples' paths.
local memory_plan = require("rille.train.memory_plan")

--- Says what the run needs, and raises if it cannot fit.
---@param job rille.FlowJob with its canvas and embeddings
---@param models table the `policy`, and any `decoder` and `reference`, with no weights yet
return function(job, models)
  local tokens = job.canvas.tokens + job.embeddings.text_tokens
  memory_plan.check(job, models, function(options, shares)
    local samples = options.batch_size * options.group_size
    local timesteps = math.ceil(math.min(options.accumulation, samples) / shares) * job.trained_steps
    local at_once = options.steps == 0 and 0 or math.min(timesteps, job:samples_in(options.micro_tokens))
    return {
      first = tokens * at_once,
      later = tokens * math.min(at_once, timesteps - at_once),
      sampled = tokens * math.min(math.ceil(samples / shares), job:samples_in(options.rollout_tokens)),
      scored = 0,
      sequences = 0,
      cached = 0,
    }
  end)
end
