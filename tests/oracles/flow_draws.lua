-- For flux_fixtures.py: writes the prompts, the noise and the timesteps of each step of flow_grpo into --out.
local rille = require("rille")

local options = rille.run.options(arg, "Writes a flow run's draws.", rille.flow.OPTIONS, {
  { "epsilon", "number", nil, "Not used" },
  { "beta", "number", nil, "Not used" },
  { "advantage", "string", nil, "Not used" },
})
local job = rille.flow.load(options)
for step = 1, options.steps do
  local prompts, noise, timesteps = {}, {}, {}
  for i, sample in ipairs(job:roll_out(step).samples) do
    local shape = { options.sampling_steps + 1, job.canvas.tokens, job.canvas.features }
    prompts[i], timesteps[i] = sample.prompt, sample.timesteps
    noise[i] = rille.randn(shape, { seed = options.seed, stream = sample.stream })
    noise[i][1] = noise[i - (i - 1) % options.group_size][1]
  end
  local text, pooled = job.embeddings:read(prompts, job.model)
  rille.safetensors.save(("%s/%d.safetensors"):format(options.out, step), {
    text = text:to("f32"),
    pooled = pooled:to("f32"),
    noise = rille.stack(noise),
    timesteps = rille.tensor(timesteps, { dtype = "i64" }) - 1,
  })
end
