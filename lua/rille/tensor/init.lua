--- Tensors with all their methods, and the functions that make them.
local create = require("rille.tensor.create")
local device = require("rille.tensor.device")
local handle = require("rille.tensor.handle")
local joining = require("rille.tensor.joining")
require("rille.tensor.autograd.backward")
require("rille.tensor.autograd.gradcheck")
require("rille.tensor.in_place")
require("rille.tensor.indexing")
require("rille.tensor.matmul")
require("rille.tensor.printing")
require("rille.tensor.reductions")
require("rille.tensor.values")

--- An array of numbers on a device. Dimensions and positions count from 1, or from the end if negative; indices that
--- are data count from 0. It has `+`, `-`, `*`, `/` and `^`, and `t[i]` is entry i of its first dimension.
---@class rille.Tensor

return {
  tensor = create.tensor,
  zeros = create.zeros,
  ones = create.ones,
  full = create.full,
  arange = create.arange,
  rand = create.rand,
  randn = create.randn,
  seed = create.seed,
  cat = joining.cat,
  stack = joining.stack,
  where = require("rille.tensor.elementwise").where,
  is_tensor = handle.is_tensor,

  --- Bytes of tensor memory: in use, cached for reuse, and the most that was ever in use; and the allocations so far.
  ---@param name? rille.Device
  ---@return { live: number, cached: number, peak: number, allocations: number }
  memory = function(name)
    local memory = handle.DEVICES[device.require(name, "memory: the device")].memory
    return { live = memory.live, cached = memory.cached, peak = memory.peak, allocations = memory.allocations }
  end,
}
