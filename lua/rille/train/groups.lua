--- Arithmetic on groups of samples: advantages, and a step's summary.
local check = require("rille.base.check")
local tables = require("rille.base.tables")

local groups = {}

--- One prompt's samples.
---@class rille.Group
---@field prompt integer[]
---@field samples rille.ScoredSample[]
---@field indivisible? boolean its samples stay together in micro-batches and minibatches, and on one rank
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
    sum = sum + value
    all_equal = all_equal and value == values[1]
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

--- `reward/NAME`, each reward's own mean, and `unscored/NAME`, the count of the samples that are not in it.
---@param samples rille.ScoredSample[]
---@return table<string, number>
local function each_reward(samples)
  local values_of, metrics = {}, {}
  for _, sample in ipairs(samples) do
    for name, value in pairs(sample.rewards or {}) do
      values_of[name] = values_of[name] or {}
      if value then
        table.insert(values_of[name], value)
      end
    end
  end
  for name, values in pairs(values_of) do
    metrics["reward/" .. name] = mean_and_deviation(values)
    metrics["unscored/" .. name] = #samples - #values
  end
  return metrics
end

--- The mean of each figure that Python rewards have logged.
---@param samples rille.ScoredSample[]
---@return table<string, number>
function groups.logged_metrics(samples)
  local values_of, metrics = {}, {}
  for _, sample in ipairs(samples) do
    for name, value in pairs(sample.metrics or {}) do
      values_of[name] = values_of[name] or {}
      table.insert(values_of[name], value)
    end
  end
  values_of.step = nil -- it would take the place of the line's own
  for name, values in pairs(values_of) do
    metrics[name] = mean_and_deviation(values)
  end
  return metrics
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
  return tables.overlay(tables.overlay(groups.logged_metrics(samples), each_reward(samples)), {
    samples = #samples,
    reward = reward,
    reward_std = deviation,
    unscored = #samples - #rewards,
    reward_failures = failures,
    equal_groups = flat / #list,
  })
end

--- The metrics that follow from the samples' tokens alone.
---@param list rille.Group[]
---@return table<string, number>
function groups.token_summary(list)
  local samples, tokens, entropy, cut_off = groups.samples(list), 0, 0, 0
  for _, sample in ipairs(samples) do
    tokens = tokens + #sample.tokens
    entropy = entropy + sample.entropy * #sample.tokens
    cut_off = cut_off + (sample.finish == "length" and 1 or 0)
  end
  local metrics = { samples = #samples, tokens = tokens, entropy = entropy / tokens }
  metrics.completion_length = tokens / #samples
  metrics.cut_off = cut_off / #samples
  return metrics
end

--- The metrics that follow from the samples: `samples`, `tokens`, `reward`, `entropy`, `completion_length` and more.
---@param list rille.Group[]
---@return table<string, number>
function groups.summary(list)
  return tables.overlay(groups.reward_summary(list), groups.token_summary(list))
end

return groups
