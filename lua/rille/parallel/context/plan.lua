--- One batch's way through a context-parallel group: the public methods, and their checks.
local attend = require("rille.parallel.context.attention")
local attention = require("rille.nn.ops.attention")
local blocks = require("rille.parallel.context.blocks")
local check = require("rille.base.check")
local create = require("rille.tensor.create")
local dtypes = require("rille.tensor.dtypes")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local partition = require("rille.parallel.context.partition")
local scope = require("rille.tensor.scope")
local segments = require("rille.parallel.context.segments")
local shapes = require("rille.tensor.shapes")
local spans = require("rille.parallel.context.spans")

--- Which rank holds which rows. One plan serves every layer, and `split`, `gather` and `attention` are differentiable.
---@class rille.ContextPlan
---@field package context rille.ContextParallel
---@field package parts rille.Partition
---@field package own rille.Span[] this rank's rows
---@field package segments rille.Segment[]
---@field package form "dense"|"packed"|"segments"
---@field package blocks table<string, rille.RingBlock[]> by mask and device, made on first use
local Plan = { __name = "plan" }
Plan.__index = Plan

--- The tokens of a batch, and which of them form a sequence. By default they all do. `runs` cover the rows in order,
--- and need causal attention. In `{ first = 5, count = 2, keys = { 0, 1, 2, 5, 6 } }`, rows 5 and 6 continue rows 0 to
--- 2: the keys ascend, and end with the run's own rows.
---@class rille.PlanOptions
---@field length integer tokens over all ranks
---@field cu_seqlens? rille.Tensor|integer[] where the packed sequences start, and the total
---@field runs? { first: integer, count: integer, keys: integer[] }[] for sequences that share prefixes

---@param context rille.ContextParallel
---@param options rille.PlanOptions
---@return rille.ContextPlan
function Plan.new(context, options)
  options = check.options(options, { "length", "cu_seqlens", "runs" }, "plan")
  local length = check.integer(options.length, "plan: length", 0, 2 ^ 31 - 1)
  if options.runs and options.cu_seqlens then
    errors.raise("plan: give cu_seqlens or runs, not both")
  end
  local parts = partition.new(context, length)
  return setmetatable({
    context = context,
    parts = parts,
    own = parts.of_rank[context.group.rank],
    segments = options.runs and segments.of_batch(length, options.runs)
      or scope(segments.of_sequences, length, options.cu_seqlens),
    form = options.runs and "segments" or options.cu_seqlens and "packed" or "dense",
    blocks = {},
  }, Plan)
end

--- The rows, from 0, that this rank holds, in the order of its tensors.
---@return integer[]
function Plan:rows()
  check.self(self, Plan, "rows")
  return spans.rows(self.own)
end

--- The position of each of this rank's tokens in its own sequence, from 0.
---@return rille.Tensor positions i32
function Plan:positions()
  check.self(self, Plan, "positions")
  local positions = {}
  for _, piece in ipairs(segments.within(self.segments, self.own)) do
    spans.rows({ { first = piece.position, stop = piece.position + piece.stop - piece.first } }, positions)
  end
  return create.tensor(positions, { dtype = "i32" })
end

--- This rank's rows of a tensor that every rank has.
---@param x rille.Tensor [B, S, ...]
---@return rille.Tensor part [B, this rank's rows, ...]
function Plan:split(x)
  check.self(self, Plan, "split")
  if handle.checked(x, "split: the tensor")._shape[2] ~= self.parts.length then
    errors.raise("split: the tensor must be [B, %d, ...], got %s", self.parts.length, handle.describe(x))
  end
  return partition.split(x, self.parts)
end

--- The inverse of `split`: all ranks' rows in their order, on every rank.
---@param x rille.Tensor [B, this rank's rows, ...]
---@return rille.Tensor whole [B, S, ...]
function Plan:gather(x)
  check.self(self, Plan, "gather")
  local rows = spans.count(self.own)
  if handle.checked(x, "gather: the tensor")._shape[2] ~= rows then
    local text = "gather: this rank has %d of the %d rows, so the tensor must be [B, %d, ...], got %s"
    errors.raise(text, rows, self.parts.length, rows, handle.describe(x))
  end
  return partition.gather(x, self.parts)
end

--- Refuses now what the kernel would refuse only once tensors are on their way.
---@param plan rille.ContextPlan
---@param q rille.Tensor [B, rows, H, D]
---@param k rille.Tensor
---@param v rille.Tensor
local function check_operands(plan, q, k, v)
  local rows = spans.count(plan.own)
  local heads, kv_heads = q._shape[3], k._shape[3]
  local ranks = plan.context.ulysses.size
  if q._shape[2] ~= rows then
    errors.raise("attention: this rank has %d of the %d rows, but q has %d", rows, plan.parts.length, q._shape[2])
  elseif not (shapes.equal_except(q._shape, k._shape, 3) and shapes.equal(k._shape, v._shape)) then
    local text =
      "attention: k and v must have one shape, which is q's but for the heads; as BSND, q is %s, k %s and v %s"
    errors.raise(text, shapes.text(q._shape), shapes.text(k._shape), shapes.text(v._shape))
  elseif not dtypes.is_floating(q._dtype) or k._dtype ~= q._dtype or v._dtype ~= q._dtype then
    errors.raise("attention: q, k and v must be all f32 or all bf16, got %s, %s and %s", q._dtype, k._dtype, v._dtype)
  elseif heads == 0 or heads % kv_heads ~= 0 then
    errors.raise("attention: the %d query heads must be a multiple of the %d key heads", heads, kv_heads)
  elseif heads % ranks ~= 0 then
    errors.raise("attention: the %d query heads do not divide among %d Ulysses ranks; a ring takes any", heads, ranks)
  end
end

--- `rille.ops.attention` over the whole sequence, from this rank's rows and for them. The result is [B, rows, N, D].
---@param q rille.Tensor this rank's rows, as are k and v
---@param k rille.Tensor
---@param v rille.Tensor
---@param options? { causal: boolean?, layout: string?, scale: number?, window: integer? } a window needs a ring of 1
---@return rille.Tensor
function Plan:attention(q, k, v, options)
  check.self(self, Plan, "attention")
  options = check.options(options, { "causal", "layout", "scale", "window" }, "attention")
  local causal = check.type(options.causal or false, "boolean", "attention: causal")
  if self.form == "segments" and not causal then
    errors.raise("attention: a plan of runs needs causal = true")
  elseif options.window and self.context.ring.size > 1 then
    errors.raise("attention: a sliding window does not work over a ring; use Ulysses")
  end
  return scope(function()
    q, k, v = attention.sequence_major(q, k, v, options.layout, self.form ~= "dense")
    check_operands(self, q, k, v)
    local scale = check.number(options.scale or (1 / math.sqrt(q._shape[4])), "attention: scale")
    local context = self.context
    local key = (causal and "causal on " or "full on ") .. q._device
    self.blocks[key] = self.blocks[key] or blocks.list(context.ring, self.parts, self.segments, causal, q._device)
    local trade = { group = context.ulysses, shares = self.parts.shares }
    local round = { group = context.ring, blocks = self.blocks[key], scale = scale, window = options.window }
    return attend(q, k, v, trade, round)
  end)
end

return Plan
