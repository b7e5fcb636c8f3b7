--- The language-model head. It works on a chunk of tokens at a time, so all the logits never exist at once.
local autograd = require("rille.autograd")
local errors = require("rille.errors")
local handle = require("rille.tensor.handle")
local kernels = require("rille.kernels")
local linear = require("rille.ops.linear")
local raw = require("rille.tensor.raw")
local scope = require("rille.scope")

local head = {}

local CHUNK_LOGITS = 2 ^ 24

local copy, matmul = kernels.get("copy"), kernels.get("matmul")
local token_logprobs, token_logprobs_backward = kernels.get("token_logprobs"), kernels.get("token_logprobs_backward")

--- How many tokens' logits may be held at once.
---@param weight rille.Tensor [V, D]
---@return integer
function head.chunk_rows(weight)
  return math.max(1, math.floor(CHUNK_LOGITS / weight._shape[1]))
end

--- f32 logits [N, V], outside autograd. The sampler and training both come through here.
---@param hidden rille.Tensor
---@param weight rille.Tensor
---@param packed? rille.Tensor
---@return rille.Tensor
function head.logits(hidden, weight, packed)
  return linear.project(hidden, weight, packed or linear.packed(weight, false), "f32")
end

--- Calls `visit` once per chunk with a function that cuts that chunk's rows out of any tensor.
---@param count integer
---@param weight rille.Tensor
---@param visit fun(rows: fun(t: rille.Tensor): rille.Tensor)
function head.each_chunk(count, weight, visit)
  local size = math.ceil(count / math.ceil(count / head.chunk_rows(weight)))
  for first = 1, count, count > 0 and size or 1 do
    scope(visit, function(tensor)
      return raw.narrowed(tensor, 1, first, math.min(size, count - first + 1))
    end)
  end
end

--- `ops.token_logprobs`, for i32 targets and a temperature above 0.
head.logprobs = autograd.op({
  name = "token_logprobs",
  forward = function(context, hidden, weight, targets, temperature)
    linear.check(hidden, weight, false, "token_logprobs")
    local count = targets._count
    if #hidden._shape ~= 2 or #targets._shape ~= 1 or hidden._shape[1] ~= count then
      local got = handle.describe(hidden) .. " and " .. handle.describe(targets)
      errors.raise("token_logprobs: needs hidden [N, D] and targets [N], got %s", got)
    end
    hidden, temperature = raw.contiguous(hidden), raw.constant(temperature, { count }, "f32")
    local packed = linear.packed(weight, false)
    -- Logits that fit one chunk are kept, and backward need not compute them again.
    local all_logits = count <= head.chunk_rows(weight) and head.logits(hidden, weight, packed) or nil
    local logprobs, entropy = handle.empty({ count }, "f32"), handle.empty({ count }, "f32")
    head.each_chunk(count, weight, function(rows)
      local logits = all_logits or head.logits(rows(hidden), weight, packed)
      local some_logprobs, some_entropy = token_logprobs(logits, rows(targets), rows(temperature))
      copy(rows(logprobs), some_logprobs)
      copy(rows(entropy), some_entropy)
    end)
    context:save(hidden, weight, packed, targets, temperature, all_logits)
    return logprobs, entropy
  end,
  backward = function(context, dlogprobs, dentropy)
    local hidden, weight, packed, targets, temperature, all_logits = context:saved()
    local dhidden, dweight = context:needs(1) and handle.empty(hidden._shape, hidden._dtype), context:grad_buffer(2)
    dlogprobs = dlogprobs or raw.full(0, targets._shape, "f32")
    head.each_chunk(targets._count, weight, function(rows)
      local logits = all_logits or head.logits(rows(hidden), weight, packed)
      local dlogits, some_dentropy = handle.empty(logits._shape, weight._dtype), dentropy and rows(dentropy)
      token_logprobs_backward(dlogits, logits, rows(targets), rows(temperature), rows(dlogprobs), some_dentropy)
      if dhidden then
        matmul(linear.operand(rows(dhidden)), linear.operand(dlogits), linear.operand(weight))
      end
      if dweight then
        linear.accumulate(dweight, dlogits, rows(hidden))
      end
    end)
    return dhidden
  end,
})

return head
