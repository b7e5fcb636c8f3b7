--- `rille.ops`: the fused ops that models are made of, all differentiable but `sample` and `gae`.
require("rille.tensor")
local attention = require("rille.nn.ops.attention")
local autograd = require("rille.tensor.autograd")
local check = require("rille.base.check")
local convolution = require("rille.nn.ops.convolution")
local create = require("rille.tensor.create")
local diffusion = require("rille.nn.ops.diffusion")
local divergence = require("rille.nn.ops.divergence")
local errors = require("rille.base.errors")
local gae = require("rille.nn.ops.gae")
local handle = require("rille.tensor.handle")
local head = require("rille.nn.ops.head")
local kernels = require("rille.tensor.kernels")
local linear = require("rille.nn.ops.linear")
local raw = require("rille.tensor.raw")
local sampling = require("rille.nn.ops.sampling")
local scope = require("rille.tensor.scope")
local shapes = require("rille.tensor.shapes")
local tables = require("rille.base.tables")

local ops = { attention = attention.apply, gae = gae, sample = sampling.sample }
ops.conv2d, ops.group_norm = convolution.conv2d, convolution.group_norm
ops.modulate, ops.gated_add, ops.norm_rope = diffusion.modulate, diffusion.gated_add, diffusion.norm_rope

--- x · weightᵀ + bias, over the last dimension of x. The weight is [outputs, inputs], or with `in_out`,
--- [inputs, outputs]. A `residual` of the result's shape and dtype is added, in bf16 in the same pass.
---@param x rille.Tensor
---@param weight rille.Tensor
---@param bias? rille.Tensor
---@param options? { in_out: boolean?, residual: rille.Tensor? }
---@return rille.Tensor
function ops.linear(x, weight, bias, options)
  options = check.options(options, { "in_out", "residual" }, "linear")
  return linear.apply(x, weight, bias, options.in_out and true or false, options.residual)
end

--- The f32 log-prob of each target under softmax(hidden · weightᵀ / temperature), and that distribution's entropy.
---@param hidden rille.Tensor [N, D]
---@param weight rille.Tensor [V, D]
---@param targets rille.Tensor|integer[] [N]
---@param options? { temperature: number?, soft_cap: number? } a cap c first turns each logit z into c · tanh(z / c)
---@return rille.Tensor logprobs
---@return rille.Tensor entropy
function ops.token_logprobs(hidden, weight, targets, options)
  options = check.options(options, { "temperature", "soft_cap" }, "token_logprobs")
  local settings = sampling.settings(options, "token_logprobs")
  local cap = options.soft_cap and check.number(options.soft_cap, "token_logprobs: soft_cap", 1e-9)
  return scope(function()
    local ids =
      create.indices(targets, handle.checked(weight, "token_logprobs: weight")._device, "token_logprobs: targets")
    local logprobs, entropy = head.logprobs(hidden, weight, ids, settings.scoring_temperature, cap)
    return logprobs, entropy
  end)
end

--- For distillation: how far softmax(hidden · weightᵀ / temperature) is from a teacher's distribution, as f32 [N]. It
--- holds the logits of only some rows at a time. No gradient goes to the teacher.
---@param hidden rille.Tensor [N, D]
---@param weight rille.Tensor [V, D]
---@param teacher rille.TeacherHead
---@param options? rille.DivergenceOptions
---@return rille.Tensor divergence
---@return rille.Tensor kl KL(student ‖ teacher) whatever beta is, with no gradient
function ops.divergence(hidden, weight, teacher, options)
  options = check.options(options, { "beta", "temperature", "soft_cap" }, "divergence")
  if type(teacher) ~= "table" or handle.is_tensor(teacher) then
    errors.raise("divergence: teacher must be { hidden = ..., weight = ... }, got %s", check.describe(teacher))
  end
  check.options(teacher, { "hidden", "weight", "soft_cap" }, "divergence: teacher")
  if teacher.soft_cap ~= nil then
    check.number(teacher.soft_cap, "divergence: the teacher's soft_cap", 1e-9)
  end
  return divergence.apply(hidden, weight, teacher, {
    beta = check.number(options.beta or 1, "divergence: beta", 0, 1),
    temperature = check.number(options.temperature or 1, "divergence: temperature", 1e-9),
    soft_cap = options.soft_cap and check.number(options.soft_cap, "divergence: soft_cap", 1e-9),
  })
end

--- x / sqrt(mean(x²) + eps) · (offset + weight), over the last dimension. eps is 1e-6 by default, and the offset 0.
---@type fun(x: rille.Tensor, weight: rille.Tensor, eps?: number, offset?: number): rille.Tensor
ops.rms_norm = autograd.op({
  name = "rms_norm",
  forward = function(context, x, weight, eps, offset)
    context.eps = eps or 1e-6
    local y, rstd = kernels.get("rms_norm")(x, weight, context.eps, offset)
    context:save(x, weight, rstd, offset)
    return y
  end,
  remake = function(context)
    local x, weight, _, offset = context:saved()
    return (kernels.get("rms_norm")(x, weight, context.eps, offset))
  end,
  backward = function(context, grad)
    return kernels.get("rms_norm_backward")(context:grad_buffer(2), grad, context:saved())
  end,
})

--- (x - mean) / sqrt(variance + eps) · weight + bias, over the last dimension. eps is 1e-5 by default.
---@type fun(x: rille.Tensor, weight: rille.Tensor, bias: rille.Tensor, eps?: number): rille.Tensor
ops.layer_norm = autograd.op({
  name = "layer_norm",
  forward = function(context, x, weight, bias, eps)
    local y, mean, rstd = kernels.get("layer_norm")(x, weight, bias, eps or 1e-5)
    context:save(x, weight, mean, rstd)
    return y
  end,
  backward = function(context, grad)
    return kernels.get("layer_norm_backward")(context:grad_buffer(2), grad, context:saved()),
      nil,
      context:needs(3) and grad:reshape({ -1, grad:size(-1) }):sum(1, { dtype = "f32" })
  end,
})

--- Rotary positions for x [N, H, D]: turns each pair (i, i + F) by its angle. cos and sin are constant f32 [N, F],
--- where F is D/2, or less to turn only the start of each head.
---@type fun(x: rille.Tensor, cos: rille.Tensor, sin: rille.Tensor): rille.Tensor
ops.rope = autograd.op({
  name = "rope",
  forward = function(context, x, cos, sin)
    context:save(cos, sin, true)
    return kernels.get("rope")(x, cos, sin, false)
  end,
  backward = function(context, grad)
    return kernels.get("rope")(grad, context:saved())
  end,
})

--- Calls a kernel that takes matrices, on tensors of any one shape.
---@param kernel rille.Kernel
---@param ... rille.Tensor
---@return rille.Tensor ...
local function on_matrices(kernel, ...)
  local shape = handle.checked(..., kernel.name .. ": gate")._shape
  if #shape == 2 then
    return kernel(...)
  end
  local rows = tables.map({ ... }, function(tensor)
    if not shapes.equal(handle.checked(tensor, kernel.name .. ": up")._shape, shape) then
      errors.raise(
        "%s: up must have the gate's shape %s, got %s",
        kernel.name,
        shapes.text(shape),
        handle.describe(tensor)
      )
    end
    return raw.reshaped(tensor, { 1, tensor._count })
  end)
  return unpack(tables.map({ kernel(unpack(rows)) }, raw.reshaped, shape))
end

---@param name string of the kernel
---@return fun(gate: rille.Tensor, up: rille.Tensor): rille.Tensor
local function gated_activation(name)
  local forward, backward = kernels.get(name), kernels.get(name .. "_backward")
  return autograd.op({
    name = name,
    forward = function(context, gate, up)
      context:save(gate, up)
      return on_matrices(forward, gate, up)
    end,
    remake = function(context)
      return on_matrices(forward, context:saved())
    end,
    backward = function(context, grad)
      return on_matrices(backward, grad, context:saved())
    end,
  })
end

--- silu(gate) * up: the middle of a gated MLP.
---@type fun(gate: rille.Tensor, up: rille.Tensor): rille.Tensor
ops.swiglu = gated_activation("swiglu")

--- gelu(gate) * up, with GELU in its tanh form.
---@type fun(gate: rille.Tensor, up: rille.Tensor): rille.Tensor
ops.geglu = gated_activation("geglu")

return ops
