--- The two differentiable collectives from which tensor and context parallelism are made.
local autograd = require("rille.tensor.autograd")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")

local sums = {}

--- The sum of the ranks' partial results. They all go on with it alike, so each has its whole gradient.
---@type fun(x: rille.Tensor, group: rille.ProcessGroup): rille.Tensor
sums.of_results = autograd.op({
  name = "sum_of_results",
  forward = function(_, x, group)
    return group:all_reduce(kernels.copy_of(x))
  end,
  backward = function(_, grad)
    return grad
  end,
})

--- A tensor that all ranks have, and of which each makes its own use: their gradients add up.
---@type fun(x: rille.Tensor, group: rille.ProcessGroup): rille.Tensor
sums.of_gradients = autograd.op({
  name = "sum_of_gradients",
  forward = function(context, x, group)
    context.group = group
    return handle.view(x)
  end,
  backward = function(context, grad)
    return context.group:all_reduce(kernels.copy_of(grad))
  end,
})

return sums
