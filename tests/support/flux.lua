-- The tiny FLUX pipeline of tests/fixtures/flux, and runs of flow_grpo on it.
local merged = require("support.merged")
local recipes = require("support.recipes")
local rille = require("rille")

local flux = { FOLDER = "tests/fixtures/flux" }

flux.RED = 'return sample.picture:select(3, 1):to("f32"):mean():item() / 255'

-- What diffusers, transformers, PyTorch and Pillow computed.
function flux.expected(file)
  return rille.safetensors.load(("%s/%s.safetensors"):format(flux.FOLDER, file or "expected"))
end

-- stylua: ignore
local DEFAULTS = {
  model = flux.FOLDER, data = flux.FOLDER .. "/prompts.jsonl", embeddings = flux.FOLDER .. "/embeddings.safetensors",
  reward = recipes.reward(flux.RED), ["max-new-tokens"] = false, dtype = "f32", lr = 1e-3, epsilon = 2e-3,
  height = 12, width = 20, ["sampling-steps"] = 6, ["batch-size"] = 2, ["group-size"] = 3, ["eval-every"] = 0,
}

-- Flags for `recipes.start`, of which later tables win.
function flux.flags(...)
  return merged(DEFAULTS, ...)
end

function flux.run(flags, options)
  return recipes.run("flow_grpo", flux.flags(flags), options)
end

function flux.complete(flags, options)
  return recipes.complete("flow_grpo", flux.flags(flags), options)
end

function flux.metrics(run, key)
  return recipes.lines(run.out .. "/metrics.jsonl", key)
end

flux.WEIGHTS = "/final/diffusion_pytorch_model.safetensors"

return flux
