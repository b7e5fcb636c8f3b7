--- The fused layers of diffusion transformers, on B samples of S tokens.
local autograd = require("rille.tensor.autograd")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")

local diffusion = {}

--- layer_norm(x) · (1 + scale) + shift, for x [B, S, D] and the others [B, D]. eps is 1e-6 by default.
---@type fun(x: rille.Tensor, shift: rille.Tensor, scale: rille.Tensor, eps?: number): rille.Tensor
diffusion.modulate = autograd.op({
  name = "modulate",
  forward = function(context, x, shift, scale, eps)
    local weight = handle.checked(scale, "modulate: scale") + 1
    local y, mean, rstd = kernels.get("adaptive_norm")(x, weight, shift, eps or 1e-6)
    context:save(x, weight, mean, rstd)
    return y
  end,
  backward = function(context, grad)
    grad = grad:contiguous()
    return kernels.get("adaptive_norm_backward")(context:grad_buffer(3), grad, context:saved()),
      context:needs(2) and grad:sum(2, { dtype = "f32" })
  end,
})

--- residual + gate · x, for a gate [B, D] and the others [B, S, D].
---@type fun(residual: rille.Tensor, gate: rille.Tensor, x: rille.Tensor): rille.Tensor
diffusion.gated_add = autograd.op({
  name = "gated_add",
  forward = function(context, residual, gate, x)
    context:save(gate, x)
    return kernels.get("gated_add")(residual, gate, x)
  end,
  backward = function(context, grad)
    return grad, kernels.get("gated_add_backward")(grad, context:saved())
  end,
})

--- RMS norm of each head of x [B, S, H, D], and then rotary positions on neighbouring pairs. cos and sin are constant
--- f32 [S, D]: each pair's cosine twice, and its sine first negated. eps is 1e-6 by default.
---@type fun(x: rille.Tensor, weight: rille.Tensor, cos: rille.Tensor, sin: rille.Tensor, eps?: number): rille.Tensor
diffusion.norm_rope = autograd.op({
  name = "norm_rope",
  forward = function(context, x, weight, cos, sin, eps)
    local y, rstd = kernels.get("norm_rope")(x, weight, cos, sin, eps or 1e-6)
    context:save(x, weight, cos, sin, rstd)
    return y
  end,
  backward = function(context, grad)
    local dx, dweights = kernels.get("norm_rope_backward")(grad, context:saved())
    return dx, context:needs(2) and dweights:reshape({ -1, dweights:size(3) }):sum(1)
  end,
})

return diffusion
