--- The random streams of a flow run. None depends on a rank or a batch. Those below 2^40 order the prompts, and start
--- weights and adapters. The demonstration makes its models with those from 2^50.
local streams = {
  --- The most samples in a step or an evaluation. With 2^28 steps, streams stay below 2^53.
  SAMPLES = 2 ^ 22,
}

--- The noise of a sample's whole path. Evaluations are step 0.
---@param step integer
---@param sample integer from 1
---@return integer
function streams.of_noise(step, sample)
  return 2 ^ 52 + step * streams.SAMPLES + sample - 1
end

--- Which timesteps a step's samples train on.
---@param step integer
---@return integer
function streams.of_timesteps(step)
  return 2 ^ 51 + step
end

return streams
