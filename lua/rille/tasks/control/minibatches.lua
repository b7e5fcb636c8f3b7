--- Deals a rollout's steps into minibatches.
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local raw = require("rille.tensor.raw")
local scope = require("rille.tensor.scope")
local streams = require("rille.tasks.control.streams")
local tensors = require("rille.tensor")
local transfer = require("rille.tensor.transfer")

--- 0 to count - 1 in a random order.
---@param count integer
---@param key { seed: integer, stream: integer }
---@param device rille.Device
---@return rille.Tensor
local function permutation(count, key, device)
  local order, rows = handle.to_fill({ count }, "i32")
  -- An f32 draw has 24 bits, which would favour some places of a long list.
  local draws = tensors.rand({ count, 2 }, { seed = key.seed, stream = key.stream, device = "cpu" })
  local units = handle.pointer(draws)
  for i = 0, count - 1 do
    local other = math.floor((units[2 * i] + units[2 * i + 1] * 2 ^ -24) * (i + 1))
    rows[i] = rows[other]
    rows[other] = i
  end
  draws:free()
  return transfer.placed(order, device)
end

--- Shuffles the rows of the tensors alike, and deals them into `count` tables like `batch`, as evenly as can be.
---@param batch rille.NamedTensors
---@param count integer
---@param key { seed: integer, step: integer, epoch: integer } decides the order
---@return rille.NamedTensors[]
return function(batch, count, key)
  local _, first = next(check.type(batch, "table", "minibatches: the batch"))
  local rows = handle.checked(first, "minibatches: an entry of the batch"):size(1)
  check.integer(count, "minibatches: the count", 1, rows)
  key = check.options(key, { "seed", "step", "epoch" }, "minibatches")
  local step = check.integer(key.step, "minibatches: step", 0, 2 ^ 31)
  local stream = streams.of_shuffle(step, check.integer(key.epoch, "minibatches: epoch", 1, 2 ^ 20))
  return scope(function()
    local order, minibatches = permutation(rows, { seed = key.seed, stream = stream }, assert(first):device()), {}
    for name, tensor in pairs(batch) do
      if handle.checked(tensor, "minibatches: " .. name):size(1) ~= rows then
        errors.raise("minibatches: %s is %s, but another tensor has %d rows", name, handle.describe(tensor), rows)
      end
      local shuffled = tensor:detach():index_select(1, order)
      for i = 1, count do
        local before = math.floor((i - 1) * rows / count)
        minibatches[i] = minibatches[i] or {}
        minibatches[i][name] = raw.narrowed(shuffled, 1, before + 1, math.floor(i * rows / count) - before)
      end
    end
    return minibatches
  end)
end
