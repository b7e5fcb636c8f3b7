--- What flow_grpo trains where no --model is given. It makes a model, prompts and a reward from Fashion-MNIST, and
--- writes them into the run folder as the files that a user would bring.
local Embeddings = require("rille.tasks.flow.embeddings")
local Folder = require("rille.train.run.folder")
local Layout = require("rille.parallel.layout")
local Report = require("rille.tasks.flow.report")
local autograd = require("rille.tensor.autograd")
local classifiers = require("rille.tasks.flow.demo.classifiers")
local errors = require("rille.base.errors")
local fashion_mnist = require("rille.tasks.flow.demo.fashion_mnist")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local painter = require("rille.tasks.flow.demo.painter")
local picture_rewards = require("rille.tasks.flow.rewards")
local safetensors = require("rille.formats.safetensors")
local scope = require("rille.tensor.scope")
local terminal = require("rille.base.terminal")

local demo = {}

local PRETRAIN_STEPS, TESTED_AT_ONCE = 4000, 500

--- The share of the pictures that get their label.
---@param logits_of fun(pictures: rille.Tensor): rille.Tensor
---@param data rille.LabelledPictures
---@return number
local function accuracy(logits_of, data)
  local total, right = data.labels:size(1), 0
  for first = 1, total, TESTED_AT_ONCE do
    local count = math.min(TESTED_AT_ONCE, total - first + 1)
    autograd.no_grad(scope, function()
      local guesses = logits_of(data.pictures:narrow(1, first, count)):argmax(2):to("cpu")
      right = right + guesses:eq(data.labels:narrow(1, first, count)):sum():item()
    end)
  end
  return right / total
end

--- As an evaluation measures it: within each class, and then the mean of those.
---@param data rille.LabelledPictures
---@return number
local function diversity(data)
  local rows, total, count = {}, 0, 0
  for row, class in ipairs(data.labels:totable()) do
    rows[class] = rows[class] or {}
    table.insert(rows[class], row - 1)
  end
  for _, class in ipairs(json.keys(rows)) do
    if #rows[class] > 1 then
      total, count = total + Report.diversity(data.pictures:index_select(1, rows[class])), count + 1
    end
  end
  return total / math.max(count, 1)
end

---@param folder string
---@param seed integer
local function write_prompts(folder, seed)
  local vectors, lines, embeddings = painter.prompts(seed), {}, {}
  for class, name in ipairs(fashion_mnist.CLASSES) do
    lines[class] = json.encode({ prompt = name, answer = name }) .. "\n"
    embeddings[Embeddings.TEXT .. name], embeddings[Embeddings.POOLED .. name] =
      vectors:narrow(1, class, 1), vectors[class]
  end
  fs.write(folder .. "/prompts.jsonl", table.concat(lines))
  safetensors.save(folder .. "/embeddings.safetensors", embeddings)
end

---@param folder string
---@param record table what decides the files; it gets the figures of real pictures
---@param training rille.LabelledPictures
---@param test rille.LabelledPictures
local function write_all(folder, record, training, test)
  local size = math.floor(training.labels:size(1) / 2)
  local function half(first)
    return { pictures = training.pictures:narrow(1, first, size), labels = training.labels:narrow(1, first, size) }
  end
  fs.make_folder(folder)
  write_prompts(folder, record.seed)
  local reward, judge =
    classifiers.train_reward(half(1), record.seed), classifiers.train_judge(half(size + 1), record.seed)
  reward:save(folder .. "/classifier")
  safetensors.save(folder .. "/judge.safetensors", judge)
  record.classifier_accuracy = accuracy(function(pictures)
    return reward:logits(pictures)
  end, test)
  record.judge_accuracy = accuracy(function(pictures)
    return classifiers.judge(judge, pictures)
  end, test)
  record.diversity = diversity(test)
  local text = "On real test pictures: accuracy %.3f for the reward's classifier and %.3f for the judge; diversity %.3f"
  terminal.say(text, record.classifier_accuracy, record.judge_accuracy, record.diversity)
  painter.train(training, record.pretrain_steps, record.seed):save(folder .. "/model")
  json._write(folder .. "/demo.json", record)
end

--- Leaves what an earlier process made from the same options.
---@param folder string
---@param options table<string, any>
local function make_unless_there(folder, options)
  local path = folder .. "/demo.json"
  local earlier = fs.kind(path) and Folder.read_record(path)
  if earlier and earlier.seed == options.seed and earlier.pretrain_steps == options.pretrain_steps then
    return
  elseif fs.kind(folder) and not earlier then
    errors.raise("%s is in the demonstration's way; choose another --out", folder)
  end
  local record =
    { format_version = Folder.FORMAT_VERSION, seed = options.seed, pretrain_steps = options.pretrain_steps }
  local training, test = fashion_mnist.load("train"), fashion_mnist.load("t10k")
  terminal.say("No --model, so this is the demonstration. It first makes its models from Fashion-MNIST, in %s", folder)
  local run_folder = Folder.open(options.out)
  fs.replace(folder, function(partial)
    write_all(partial, record, training, test)
  end)
  run_folder:close()
end

--- 1 for each picture in which the judge sees the class that was asked for, and else 0.
---@param judge table<string, rille.Tensor>
---@param samples rille.FlowSample[]
---@return number[]
local function judged(judge, samples)
  local verdicts = picture_rewards.in_batches(samples, fashion_mnist.SIDE, function(pictures)
    return classifiers.judge(judge, pictures):argmax(2)
  end)
  for i, sample in ipairs(samples) do
    verdicts[i] = fashion_mnist.CLASSES[verdicts[i] + 1] == sample.prompt and 1 or 0
  end
  return verdicts
end

--- Every rank must call it. Rank 0 makes the files, so the others must see the run folder.
---@param options table<string, any>
---@return rille.FlowFiles
function demo.prepare(options)
  for _, key in ipairs({ "data", "eval_data", "embeddings", "vae", "classifier" }) do
    if options[key] then
      errors.usage(
        "--%s needs --model; without one, this is the demonstration, which has its own",
        (key:gsub("_", "-"))
      )
    end
  end
  if options.height ~= fashion_mnist.SIDE or options.width ~= fashion_mnist.SIDE then
    errors.usage("the demonstration's pictures are %d pixels a side; other sizes need --model", fashion_mnist.SIDE)
  elseif options.prompt ~= "prompt" or options.answer ~= "answer" then
    errors.usage("--prompt and --answer name the columns of --data, which needs --model")
  elseif painter.HEADS % (options.ulysses or 1) ~= 0 then
    errors.usage("--ulysses %d does not divide the demonstration's %d heads", options.ulysses, painter.HEADS)
  end
  options.pretrain_steps = options.pretrain_steps or PRETRAIN_STEPS
  local folder = options.out .. "/demo"
  Layout.of(options):on_first_rank(function()
    scope(make_unless_there, folder, options)
  end)
  if not fs.kind(folder) then
    errors.raise("this rank cannot see %s; the demonstration needs a run folder that all hosts share", folder)
  end
  local judge, prompts = safetensors.load(folder .. "/judge.safetensors"), folder .. "/prompts.jsonl"
  return {
    model = folder .. "/model",
    vae = "none",
    data = prompts,
    eval_data = prompts,
    embeddings = folder .. "/embeddings.safetensors",
    classifier = folder .. "/classifier",
    measures = {
      judged = function(samples)
        return judged(judge, samples)
      end,
    },
  }
end

return demo
