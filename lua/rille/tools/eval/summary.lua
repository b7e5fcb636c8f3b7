--- From models' scored samples to what `rille eval` shows and saves. A row is the unit: its samples are not
--- independent, so they become one value first.
local json = require("rille.base.json")
local statistics = require("rille.tools.eval.statistics")
local tables = require("rille.base.tables")
local utf8 = require("rille.base.utf8")

local summary = {}

local TEXT_BYTES = 400
--- Rewards with no more values than this, such as -1 and 1, are like scores of 0 and 1.
local FEW_LEVELS = 10
--- Means of the same rewards in another order may differ by this share.
local ROUNDING = 1e-12

--- What is kept of a row's samples.
---@class rille.RowResult
---@field place string
---@field prompt string its end
---@field text string the start of the answer whose reward is nearest to the mean
---@field reward number[] the weighted sum, of each sample that has one
---@field rewards table<string, number[]> each reward's own values
---@field samples integer
---@field failures integer
---@field cut_off integer
---@field tokens integer

---@class rille.ModelResult
---@field name string as it was given
---@field options table<string, any>
---@field rows rille.RowResult[] in the same order for all models

---@param values? number[]
---@return number?
local function mean_of(values)
  return values and values[1] and tables.sum(values) / #values
end

---@param samples rille.ScoredSample[] of one row
---@return rille.RowResult
function summary.row(samples)
  local row = { samples = #samples, reward = {}, rewards = {}, failures = 0, cut_off = 0, tokens = 0 }
  for _, sample in ipairs(samples) do
    row.reward[#row.reward + 1] = sample.reward
    for label, value in pairs(sample.rewards or {}) do
      row.rewards[label] = row.rewards[label] or {}
      if value then
        table.insert(row.rewards[label], value)
      end
    end
    row.failures = row.failures + (sample.failure and 1 or 0)
    row.cut_off = row.cut_off + (sample.finish == "length" and 1 or 0)
    row.tokens = row.tokens + #sample.tokens
  end
  local typical, mean = samples[1], mean_of(row.reward)
  for _, sample in ipairs(samples) do
    if sample.reward and math.abs(sample.reward - mean) < math.abs((typical.reward or math.huge) - mean) then
      typical = sample
    end
  end
  row.place = utf8.repair(typical.place)
  row.prompt = utf8.ending(typical.prompt or "", TEXT_BYTES)
  row.text = utf8.shortened(typical.text or "", TEXT_BYTES)
  return row
end

--- Values that all lie between 0 and 1 are taken to have those bounds.
---@param results rille.ModelResult[]
---@param values_of fun(row: rille.RowResult): number[]?
---@return rille.ScoreRange
local function range_of(results, values_of)
  local least, greatest, is_seen, levels = math.huge, -math.huge, {}, 0
  for _, result in ipairs(results) do
    for _, row in ipairs(result.rows) do
      for _, value in ipairs(values_of(row) or {}) do
        least, greatest = math.min(least, value), math.max(greatest, value)
        levels = levels + (is_seen[value] and 0 or 1)
        is_seen[value] = true
      end
    end
  end
  if least >= 0 and greatest <= 1 then
    return { least = 0, greatest = 1 }
  elseif least == greatest then -- which would give an interval of no width
    least, greatest = math.min(0, least), math.max(0, greatest)
  end
  return { least = least, greatest = greatest, is_open = true, is_continuous = levels > FEW_LEVELS }
end

--- Each model's estimate of a metric, with its `difference` from the first model on the rows that both have.
---@param results rille.ModelResult[]
---@param values_of fun(row: rille.RowResult): number[]?
---@return table[]
local function compare(results, values_of)
  local range, estimates, firsts = range_of(results, values_of), {}, {}
  local span = range.greatest - range.least
  for number, result in ipairs(results) do
    local means, differences = {}, {}
    for i, row in ipairs(result.rows) do
      local mean = mean_of(values_of(row))
      if number == 1 then
        firsts[i] = mean
      elseif mean and firsts[i] then
        table.insert(differences, mean - firsts[i])
      end
      means[#means + 1] = mean
    end
    estimates[number] = statistics.estimate(means, range)
    if number > 1 then
      local possible = tables.overlay(tables.overlay({}, range), { least = -span, greatest = span })
      estimates[number].difference = statistics.estimate(differences, possible)
    end
  end
  return estimates
end

--- As `compare`, with the count of the samples that have no value.
---@param results rille.ModelResult[]
---@param values_of fun(row: rille.RowResult): number[]?
---@return table[]
local function compare_rewards(results, values_of)
  local estimates = compare(results, values_of)
  for number, estimate in ipairs(estimates) do
    estimate.unscored = tables.sum(tables.map(results[number].rows, function(row)
      return row.samples - #(values_of(row) or {})
    end))
  end
  return estimates
end

--- A row's pass@k, if it has k scored samples.
---@param values number[]
---@param k integer
---@param pass_score number
---@return number[]
local function pass_rate(values, k, pass_score)
  local passed = 0
  for _, value in ipairs(values) do
    passed = passed + (value >= pass_score and 1 or 0)
  end
  return { #values >= k and statistics.pass_at(#values, passed, k) or nil }
end

--- The rows whose mean reward differs from the first model's, the largest changes first.
---@param first rille.RowResult[]
---@param rows rille.RowResult[]
---@return { better: table[], worse: table[], same: integer }
local function changes(first, rows)
  local changed, order = { better = json.array(), worse = json.array(), same = 0 }, {}
  for i, row in ipairs(rows) do
    local before, after = mean_of(first[i].reward), mean_of(row.reward)
    if before and after and math.abs(after - before) > ROUNDING * math.abs(before) then
      local change = { place = row.place, prompt = row.prompt }
      change.first, change.own =
        { reward = before, completion = first[i].text }, { reward = after, completion = row.text }
      table.insert(after > before and changed.better or changed.worse, change)
      order[change] = { size = math.abs(after - before), position = i }
    elseif before and after then
      changed.same = changed.same + 1
    end
  end
  for _, list in ipairs({ changed.better, changed.worse }) do
    table.sort(list, function(a, b)
      return order[a].size > order[b].size or order[a].size == order[b].size and order[a].position < order[b].position
    end)
  end
  return changed
end

--- The powers of two below the number of samples, and that number.
---@param samples integer
---@return integer[]
local function pass_sizes(samples)
  local sizes = json.array({ 1 })
  while sizes[#sizes] < samples do
    table.insert(sizes, math.min(2 * sizes[#sizes], samples))
  end
  return sizes
end

--- What may differ between the models of one evaluation.
local OWN_OPTIONS = {
  "model",
  "dtype",
  "quantize",
  "chat",
  "system",
  "chat_template",
  "chat_kwargs",
  "template",
  "max_new_tokens",
  "stop",
}

---@param result rille.ModelResult
---@return table
local function describe(result)
  local function total(key)
    return tables.sum(tables.pluck(result.rows, key))
  end
  local entry = { name = result.name, options = json.object(), rewards = json.object(), pass_at = json.object() }
  for _, key in ipairs(OWN_OPTIONS) do
    entry.options[key] = result.options[key]
  end
  entry.reward_failures, entry.cut_off = total("failures"), total("cut_off")
  entry.completion_length = total("tokens") / total("samples")
  return entry
end

--- What summary.json holds; docs/evaluation.md describes it.
---@param results rille.ModelResult[]
---@param labels string[] of the rewards, in their order
---@param options table<string, any>
---@return table
function summary.of(results, labels, options)
  local models = tables.map(results, describe)
  local sums = compare_rewards(results, function(row)
    return row.reward
  end)
  for number, entry in ipairs(models) do
    entry.reward = sums[number]
    entry.changed = number > 1 and changes(results[1].rows, results[number].rows) or nil
  end
  for _, label in ipairs(labels) do
    local estimates = compare_rewards(results, function(row)
      return row.rewards[label]
    end)
    for number, entry in ipairs(models) do
      entry.rewards[label] = estimates[number]
    end
  end
  local pass = { reward = labels[1], score = options.pass_score, k = pass_sizes(options.samples) }
  for _, k in ipairs(pass.k) do
    local estimates = compare(results, function(row)
      return pass_rate(row.rewards[pass.reward] or {}, k, pass.score)
    end)
    for number, entry in ipairs(models) do
      entry.pass_at[tostring(k)] = estimates[number]
    end
  end
  local whole = { rows = #results[1].rows, rewards = labels, pass = pass, models = models }
  for _, key in ipairs({ "data", "samples", "temperature", "top_p", "top_k", "min_p", "seed", "reward_weights" }) do
    whole[key] = options[key]
  end
  return whole
end

return summary
