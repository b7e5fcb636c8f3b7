-- What `rille run flow_grpo` trains where no --model is given: a small FLUX that draws garments, its prompts, a
-- classifier for the reward, and a judge. It shows how to train image models from scratch with Rille's public API.
-- `make` and `make install` put a copy of this folder beside the plug-ins, where `rille.flow.load` finds it.
local rille = require("rille")

local HERE = debug.getinfo(1, "S").source:match("^@(.-)[^/]*$")
local fashion_mnist = dofile(HERE .. "data.lua")
local fit = dofile(HERE .. "fit.lua")
local classifiers = assert(loadfile(HERE .. "classifiers.lua"))(fashion_mnist, fit)
local painter = assert(loadfile(HERE .. "painter.lua"))(fashion_mnist, fit)

local demo = { SIDE = fashion_mnist.SIDE, HEADS = painter.HEADS, load_data = fashion_mnist.load }

local IMAGES_AT_ONCE = 500

-- The class of each image, from 0.
local function classify(logits_of, images)
  local classes = {}
  for first = 1, images:size(1), IMAGES_AT_ONCE do
    local count = math.min(IMAGES_AT_ONCE, images:size(1) - first + 1)
    rille.no_grad(rille.scope, function()
      table.move(logits_of(images:narrow(1, first, count)):argmax(2):totable(), 1, count, first, classes)
    end)
  end
  return classes
end

-- The share of the images that get their label.
local function accuracy(logits_of, data)
  local labels, right = data.labels:totable(), 0
  for i, class in ipairs(classify(logits_of, data.images)) do
    if class == labels[i] then
      right = right + 1
    end
  end
  return right / #labels
end

-- As `eval_diversity`: the root mean square difference between two images of one class, averaged over the classes.
local function diversity(data)
  local rows = {}
  for row, class in ipairs(data.labels:totable()) do
    rows[class] = rows[class] or {}
    table.insert(rows[class], row - 1)
  end
  local total, count = 0, 0
  for _, class in ipairs(rille.json.keys(rows)) do
    if #rows[class] > 1 then
      local variance = (data.images:index_select(1, rows[class]) / 255):var(1):mean():item()
      total = total + math.sqrt(2 * variance)
      count = count + 1
    end
  end
  return total / math.max(count, 1)
end

local function write_prompts(folder, seed)
  local vectors, embeddings = painter.prompts(seed), {}
  local file = assert(io.open(folder .. "/prompts.jsonl", "w"))
  for class, name in ipairs(fashion_mnist.CLASSES) do
    assert(file:write(rille.json.encode({ prompt = name, answer = name }), "\n"))
    embeddings["prompt_embeds/" .. name] = vectors:narrow(1, class, 1)
    embeddings["pooled_prompt_embeds/" .. name] = vectors[class]
  end
  assert(file:close())
  rille.safetensors.save(folder .. "/embeddings.safetensors", embeddings)
end

-- Trains the three models on what `load_data` gave, and writes them and the prompts into the folder. Returns a record
-- of how they were made, and of their figures on real images.
function demo.write(folder, data, seed, pretrain_steps)
  local size = math.floor(data.train.labels:size(1) / 2)
  local function half(first)
    return { images = data.train.images:narrow(1, first, size), labels = data.train.labels:narrow(1, first, size) }
  end
  write_prompts(folder, seed)
  local reward = classifiers.train_reward(half(1), seed)
  local judge = classifiers.train_judge(half(size + 1), seed)
  reward:save(folder .. "/classifier")
  rille.safetensors.save(folder .. "/judge.safetensors", judge)

  local record = { seed = seed, pretrain_steps = pretrain_steps, diversity = diversity(data.test) }
  record.classifier_accuracy = accuracy(function(images)
    return reward:logits(images)
  end, data.test)
  record.judge_accuracy = accuracy(classifiers.logits_of(judge), data.test)
  local text = "On real test images: accuracy %.3f for the reward's classifier and %.3f for the judge; diversity %.3f"
  rille.terminal.say(text, record.classifier_accuracy, record.judge_accuracy, record.diversity)

  painter.train(data.train, pretrain_steps, seed):save(folder .. "/model")
  return record
end

-- What stands in for the options that name files, and one more figure for evaluations.
function demo.open(folder)
  local logits_of = classifiers.logits_of(rille.safetensors.load(folder .. "/judge.safetensors"))
  -- 1 for each sample in which the judge sees the class that was asked for, and else 0.
  local function judged(samples)
    local images, verdicts = {}, {}
    for i, sample in ipairs(samples) do
      images[i] = sample.picture
    end
    for i, class in ipairs(classify(logits_of, rille.stack(images))) do
      verdicts[i] = fashion_mnist.CLASSES[class + 1] == samples[i].prompt and 1 or 0
    end
    return verdicts
  end
  return {
    model = folder .. "/model",
    vae = "none",
    data = folder .. "/prompts.jsonl",
    eval_data = folder .. "/prompts.jsonl",
    embeddings = folder .. "/embeddings.safetensors",
    classifier = folder .. "/classifier",
    measures = { judged = judged },
  }
end

return demo
