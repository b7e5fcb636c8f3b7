-- The demonstration's image model: a small FLUX on patches of pixels, trained by flow matching.
local rille = require("rille")
local fashion_mnist, fit = ...

local painter = { HEADS = 2 }

local PATCH, PROMPT_WIDTH = 7, 16
local PURPOSE = { order = 1, prompts = 2, levels = 3, noise = 4 }

local CONFIG = {
  _class_name = "FluxTransformer2DModel",
  in_channels = PATCH ^ 2,
  num_layers = 1,
  num_single_layers = 3,
  num_attention_heads = painter.HEADS,
  attention_head_dim = 64,
  axes_dims_rope = { 0, 32, 32 },
  joint_attention_dim = PROMPT_WIDTH,
  pooled_projection_dim = PROMPT_WIDTH,
  guidance_embeds = false,
}

-- There is no text encoder, so each class's name stands for a random vector. Gives [classes, width].
function painter.prompts(seed)
  return rille.randn({ #fashion_mnist.CLASSES, PROMPT_WIDTH }, { seed = seed, stream = fit.stream(PURPOSE.prompts, 0) })
end

-- A model whose blocks all start as the identity and whose velocity starts at 0, as in DiT, which learns sooner.
local function new_model(seed)
  local model = rille.models.new(CONFIG, { dtype = "f32", seed = seed })
  for name, weight in model:parameters() do
    if name:match("norm[%w_]*%.linear%.") or name:match("^proj_out") then
      weight:detach():fill_(0)
    end
  end
  return model
end

-- At noise level σ, x = (1 − σ) image + σ noise, and the model learns its velocity, noise − image.
function painter.train(data, steps, seed)
  local model, prompts = new_model(seed), painter.prompts(seed)
  local ids = rille.flow.image_ids(fashion_mnist.SIDE / PATCH, fashion_mnist.SIDE / PATCH)
  local plan =
    { title = "pre-training", steps = steps, batch_size = 32, lr = 3e-3, seed = seed, purpose = PURPOSE.order }
  fit.train(model, data, plan, function(images, labels, step)
    local function normal(shape, purpose)
      return rille.randn(shape, { seed = seed, stream = fit.stream(purpose, step) })
    end
    local clean = rille.flow.pack(images:permute({ 1, 4, 2, 3 }) / 127.5 - 1, PATCH)
    local pooled = prompts:index_select(1, labels)
    -- Mostly high levels, as in sampling: those decide what an image shows.
    local sigma = (normal({ plan.batch_size }, PURPOSE.levels) * 1.3 + 0.4):sigmoid()
    local target = normal(clean:shape(), PURPOSE.noise) - clean
    local inputs = { text = pooled:unsqueeze(2), pooled = pooled, timestep = sigma, image_ids = ids }
    inputs.latents = clean + target * sigma:reshape({ -1, 1, 1 })
    return (model:forward(inputs) - target):square():mean()
  end)
  return model
end

return painter
