--- The demonstration's two classifiers: a ViT that gives the reward, and a convolutional judge that only evaluations
--- ask. They share neither an architecture nor a training picture, so fooling the first does not fool the second.
local fashion_mnist = require("rille.tasks.flow.demo.fashion_mnist")
local fit = require("rille.tasks.flow.demo.fit")
local models = require("rille.models")
local ops = require("rille.nn.ops")
local streams = require("rille.tasks.flow.streams")
local tensors = require("rille.tensor")

local classifiers = {}

local PURPOSE = { reward = 11, judge = 12, weights = 13 }
local BATCH_SIZE, EPOCHS = 64, 3

---@param network table
---@param logits_of fun(pictures: rille.Tensor): rille.Tensor
---@param data rille.LabelledPictures
---@param plan table the title, seed and purpose
local function train(network, logits_of, data, plan)
  plan.steps, plan.batch_size, plan.lr = math.ceil(EPOCHS * data.labels:size(1) / BATCH_SIZE), BATCH_SIZE, 3e-3
  fit(network, data, plan, function(pictures, labels)
    return -logits_of(pictures):log_softmax():gather(2, labels:unsqueeze(2)):mean()
  end)
end

---@param data rille.LabelledPictures
---@param seed integer
---@return rille.Classifier
function classifiers.train_reward(data, seed)
  local config = { architectures = { "ViTForImageClassification" }, model_type = "vit", id2label = {}, label2id = {} }
  config.image_size, config.patch_size, config.num_channels = fashion_mnist.SIDE, 7, 1
  config.hidden_size, config.intermediate_size, config.hidden_act = 64, 128, "gelu_pytorch_tanh"
  config.num_hidden_layers, config.num_attention_heads = 2, 2
  for class, name in ipairs(fashion_mnist.CLASSES) do
    config.id2label[tostring(class - 1)], config.label2id[name] = name, class - 1
  end
  local model = models.new(config, { dtype = "f32", seed = seed })
  -- At their usual size the positions would drown in the patches.
  model._weights["vit.embeddings.position_embeddings"]:detach():mul_(16)
  train(model, function(pictures)
    return model:logits(pictures)
  end, data, { title = "the reward's classifier", seed = seed, purpose = PURPOSE.reward })
  return model
end

--- The judge's weights: two convolutions that each halve the picture, and two linear layers.
local JUDGE = { { 16, 1, 5, 5 }, { 32, 16, 3, 3 }, { 128, 32 * 7 * 7 }, { #fashion_mnist.CLASSES, 128 } }

---@param judge table<string, rille.Tensor>
---@param pictures rille.Tensor
---@return rille.Tensor logits
function classifiers.judge(judge, pictures)
  local x = pictures:to(judge["1.weight"]:device()) / 127.5 - 1
  for layer, shape in ipairs(JUDGE) do
    local weight, bias = judge[layer .. ".weight"], judge[layer .. ".bias"]
    x = #shape == 4 and ops.conv2d(x, weight, bias, { stride = 2, padding = (shape[3] - 1) / 2 })
      or ops.linear(x:reshape({ x:size(1), shape[2] }), weight, bias)
    x = layer < #JUDGE and x:gelu() or x
  end
  return x
end

---@param data rille.LabelledPictures
---@param seed integer
---@return table<string, rille.Tensor> judge
function classifiers.train_judge(data, seed)
  local judge = {}
  for layer, shape in ipairs(JUDGE) do
    local normal = tensors.randn(shape, { seed = seed, stream = streams.of_demo(PURPOSE.weights, layer) })
    judge[layer .. ".weight"] = (normal / math.sqrt(normal:numel() / shape[1])):requires_grad(true)
    judge[layer .. ".bias"] = tensors.zeros({ shape[1] }, { requires_grad = true })
  end
  train(judge, function(pictures)
    return classifiers.judge(judge, pictures)
  end, data, { title = "the judge", seed = seed, purpose = PURPOSE.judge })
  return judge
end

return classifiers
