--- The ops of a mixture of experts. Their shapes do not depend on the routing, so they can be captured in a graph.
local autograd = require("rille.tensor.autograd")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")

local experts = {}

local route, route_backward = kernels.get("route"), kernels.get("route_backward")
local grouped_matmul, grouped_outer = kernels.get("grouped_matmul"), kernels.get("grouped_outer")

--- Each token's `count` likeliest experts, i32 [N * count], and their f32 weights [N, count].
---@type fun(logits: rille.Tensor, count: integer, normalize: boolean): rille.Tensor, rille.Tensor
experts.route = autograd.op({
  name = "route",
  forward = function(context, logits, count, normalize)
    local picks = handle.empty({ logits._shape[1], count }, "i32", logits._device)
    local weights = route(picks, logits, normalize)
    context:save(picks, logits, normalize, weights)
    return handle.view(picks, { picks._count }), weights
  end,
  backward = function(context, _, grad)
    local picks, logits, normalize, weights = context:saved()
    return route_backward(picks, logits, normalize, weights, grad)
  end,
})

--- For each pick, its row of x times its expert's matrix. The weight is [experts, outputs, inputs], and x has a row for
--- each pick or for each token.
---@type fun(x: rille.Tensor, picks: rille.Tensor, weight: rille.Tensor): rille.Tensor
experts.linear = autograd.op({
  name = "grouped_linear",
  forward = function(context, x, picks, weight)
    context:save(context:needs(3) and x or nil, picks, weight)
    context.shape = x._shape
    return weight._int8 and weight._int8:by_expert(x, picks, false) or grouped_matmul(x, picks, weight:transpose(2, 3))
  end,
  backward = function(context, grad)
    local x, picks, weight = context:saved()
    if x then
      grouped_outer(x, picks, context:grad_buffer(3), grad)
    end
    if context:needs(1) then
      local by_pick = weight._int8 and weight._int8:by_expert(grad, picks, true) or grouped_matmul(grad, picks, weight)
      return by_pick:reshape({ context.shape[1], -1, context.shape[2] }):sum(2)
    end
  end,
})

return experts
