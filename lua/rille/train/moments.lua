--- The running mean and variance of all that was seen so far, for normalising returns and observations.
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local saved = require("rille.tensor.saved")
local scope = require("rille.tensor.scope")
local shapes = require("rille.tensor.shapes")
local tensors = require("rille.tensor")

--- The mean and variance of all the items that `update` was given.
---@class rille.Moments
---@field count integer how many items were seen
---@field mean rille.Tensor f32, in an item's shape; 0 at first
---@field variance rille.Tensor over `count`, not one fewer; 1 at first
---@field deviation rille.Tensor the root of variance + 1e-8, which is never 0
local Moments = { __name = "moments" }
Moments.__index = Moments

--- Makes a running mean and variance, for normalising returns or observations.
---@param shape? integer[] of one item; by default a number
---@return rille.Moments
function Moments.new(shape)
  shape = shapes.checked(shape or {}, "moments: the shape", 1)
  local mean, variance, deviation = tensors.zeros(shape), tensors.ones(shape), tensors.ones(shape)
  return setmetatable(
    { count = 0, mean = mean:keep(), variance = variance:keep(), deviation = deviation:keep() },
    Moments
  )
end

---@param self rille.Moments
---@param count integer
---@param mean rille.Tensor
---@param variance rille.Tensor
local function set(self, count, mean, variance)
  self.count = count
  self.mean:copy_(mean)
  self.variance:copy_(variance)
  self.deviation:copy_((self.variance + 1e-8):sqrt())
end

--- Chan's rule for the moments of two sets together, which subtracts no large sums of squares.
---@param self rille.Moments
---@param items rille.Tensor
---@return boolean
local function merge(self, items)
  items = items:detach():to("f32")
  local count = self.count + items:size(1)
  local share, mean = items:size(1) / count, items:mean(1)
  local shift = mean - self.mean
  local within = self.variance * (1 - share) + (items - mean):square():mean(1) * share
  local variance = within + shift:square() * (share * (1 - share))
  local is_finite = variance:isfinite():all():item() == 1
  if is_finite then
    set(self, count, self.mean + shift * share, variance)
  end
  return is_finite
end

--- Takes in a batch of items, [N, ...shape]. One that is not finite is left out whole, or it would spoil all to come.
---@param items rille.Tensor
---@return boolean taken
function Moments:update(items)
  check.self(self, Moments, "update")
  local got, shape = handle.checked(items, "moments: update"):shape(), self.mean:shape()
  if #got == 0 or not shapes.equal(shapes.without(got, 1), shape) then
    errors.raise("moments: update needs a batch of items of shape %s, got %s", shapes.text(shape), shapes.text(got))
  end
  return got[1] > 0 and scope(merge, self, items)
end

--- (x - mean) / deviation.
---@param x rille.Tensor
---@return rille.Tensor
function Moments:normalize(x)
  return (x - self.mean) / self.deviation
end

--- x · deviation + mean.
---@param x rille.Tensor
---@return rille.Tensor
function Moments:denormalize(x)
  return x * self.deviation + self.mean
end

--- What a checkpoint holds of them.
---@return table<string, rille.Tensor>
function Moments:state()
  local count = tensors.tensor(self.count, { dtype = "i64" })
  return { count = count, mean = self.mean:clone(), variance = self.variance:clone() }
end

--- Restores what `state` gave.
---@param source rille.Saved
function Moments:load_state(source)
  local fetch = saved.fetcher(source, "the saved moments have no %s; were they saved for another task?")
  local shape = self.mean:shape()
  set(self, fetch("count", {}):item(), fetch("mean", shape), fetch("variance", shape))
end

return Moments
