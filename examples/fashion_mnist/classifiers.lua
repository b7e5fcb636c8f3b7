-- The demonstration's two classifiers: a ViT that gives the reward, and a convolutional judge that only evaluations
-- ask. They share neither an architecture nor a training image, so fooling the first does not fool the second.
local rille = require("rille")
local fashion_mnist, fit = ...

local classifiers = {}

local PURPOSE = { reward = 11, judge = 12, weights = 13 }
local BATCH_SIZE, EPOCHS = 64, 3

local function train(network, logits_of, data, plan)
  plan.steps = math.ceil(EPOCHS * data.labels:size(1) / BATCH_SIZE)
  plan.batch_size = BATCH_SIZE
  plan.lr = 3e-3
  fit.train(network, data, plan, function(images, labels)
    return -logits_of(images):log_softmax():gather(2, labels:unsqueeze(2)):mean()
  end)
end

function classifiers.train_reward(data, seed)
  local config = {
    architectures = { "ViTForImageClassification" },
    model_type = "vit",
    image_size = fashion_mnist.SIDE,
    patch_size = 7,
    num_channels = 1,
    hidden_size = 64,
    intermediate_size = 128,
    hidden_act = "gelu_pytorch_tanh",
    num_hidden_layers = 2,
    num_attention_heads = 2,
    id2label = {},
    label2id = {},
  }
  for class, name in ipairs(fashion_mnist.CLASSES) do
    config.id2label[tostring(class - 1)] = name
    config.label2id[name] = class - 1
  end
  local model = rille.models.new(config, { dtype = "f32", seed = seed })
  for name, weight in model:parameters() do
    if name == "vit.embeddings.position_embeddings" then
      weight:detach():mul_(16) -- at their usual size the positions would drown in the patches
    end
  end
  train(model, function(images)
    return model:logits(images)
  end, data, { title = "the reward's classifier", seed = seed, purpose = PURPOSE.reward })
  return model
end

-- The shapes of the judge's weights: two convolutions that each halve the image, and two linear layers.
local JUDGE = { { 16, 1, 5, 5 }, { 32, 16, 3, 3 }, { 128, 32 * 7 * 7 }, { #fashion_mnist.CLASSES, 128 } }

-- The function from images to logits that a judge's weights make.
function classifiers.logits_of(judge)
  return function(images)
    local x = images:to(judge["1.weight"]:device()) / 127.5 - 1
    for layer, shape in ipairs(JUDGE) do
      local weight, bias = judge[layer .. ".weight"], judge[layer .. ".bias"]
      if #shape == 4 then
        x = rille.ops.conv2d(x, weight, bias, { stride = 2, padding = (shape[3] - 1) / 2 })
      else
        x = rille.ops.linear(x:reshape({ x:size(1), shape[2] }), weight, bias)
      end
      if layer < #JUDGE then
        x = x:gelu()
      end
    end
    return x
  end
end

-- Returns its weights, by name.
function classifiers.train_judge(data, seed)
  local judge = {}
  for layer, shape in ipairs(JUDGE) do
    local normal = rille.randn(shape, { seed = seed, stream = fit.stream(PURPOSE.weights, layer) })
    judge[layer .. ".weight"] = (normal / math.sqrt(normal:numel() / shape[1])):requires_grad(true)
    judge[layer .. ".bias"] = rille.zeros({ shape[1] }, { requires_grad = true })
  end
  train(judge, classifiers.logits_of(judge), data, { title = "the judge", seed = seed, purpose = PURPOSE.judge })
  return judge
end

return classifiers
