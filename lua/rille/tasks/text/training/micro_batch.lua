--- Cuts a step's samples into micro-batches, and gives their numbers as tensors with an entry per token.
local check = require("rille.base.check")
local tensors = require("rille.tensor")

--- Part of a step, small enough for one forward and backward pass.
---@class rille.MicroBatch
---@field groups rille.ScoringGroup[] for `model:completion_logprobs`
---@field samples rille.ScoredSample[] in the same order
---@field tokens integer of its prompts and completions
---@field is_dealt? boolean no other share of the ranks has its samples
---@field [string] any what a recipe keeps with it between updates
local MicroBatch = {}
MicroBatch.__index = MicroBatch

--- An f32 tensor with one entry per completion token, from a sample's field or a function of the sample. That gives
--- a list with an entry per token, or one number for all of them.
---@param source string|fun(sample: rille.ScoredSample): number|number[]
---@return rille.Tensor
function MicroBatch:per_token(source)
  local values = {}
  for _, sample in ipairs(self.samples) do
    local value = type(source) == "function" and source(sample) or sample[source]
    for i = 1, #sample.tokens do
      values[#values + 1] = check.type(type(value) == "table" and value[i] or value, "number", "per_token: a value")
    end
  end
  return tensors.tensor(values)
end

--- An f32 tensor with one entry per sample, from a field or a function of the sample. True is 1, and false 0.
---@param source string|fun(sample: rille.ScoredSample): number|boolean
---@return rille.Tensor
function MicroBatch:per_sample(source)
  local values = {}
  for i, sample in ipairs(self.samples) do
    local value = sample[source]
    if type(source) == "function" then
      value = source(sample)
    end
    values[i] = type(value) == "boolean" and (value and 1 or 0) or check.type(value, "number", "per_sample: a value")
  end
  return tensors.tensor(values)
end

--- The largest gap between these log-probs and the sampled ones, over the tokens that this version of the weights drew.
---@param logprobs rille.Tensor
---@param version integer
---@return number
function MicroBatch:mismatch(logprobs, version)
  local trained = logprobs:totable()
  local largest, at = 0, 0
  for _, sample in ipairs(self.samples) do
    for i, sampled in ipairs(sample.logprobs) do
      if sample.versions[i] == version then
        largest = math.max(largest, math.abs(trained[at + i] - sampled))
      end
    end
    at = at + #sample.tokens
  end
  return largest
end

--- The decoupled loss's constant weights: how much likelier each token is under `old_logprobs` than when it was drawn,
--- or 0 where that is above the cap. They are exactly 1 for tokens that those weights drew.
---@param old_logprobs rille.Tensor under the weights just before the update (the proximal policy)
---@param cap number
---@return rille.Tensor
function MicroBatch:staleness_weights(old_logprobs, cap)
  local weights = (old_logprobs:detach() - self:per_token("logprobs"):to(old_logprobs:device())):exp()
  return weights:masked_fill(weights:gt(cap), 0)
end

--- For each completion token, the number of its sample, from 0.
---@param samples rille.ScoredSample[]
---@return integer[]
local function owners_of(samples)
  local owners = {}
  for i, sample in ipairs(samples) do
    for _ = 1, #sample.tokens do
      owners[#owners + 1] = i - 1
    end
  end
  return owners
end

--- For a tensor with one entry per completion token: each sample's sum, with one entry per sample. Differentiable.
---@param values rille.Tensor
---@return rille.Tensor
function MicroBatch:sample_sums(values)
  return tensors.zeros({ #self.samples }, { device = values:device() }):scatter_add(1, owners_of(self.samples), values)
end

--- An f32 tensor with each sample's number of tokens.
---@return rille.Tensor
function MicroBatch:lengths()
  return self:per_sample(function(sample)
    return #sample.tokens
  end)
end

--- For a tensor with one entry per completion token: each sample's mean, at each of its tokens. Differentiable.
---@param values rille.Tensor
---@return rille.Tensor
function MicroBatch:sample_means(values)
  return (self:sample_sums(values) / self:lengths():to(values:device())):index_select(1, owners_of(self.samples))
end

--- For a tensor with one entry per sample of preferences: those of the chosen answers and of the rejected ones. In a
--- batch of pairs, the two are in step. Differentiable.
---@param values rille.Tensor
---@return rille.Tensor chosen
---@return rille.Tensor rejected
function MicroBatch:sides(values)
  local chosen, rejected = {}, {}
  for i, sample in ipairs(self.samples) do
    table.insert(sample.is_chosen and chosen or rejected, i - 1)
  end
  return values:index_select(1, chosen), values:index_select(1, rejected)
end

--- An empty one.
---@return rille.MicroBatch
function MicroBatch.new()
  return setmetatable({ groups = {}, samples = {}, tokens = 0 }, MicroBatch)
end

--- The most tokens of a micro-batch that starts with this prompt. A long one leaves little room or none, and would then
--- be computed again for every few samples; so they may take twice its length, up to `max_tokens` by themselves.
---@param prompt integer[]
---@param max_tokens integer
---@return integer
local function room_with(prompt, max_tokens)
  return math.max(max_tokens, #prompt + math.min(2 * #prompt, max_tokens))
end

--- Packs the units in order. A prompt counts once for those that share it, and a unit that is too long goes alone.
---@param list rille.SampleUnit[]
---@param max_tokens integer
---@return rille.MicroBatch[]
function MicroBatch.pack(list, max_tokens)
  local batches = {}
  local batch, group -- the newest micro-batch, and the group that it ends with
  for _, unit in ipairs(list) do
    local prompt_tokens = unit.group == group and 0 or #unit.group.prompt
    local is_only_group = unit.group == group and #batch.groups == 1
    local room = is_only_group and room_with(group.prompt, max_tokens) or max_tokens
    if not batch or batch.tokens + prompt_tokens + unit.length > room then
      batch, group = MicroBatch.new(), nil
      table.insert(batches, batch)
    end
    if unit.group ~= group then
      group = unit.group
      table.insert(batch.groups, { prompt = group.prompt, completions = {}, inserts = {} })
      batch.tokens = batch.tokens + #group.prompt
    end
    local scored = batch.groups[#batch.groups]
    for _, sample in ipairs(unit.samples) do
      table.insert(batch.samples, sample)
      table.insert(scored.completions, sample.tokens)
      scored.inserts[#scored.completions] = sample.inserts
    end
    batch.tokens = batch.tokens + unit.length
  end
  return batches
end

return MicroBatch
