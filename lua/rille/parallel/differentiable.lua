--- The differentiable collectives from which tensor and context parallelism are made.
local autograd = require("rille.tensor.autograd")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")

local differentiable = {}

--- An op from an exchange between ranks and the one that is its backward. Both get the op's second argument.
---@generic T
---@param name string
---@param forward fun(x: rille.Tensor, ranks: T): rille.Tensor
---@param backward fun(grad: rille.Tensor, ranks: T): rille.Tensor
---@return fun(x: rille.Tensor, ranks: T): rille.Tensor
function differentiable.exchange(name, forward, backward)
  return autograd.op({
    name = name,
    forward = function(context, x, ranks)
      context.ranks = ranks
      return forward(x, ranks)
    end,
    backward = function(context, grad)
      return backward(grad, context.ranks)
    end,
  })
end

local function all_reduce(x, group)
  return group:all_reduce(kernels.copy_of(x))
end

local function unchanged(x)
  return handle.view(x)
end

--- The sum of the ranks' partial results. They all go on with it alike, so each has its whole gradient.
differentiable.sum_of_results = differentiable.exchange("sum_of_results", all_reduce, unchanged)

--- A tensor that all ranks have, and of which each makes its own use: their gradients add up.
differentiable.sum_of_gradients = differentiable.exchange("sum_of_gradients", unchanged, all_reduce)

return differentiable
