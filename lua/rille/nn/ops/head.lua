--- The language-model head. Only `all_logits` holds all the logits at once. Otherwise forward takes a chunk of the
--- tokens at a time, and backward a slice of the vocabulary, so that it goes through the weight and its gradient once.
local Matrix = require("rille.nn.ops.matrix")
local autograd = require("rille.tensor.autograd")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local linear = require("rille.nn.ops.linear")
local raw = require("rille.tensor.raw")
local scope = require("rille.tensor.scope")

local head = {}

--- The logits of a chunk and of a slice, and the most ids in a slice. A CPU wants slices that stay in its cache, and a
--- GPU products that are large enough to fill it.
head.LIMITS = {
  cpu = { chunk = 2 ^ 24, slice = 2 ^ 22, ids = 2 ^ 11 },
  cuda = { chunk = 2 ^ 27, slice = 2 ^ 27, ids = 2 ^ 15 },
}

local binary, copy = kernels.get("binary"), kernels.get("copy")
local token_logprobs, token_logprobs_backward = kernels.get("token_logprobs"), kernels.get("token_logprobs_backward")

--- How many tokens' logits may be held at once.
---@param weight rille.Tensor [V, D]
---@return integer
function head.chunk_rows(weight)
  return math.max(1, math.floor(head.LIMITS[weight._device].chunk / weight._shape[1]))
end

--- f32 logits [N, V], outside autograd. The sampler and training both come through here.
---@param hidden rille.Tensor
---@param matrix rille.Matrix
---@param cap? number the soft cap
---@param terms? rille.ProductTerms
---@return rille.Tensor
function head.logits(hidden, matrix, cap, terms)
  local logits = matrix:project(hidden, "f32", terms)
  return cap and logits:div_(cap):tanh():mul_(cap) or logits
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

--- A power of two from 64 on, so that a GPU meets few shapes.
---@param hidden rille.Tensor
---@return integer
local function slice_size(hidden)
  local limits = head.LIMITS[hidden._device]
  local size = limits.ids
  while size > 64 and size * hidden._shape[1] > limits.slice do
    size = size / 2
  end
  return size
end

--- What an op saves, so that backward can have its logits again.
---@class rille.LogitSource
---@field hidden rille.Tensor
---@field weight rille.Tensor
---@field cap? number
---@field logits? rille.Tensor all of them, if they were kept

--- The logits of `count` ids from number `first`, which follows a multiple of 64.
---@param source rille.LogitSource
---@param first integer
---@param count integer
---@return rille.Tensor
function head.slice(source, first, count)
  if source.logits then
    return raw.narrowed(source.logits, 2, first, count)
  end
  return head.logits(source.hidden, Matrix.of(source.weight):outputs(first, count), source.cap, { is_backward = true })
end

--- The backward of an op whose first two arguments are `hidden` and `weight`. For each slice of the vocabulary, `fill`
--- sets the gradient of the capped logits.
---@param context rille.OpContext
---@param source rille.LogitSource
---@param fill fun(dlogits: rille.Tensor, logits: rille.Tensor, first: integer)
---@return rille.Tensor? dhidden
function head.backward(context, source, fill)
  local hidden, weight, cap = source.hidden, source.weight, source.cap
  local place, matrix = weight._device, Matrix.of(weight)
  local dhidden = context:needs(1) and raw.full(0, hidden._shape, "f32", place) or nil
  local dweight = context:grad_buffer(2)
  local function add_slice(first, count)
    local logits = head.slice(source, first, count)
    local dlogits = handle.empty(logits._shape, weight._dtype, place)
    fill(dlogits, logits, first)
    if cap then
      dlogits:mul_(1 - (logits / cap):square())
    end
    if dhidden then
      matrix:outputs(first, count):project_back(dhidden, dlogits, { residual = dhidden })
    end
    if dweight then
      linear.accumulate(raw.narrowed(dweight, 1, first, count), dlogits, hidden)
    end
  end
  local vocabulary, size = weight._shape[1], slice_size(hidden)
  -- The last few ids go by themselves, so that the other slices' rows stay aligned.
  local aligned = vocabulary - vocabulary % 64
  for first = 1, aligned, size do
    scope(add_slice, first, math.min(size, aligned - first + 1))
  end
  if aligned < vocabulary then
    scope(add_slice, aligned + 1, vocabulary - aligned)
  end
  return dhidden
end

---@alias rille.HeadResults { logprobs: rille.Tensor, entropy: rille.Tensor, scale: rille.Tensor }

--- 1 where a log-prob is that of the row's largest logit, which the kernel rounds in the same way, and else 0.
---@param logprobs rille.Tensor
---@param scale rille.Tensor
---@return rille.Tensor
local function is_likeliest(logprobs, scale)
  local marks = handle.empty(logprobs._shape, "f32", logprobs._device)
  binary(marks, logprobs, scale:select(2, 2), "eq")
  return marks
end

local logprobs_op = autograd.op({
  name = "token_logprobs",
  forward = function(context, hidden, weight, targets, temperature, cap, known)
    linear.check(hidden, weight, false, "token_logprobs")
    local count, place = targets._count, weight._device
    if #hidden._shape ~= 2 or #targets._shape ~= 1 or hidden._shape[1] ~= count then
      local got = handle.describe(hidden) .. " and " .. handle.describe(targets)
      errors.raise("token_logprobs: needs hidden [N, D] and targets [N], got %s", got)
    end
    hidden, temperature = raw.contiguous(hidden), raw.constant(temperature, { count }, "f32", place)
    if known then
      context:save(hidden, weight, nil, targets, temperature, known.entropy, known.scale, cap)
      return known.logprobs, known.entropy, is_likeliest(known.logprobs, known.scale)
    end
    local matrix = Matrix.of(weight)
    -- Logits that fit one chunk are kept, and backward need not compute them again.
    local all_logits = count <= head.chunk_rows(weight) and head.logits(hidden, matrix, cap) or nil
    local logprobs, entropy = handle.empty({ count }, "f32", place), handle.empty({ count }, "f32", place)
    local scale = handle.empty({ count, 2 }, "f32", place)
    head.each_chunk(count, weight, function(rows)
      local logits = all_logits or head.logits(rows(hidden), matrix, cap)
      local some_logprobs, some_entropy, some_scale = token_logprobs(logits, rows(targets), rows(temperature))
      copy(rows(logprobs), some_logprobs)
      copy(rows(entropy), some_entropy)
      copy(rows(scale), some_scale)
    end)
    context:save(hidden, weight, all_logits, targets, temperature, entropy, scale, cap)
    return logprobs, entropy, is_likeliest(logprobs, scale)
  end,
  backward = function(context, dlogprobs, dentropy)
    local hidden, weight, all_logits, targets, temperature, entropy, scale, cap = context:saved()
    dlogprobs = dlogprobs or raw.full(0, targets._shape, "f32", weight._device)
    local source = { hidden = hidden, weight = weight, cap = cap, logits = all_logits }
    return head.backward(context, source, function(dlogits, logits, first)
      token_logprobs_backward(dlogits, logits, first - 1, targets, temperature, entropy, scale, dlogprobs, dentropy)
    end)
  end,
})

--- `ops.token_logprobs`, with a third result for the token accuracy.
---@param hidden rille.Tensor [N, D]
---@param weight rille.Tensor [V, D]
---@param targets rille.Tensor i32 [N]
---@param temperature number above 0
---@param cap? number the soft cap
---@param known? rille.HeadResults which are then not computed again
---@return rille.Tensor logprobs
---@return rille.Tensor entropy
---@return rille.Tensor correct f32, with no gradient: 1 where no token is likelier than the target, and else 0
function head.logprobs(hidden, weight, targets, temperature, cap, known)
  return scope(function()
    local logprobs, entropy, correct = logprobs_op(hidden, weight, targets, temperature, cap, known)
    return logprobs, entropy, correct:detach()
  end)
end

--- The sampler's f32 logits [N, V], differentiable, for a loss that needs them all at once.
---@type fun(hidden: rille.Tensor, weight: rille.Tensor, cap?: number): rille.Tensor
head.all_logits = autograd.op({
  name = "logits",
  forward = function(context, hidden, weight, cap)
    linear.check(hidden, weight, false, "logits")
    if #hidden._shape ~= 2 then
      errors.raise("logits: needs hidden [N, D], got %s", handle.describe(hidden))
    end
    hidden = raw.contiguous(hidden)
    local logits = head.logits(hidden, Matrix.of(weight), cap)
    context:save(hidden, weight, cap, logits)
    return logits
  end,
  backward = function(context, grad)
    local hidden, weight, cap, all_logits = context:saved()
    local source = { hidden = hidden, weight = weight, cap = cap, logits = all_logits }
    return head.backward(context, source, function(dlogits, logits, first)
      copy(dlogits, raw.narrowed(grad, 2, first, logits._shape[2]))
    end)
  end,
})

return head
