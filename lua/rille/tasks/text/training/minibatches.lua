--- Chooses the samples that a step trains on, and deals them into minibatches.
local check = require("rille.base.check")
local shuffle = require("rille.tensor.shuffle")
local tables = require("rille.base.tables")
local tensors = require("rille.tensor")
local units = require("rille.tasks.text.training.units")

local minibatches = {}

--- The order of the data draws from the streams below this one.
local FIRST_STREAM = 2 ^ 52

--- The groups without the samples that have no reward, or no token to give it to.
---@param list rille.Group[]
---@return rille.Group[]
function minibatches.scored(list)
  return units.regroup(units.of(list, function(sample)
    return sample.reward ~= nil and #sample.tokens > 0
  end))
end

--- The minibatches of all epochs, in order. An epoch deals every sample once, at random, into `minibatches` parts
--- whose sizes differ by one at most; none is empty. Each is a list of groups, so samples still share their prompt.
---@param list rille.Group[]
---@param options { epochs: integer, minibatches: integer, seed: integer }
---@param step integer with the seed, it decides the deal
---@return rille.Group[][]
function minibatches.deal(list, options, step)
  local all = units.of(list)
  local count = math.min(check.integer(options.minibatches, "minibatches: their number", 1), #all)
  local shape = { check.integer(options.epochs, "minibatches: epochs", 1), #all }
  local draws = tensors.rand(shape, { seed = options.seed, stream = FIRST_STREAM + step, device = "cpu" })
  local dealt = {}
  for _, uniforms in ipairs(draws:totable()) do
    local part_of = {}
    for i, place in ipairs(shuffle.by(uniforms)) do
      part_of[i] = (place - 1) % count + 1
    end
    tables.extend(dealt, tables.map(units.deal(all, part_of, count), units.regroup))
  end
  return dealt
end

return minibatches
