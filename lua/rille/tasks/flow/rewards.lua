--- The rewards for images that `--reward` knows by name.
local autograd = require("rille.tensor.autograd")
local check = require("rille.base.check")
local columns = require("rille.train.columns")
local errors = require("rille.base.errors")
local image = require("rille.formats.image")
local models = require("rille.models")
local scope = require("rille.tensor.scope")
local tables = require("rille.base.tables")
local tensors = require("rille.tensor")

local rewards = {}

--- The images' pixels that a classifier sees at once.
local PIXELS_AT_ONCE = 2 ^ 18

--- The probability of each class, for each sample.
---@param classifier rille.Classifier
---@param samples rille.FlowSample[]
---@return number[][]
local function probabilities(classifier, samples)
  local results = {}
  for _, some in ipairs(tables.parts(samples, math.ceil(PIXELS_AT_ONCE / classifier._network.side ^ 2))) do
    autograd.no_grad(scope, function()
      local images = tensors.stack(tables.pluck(some, "picture"))
      tables.extend(results, classifier:logits(images):softmax():totable())
    end)
  end
  return results
end

--- Minus the kilobytes of the image as a JPEG file of quality 95.
---@return rille.Reward
local function jpeg()
  return {
    name = "jpeg",
    score = function(sample)
      return -#image.jpeg(assert(sample.picture), 95) / 1000
    end,
  }
end

--- Each class by its name, and by each of the names between its commas that no other class has.
---@param labels string[]
---@return table<string, integer|false>
local function classes_by_name(labels)
  local classes = {}
  for class, label in ipairs(labels) do
    for name in label:gmatch("[^,%s][^,]*") do
      classes[name] = (classes[name] == nil or classes[name] == class) and class
    end
  end
  for class, label in ipairs(labels) do
    classes[label] = class
  end
  return classes
end

--- The probability that the classifier gives to the class that a column names.
---@param classifier rille.Classifier
---@param column rille.Field
---@return rille.Reward
local function by_classifier(classifier, column)
  local classes = classes_by_name(classifier.labels)
  local function expected(row)
    local name = columns.text(row, column)
    if not classes[name] then
      local text = '%s has no class named %s; did you mean "%s"?'
      errors.raise(text, classifier._name, check.describe(name), check.nearest(name, classifier.labels))
    end
    return classes[name]
  end
  return {
    name = "classifier",
    expected = expected,
    score_all = function(samples)
      local scores = {}
      for i, by_class in ipairs(probabilities(classifier, samples)) do
        scores[i] = by_class[expected(samples[i].row)]
      end
      return scores
    end,
  }
end

--- What `rewards.load` takes as the built-in ones.
---@param find_classifier fun(): string? its hub name or folder
---@return rille.BuiltInRewards
function rewards.built_in(find_classifier)
  local classifier
  return {
    names = "jpeg, classifier",
    makers = {
      jpeg = jpeg,
      classifier = function(rows, answer)
        local folder = find_classifier()
        if not folder then
          errors.usage("--reward classifier needs --classifier, the hub name or folder of a ViT")
        end
        local column = columns.find(rows, answer, "--answer")
        classifier = classifier or models.load(folder --[[@as string]], { dtype = "f32", kind = "classifier" })
        return by_classifier(classifier, column)
      end,
    },
  }
end

return rewards
