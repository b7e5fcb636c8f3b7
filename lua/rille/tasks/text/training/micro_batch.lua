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

--- The largest gap between these log-probs and the sampled ones, over the tokens that this version of the weights drew.
---@param logprobs rille.Tensor
---@param version integer
---@return number
function MicroBatch:mismatch(logprobs, version)
  local trained, largest, at = logprobs:totable(), 0, 0
  for _, sample in ipairs(self.samples) do
    for i, sampled in ipairs(sample.logprobs) do
      largest = sample.versions[i] == version and math.max(largest, math.abs(trained[at + i] - sampled)) or largest
    end
    at = at + #sample.tokens
  end
  return largest
end

--- The decoupled loss's constant weights: how much likelier each token is under `proximal` than when it was drawn, or 0
--- where that is above the cap. They are exactly 1 for tokens that those weights drew.
---@param proximal rille.Tensor log-probs under the weights just before the update
---@param cap number
---@return rille.Tensor
function MicroBatch:staleness_weights(proximal, cap)
  local weights = (proximal:detach() - self:per_token("logprobs"):to(proximal:device())):exp()
  return weights:masked_fill(weights:gt(cap), 0)
end

--- For a tensor with one entry per completion token: each sample's mean, at each of its tokens. Differentiable.
---@param values rille.Tensor
---@return rille.Tensor
function MicroBatch:sample_means(values)
  local owners, lengths = {}, {}
  for i, sample in ipairs(self.samples) do
    lengths[i] = #sample.tokens
    for _ = 1, lengths[i] do
      owners[#owners + 1] = i - 1
    end
  end
  local beside = { device = values:device() }
  local sums = tensors.zeros({ #lengths }, beside):scatter_add(1, owners, values)
  return (sums / tensors.tensor(lengths, beside)):index_select(1, owners)
end

--- A sample's tokens, and those that tools put between them.
---@param sample rille.ScoredSample
---@return integer
function MicroBatch.length_of(sample)
  local length = #sample.tokens
  for _, ids in pairs(sample.inserts or {}) do
    length = length + #ids
  end
  return length
end

--- An empty one.
---@return rille.MicroBatch
function MicroBatch.new()
  return setmetatable({ groups = {}, samples = {}, tokens = 0 }, MicroBatch)
end

--- Packs the samples, in order, into micro-batches of at most `max_tokens`. A prompt counts once for the samples that
--- share it, and a sample that is too long by itself goes alone.
---@param list rille.Group[]
---@param max_tokens integer
---@param wanted? fun(sample: rille.ScoredSample): boolean which samples to take; all by default
---@return rille.MicroBatch[]
function MicroBatch.pack(list, max_tokens, wanted)
  local batches = {}
  for _, group in ipairs(list) do
    local part
    for _, sample in ipairs(group.samples) do
      if not wanted or wanted(sample) then
        local batch, length = batches[#batches], MicroBatch.length_of(sample)
        if not batch or batch.tokens + (part and 0 or #group.prompt) + length > max_tokens then
          batch, part = MicroBatch.new(), nil
          batches[#batches + 1] = batch
        end
        if not part then
          part, batch.tokens = { prompt = group.prompt, completions = {}, inserts = {} }, batch.tokens + #group.prompt
          table.insert(batch.groups, part)
        end
        table.insert(part.completions, sample.tokens)
        table.insert(batch.samples, sample)
        part.inserts[#part.completions], batch.tokens = sample.inserts, batch.tokens + length
      end
    end
  end
  return batches
end

return MicroBatch
