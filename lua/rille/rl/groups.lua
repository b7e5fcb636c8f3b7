--- Arithmetic on groups of samples: advantages, micro-batches and a step's summary.
local check = require("rille.check")
local tables = require("rille.tables")
local tensors = require("rille.tensor")

local groups = {}

--- One prompt's samples.
---@class rille.Group
---@field prompt integer[]
---@field samples rille.ScoredSample[]
---@field rows? rille.Rows the data set that its prompt is from
---@field row_number? integer in that
---@field discarded? rille.Group[] those that dynamic sampling drew before it

--- A sample with its row and its reward.
---@class rille.ScoredSample
---@field staleness? integer in an asynchronous run, the updates between its first token and its step
---@field discarded? boolean by dynamic sampling

--- The rewards of the scored samples.
---@param samples rille.ScoredSample[]
---@return number[]
local function rewards_of(samples)
  local rewards = {}
  for i, sample in ipairs(samples) do
    if sample.reward ~= nil then
      rewards[#rewards + 1] = check.number(sample.reward, "the reward of sample " .. i)
    end
  end
  return rewards
end

---@param values number[]
---@return number mean NaN of nothing
---@return number deviation with n - 1; exactly 0 where all are equal
local function mean_and_deviation(values)
  local sum, squares, all_equal = 0, 0, true
  for _, value in ipairs(values) do
    sum, all_equal = sum + value, all_equal and value == values[1]
  end
  local mean = sum / #values
  for _, value in ipairs(values) do
    squares = squares + (value - mean) ^ 2
  end
  return mean, all_equal and 0 or math.sqrt(squares / (#values - 1))
end

--- Whether the group has nothing to teach: its scored samples, if any, have one reward.
---@param group rille.Group
---@return boolean
function groups.has_equal_rewards(group)
  return select(2, mean_and_deviation(rewards_of(group.samples))) == 0
end

---@class rille.AdvantageOptions
---@field scale? boolean false: do not divide by the deviation
---@field leave_one_out? boolean the mean is that of the other samples
---@field eps? number 1e-4 by default
---@field limit? number clamps the advantages to within this of 0

--- Sets each sample's `advantage` to (reward - mean) / (deviation + eps) within the list. It is exactly 0 for a
--- sample that is not scored, and where all rewards are equal.
---@param samples rille.ScoredSample[]|rille.FlowSample[]
---@param options? rille.AdvantageOptions
function groups.advantages(samples, options)
  options = check.options(options, { "scale", "leave_one_out", "eps", "limit" }, "advantages")
  local eps = check.number(options.eps or 1e-4, "advantages: eps", 0)
  local limit = options.limit and check.number(options.limit, "advantages: limit", 0) or math.huge
  local rewards = rewards_of(samples)
  local mean, deviation = mean_and_deviation(rewards)
  local divisor = (options.scale ~= false and deviation + eps or 1) * (options.leave_one_out and 1 - 1 / #rewards or 1)
  for _, sample in ipairs(samples) do
    local advantage = sample.reward and deviation > 0 and (sample.reward - mean) / divisor or 0
    sample.advantage = math.max(-limit, math.min(advantage, limit))
  end
end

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

--- Its tokens, and those that tools put between them.
---@param sample rille.ScoredSample
---@return integer
function groups.length_of(sample)
  local length = #sample.tokens
  for _, ids in pairs(sample.inserts or {}) do
    length = length + #ids
  end
  return length
end

---@return rille.MicroBatch
function groups.empty_batch()
  return setmetatable({ groups = {}, samples = {}, tokens = 0 }, MicroBatch)
end

--- Packs the samples, in order, into micro-batches of at most `max_tokens`. A prompt counts once for the samples that
--- share it, and a sample that is too long by itself goes alone.
---@param list rille.Group[]
---@param max_tokens integer
---@param wanted? fun(sample: rille.ScoredSample): boolean which samples to take; all by default
---@return rille.MicroBatch[]
function groups.micro_batches(list, max_tokens, wanted)
  local batches = {}
  for _, group in ipairs(list) do
    local part
    for _, sample in ipairs(group.samples) do
      if not wanted or wanted(sample) then
        local batch, length = batches[#batches], groups.length_of(sample)
        if not batch or batch.tokens + (part and 0 or #group.prompt) + length > max_tokens then
          batch, part = groups.empty_batch(), nil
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

--- The samples of all groups, in order.
---@param list rille.Group[]
---@return rille.ScoredSample[]
function groups.samples(list)
  local samples = {}
  for _, group in ipairs(list) do
    tables.extend(samples, group.samples)
  end
  return samples
end

--- The metrics that follow from the rewards alone.
---@param list { samples: table[] }[]
---@return table<string, number>
function groups.reward_summary(list)
  local samples, flat, failures = groups.samples(list), 0, 0
  for _, sample in ipairs(samples) do
    failures = failures + (sample.failure and 1 or 0)
  end
  for _, group in ipairs(list) do
    flat = flat + (groups.has_equal_rewards(group) and 1 or 0)
  end
  local rewards = rewards_of(samples)
  local reward, deviation = mean_and_deviation(rewards)
  return {
    samples = #samples,
    reward = reward,
    reward_std = deviation,
    unscored = #samples - #rewards,
    reward_failures = failures,
    equal_groups = flat / #list,
  }
end

--- The metrics that follow from the samples: `samples`, `tokens`, `reward`, `entropy`, `completion_length` and more.
---@param list rille.Group[]
---@return table<string, number>
function groups.summary(list)
  local metrics, tokens, entropy, cut_off = groups.reward_summary(list), 0, 0, 0
  for _, sample in ipairs(groups.samples(list)) do
    tokens, entropy = tokens + #sample.tokens, entropy + sample.entropy * #sample.tokens
    cut_off = cut_off + (sample.finish == "length" and 1 or 0)
  end
  metrics.tokens, metrics.entropy = tokens, entropy / tokens
  metrics.completion_length, metrics.cut_off = tokens / metrics.samples, cut_off / metrics.samples
  return metrics
end

return groups
