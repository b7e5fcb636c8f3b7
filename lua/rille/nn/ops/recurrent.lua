--- Ops that carry a state along each sequence of a trie. kernels/signatures.h describes their branches and slots.
local attention = require("rille.nn.ops.attention")
local autograd = require("rille.tensor.autograd")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")

local recurrent = {}

local conv, conv_backward = kernels.get("short_conv"), kernels.get("short_conv_backward")
local delta, delta_backward = kernels.get("delta_rule"), kernels.get("delta_rule_backward")

--- A depthwise weight [C, 1, K] as [C, K].
---@param weight rille.Tensor
---@return rille.Tensor
local function as_taps(weight)
  return handle.view(weight, { weight._shape[1], weight._shape[3] })
end

--- Takes the tails, x [N, C], the weight [C, 1, K], the branches, and the bias or nil.
recurrent.short_conv = autograd.op({
  name = "short_conv",
  forward = function(context, tails, x, weight, branches, bias)
    local y = conv(tails, x, as_taps(weight), branches, bias)
    context:save(tails, x, weight, branches)
    return y
  end,
  backward = function(context, grad)
    local tails, x, weight, branches = context:saved()
    local dweight = context:grad_buffer(3)
    local dx = conv_backward(tails, x, as_taps(weight), branches, grad, dweight and as_taps(dweight))
    return nil, dx, nil, nil, context:needs(5) and grad:sum(1, { dtype = "f32" })
  end,
})

--- Takes the arguments of its kernel: states, q, k, v, decay, beta and branches.
recurrent.delta_rule = autograd.op({
  name = "delta_rule",
  forward = function(context, ...)
    local out = delta(...)
    context:save(...)
    return out
  end,
  backward = function(context, grad)
    local states, q, k, v, decay, beta, branches = context:saved()
    local dq, dk, dv, ddecay, dbeta = delta_backward(states, q, k, v, decay, beta, branches, grad)
    local function by_key_head(each)
      return attention.sum_query_heads(each:unsqueeze(1), k._shape[2], k._dtype):squeeze(1)
    end
    return nil, by_key_head(dq), by_key_head(dk), dv, ddecay, dbeta
  end,
})

--- log(1 + exp(x)), without overflow.
recurrent.softplus = autograd.op({
  name = "softplus",
  forward = function(context, x)
    context:save(x)
    return x:relu() + x:abs():neg():exp():log1p()
  end,
  backward = function(context, grad)
    return grad * context:saved():sigmoid()
  end,
})

return recurrent
