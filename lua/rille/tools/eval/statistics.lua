--- 95% intervals of means, and pass@k. docs/evaluation.md says how to read them.
local ffi = require("ffi")
local tables = require("rille.base.tables")

ffi.cdef("double lgamma(double x);")

local statistics = {}

--- The probability on each side of an interval, and where the normal distribution has that.
local TAIL, NORMAL_QUANTILE = 0.025, 1.959963984540054
--- With both parameters above this, a beta distribution is as good as normal.
local NEARLY_NORMAL = 1e6

--- The regularized incomplete beta function, by the continued fraction of DLMF 8.17.22 and Lentz's method.
---@param x number
---@param a number
---@param b number
---@return number
local function beta_cdf(x, a, b)
  local is_mirrored = x > (a + 1) / (a + b + 2) -- where it would converge slowly
  if is_mirrored then
    x, a, b = 1 - x, b, a
  end
  local fraction, c, d, term = 1, 1, 0, 0
  repeat
    term = term + 1
    local m = math.floor(term / 2)
    local numerator = term % 2 == 0 and m * (b - m) or -(a + m) * (a + b + m)
    local coefficient = numerator * x / ((a + term - 1) * (a + term))
    c = 1 + coefficient / c
    d = 1 / (1 + coefficient * d)
    fraction = fraction * c * d
  until math.abs(c * d - 1) < 1e-14 or fraction ~= fraction
  local log_beta = ffi.C.lgamma(a) + ffi.C.lgamma(b) - ffi.C.lgamma(a + b)
  local share = math.exp(a * math.log(x) + b * math.log(1 - x) - log_beta) / (a * fraction)
  return is_mirrored and 1 - share or share
end

--- Where Beta(a, b) has this probability below it, by bisection.
---@param probability number
---@param a number
---@param b number
---@return number
local function beta_quantile(probability, a, b)
  local low, high = 0, 1
  for _ = 1, 52 do
    local middle = (low + high) / 2
    if beta_cdf(middle, a, b) < probability then
      low = middle
    else
      high = middle
    end
  end
  return (low + high) / 2
end

---@param values number[]
---@return number mean
---@return number squares the sum of the squared deviations
---@return number cubes
local function moments(values)
  local mean, squares, cubes = tables.sum(values) / #values, 0, 0
  for _, value in ipairs(values) do
    squares = squares + (value - mean) ^ 2
    cubes = cubes + (value - mean) ^ 3
  end
  return mean, squares, cubes
end

--- Gaffke's lower bound: a quantile of the mean of the values and the least possible one, under Dirichlet weights. A
--- beta distribution with the same three moments stands for that. For values of 0 and 1 it is exact, and the bound is
--- Clopper and Pearson's.
---@param values number[]
---@param least number
---@return number
local function lower_bound(values, least)
  local points, span = { 0 }, 0
  for i, value in ipairs(values) do
    points[i + 1] = value - least
    span = math.max(span, value - least)
  end
  if span == 0 then
    return least
  end
  local mean, squares, cubes = moments(points)
  local variance = squares / #points / (#points + 1)
  local third = 2 * cubes / #points / (#points + 1) / (#points + 2)
  if third * mean < 1.99 * variance ^ 2 then -- from 2 on, no beta distribution is so skewed, and two moments must do
    span = (third * (mean ^ 2 - variance) - 4 * variance ^ 2 * mean) / (third * mean - 2 * variance ^ 2)
  end
  local size = mean * (span - mean) / variance - 1
  local a, b = size * mean / span, size * (span - mean) / span
  if math.min(a, b) > NEARLY_NORMAL then
    return least + mean - NORMAL_QUANTILE * math.sqrt(variance)
  end
  return least + span * beta_quantile(TAIL, a, b)
end

--- Half the width of Student's interval.
---@param values number[] two or more
---@return number
local function student_margin(values)
  local freedom = #values - 1
  local t = math.sqrt(freedom * (1 / beta_quantile(2 * TAIL, freedom / 2, 0.5) - 1))
  return t * math.sqrt(select(2, moments(values)) / freedom / #values)
end

--- The least and the greatest that values can be.
---@class rille.ScoreRange
---@field least number
---@field greatest number
---@field is_open? boolean they are only the furthest that were seen
---@field is_continuous? boolean it is open, and values do not gather at a few levels

--- A mean over rows. With no row it has no `mean`, and an open range needs two for `low` and `high`.
---@alias rille.Estimate { rows: integer, mean: number?, low: number?, high: number? }

--- The mean of independent values, with its interval. That is Student's in a continuous range, and at least as wide
--- in any other open one.
---@param values number[]
---@param range rille.ScoreRange
---@return rille.Estimate
function statistics.estimate(values, range)
  local estimate = { rows = #values, mean = values[1] and tables.sum(values) / #values }
  if #values < (range.is_open and 2 or 1) then
    return estimate
  end
  local negated = tables.map(values, function(value)
    return -value
  end)
  estimate.low, estimate.high = lower_bound(values, range.least), 0 - lower_bound(negated, -range.greatest)
  local margin = range.is_open and student_margin(values) or 0
  if range.is_continuous and margin > 0 then
    estimate.low, estimate.high = estimate.mean - margin, estimate.mean + margin
  elseif range.is_open then
    estimate.low = math.min(estimate.low, estimate.mean - margin)
    estimate.high = math.max(estimate.high, estimate.mean + margin)
  end
  return estimate
end

--- The unbiased estimate of the chance that at least one of k samples passes: 1 - C(n - passed, k) / C(n, k).
---@param n integer samples, at least k
---@param passed integer
---@param k integer
---@return number
function statistics.pass_at(n, passed, k)
  local none = 1
  for i = 0, k - 1 do
    none = none * math.max(0, n - passed - i) / (n - i)
  end
  return 1 - none
end

return statistics
