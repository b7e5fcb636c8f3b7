--- Chooses the samples that a step trains on, and deals them into minibatches.
local check = require("rille.base.check")
local groups = require("rille.train.groups")
local shuffle = require("rille.tensor.shuffle")
local tensors = require("rille.tensor")

local minibatches = {}

--- The order of the data draws from the streams below this one.
local FIRST_STREAM = 2 ^ 52

--- The groups with only the samples that are wanted, and without those that have none left.
---@param list rille.Group[]
---@param wanted fun(sample: rille.ScoredSample): boolean
---@return rille.Group[]
local function filter(list, wanted)
  local kept = {}
  for _, group in ipairs(list) do
    local samples = {}
    for _, sample in ipairs(group.samples) do
      samples[#samples + 1] = wanted(sample) and sample or nil
    end
    kept[#kept + 1] = samples[1] and { prompt = group.prompt, samples = samples, rows = group.rows } or nil
  end
  return kept
end

--- The groups without the samples that have no reward, or no token to give it to.
---@param list rille.Group[]
---@return rille.Group[]
function minibatches.scored(list)
  return filter(list, function(sample)
    return sample.reward ~= nil and #sample.tokens > 0
  end)
end

--- The minibatches of all epochs, in order. An epoch deals every sample once, at random, into `minibatches` parts
--- whose sizes differ by one at most; none is empty. Each is a list of groups, so samples still share their prompt.
---@param list rille.Group[]
---@param options { epochs: integer, minibatches: integer, seed: integer }
---@param step integer with the seed, it decides the deal
---@return rille.Group[][]
function minibatches.deal(list, options, step)
  local samples, dealt = groups.samples(list), {}
  local count = math.min(check.integer(options.minibatches, "minibatches: their number", 1), #samples)
  local shape = { check.integer(options.epochs, "minibatches: epochs", 1), #samples }
  for _, uniforms in
    ipairs(tensors.rand(shape, { seed = options.seed, stream = FIRST_STREAM + step, device = "cpu" }):totable())
  do
    local part_of = {}
    for i, place in ipairs(shuffle.by(uniforms)) do
      part_of[samples[i]] = (place - 1) % count + 1
    end
    for part = 1, count do
      dealt[#dealt + 1] = filter(list, function(sample)
        return part_of[sample] == part
      end)
    end
  end
  return dealt
end

return minibatches
