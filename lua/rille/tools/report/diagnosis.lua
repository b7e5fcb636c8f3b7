--- What a run's metrics say is wrong with it, in plain words.
local json = require("rille.base.json")
local logs = require("rille.tools.report.logs")

--- A run's start and end are each this share of its steps, and at least one step.
local SHARE = 0.1
local UNLOGGED = { steps = {}, values = {} }

--- A metric's means at the start and at the end; NaN where it was not logged.
---@param run rille.RunLogs
---@param name string
---@return number start
---@return number end
local function ends_of(run, name)
  local series = run.series[name] or UNLOGGED
  local count = #series.values
  local some = math.min(count, math.ceil(count * SHARE))
  return logs.mean(series, 1, some), logs.mean(series, count - some + 1, count)
end

--- How many of a metric's values meet the test.
---@param run rille.RunLogs
---@param name string
---@param test fun(value: number): boolean
---@return integer
local function steps_where(run, name, test)
  local count = 0
  for _, value in ipairs((run.series[name] or UNLOGGED).values) do
    count = count + (test(value) and 1 or 0)
  end
  return count
end

---@param run rille.RunLogs
---@return string[]
return function(run)
  local warnings = {}
  local function warn_if(condition, format, ...)
    if condition then
      table.insert(warnings, format:format(...))
    end
  end
  local _, cut_off = ends_of(run, "cut_off")
  warn_if(
    cut_off >= 0.9 and run.config.ignore_eos ~= true,
    "%.0f%% of the latest completions were cut off. Raise --max-new-tokens, add --stop, or ask for less.",
    100 * cut_off
  )
  local _, equal = ends_of(run, "equal_groups")
  local is_compared = run.config.group_size ~= 1 and run.series.grad_norm and not run.series.critic_grad_norm
  warn_if(
    equal >= 0.9 and is_compared,
    "Rewards do not vary: in %.0f%% of the latest groups all are equal, and those teach nothing. That is normal once "
      .. "the task is solved; otherwise try partial credit, larger groups or more randomness in sampling.",
    100 * equal
  )
  local first_entropy, entropy = ends_of(run, "entropy")
  warn_if(
    first_entropy > 0 and entropy < first_entropy / 5 and not (run.series.env_steps or run.config.teacher),
    "Entropy is collapsing: it fell from %.3g to %.3g, so the model hardly explores any more. Unless the task is "
      .. "solved, lower --lr or raise --beta.",
    first_entropy,
    entropy
  )
  local first_diversity, diversity = ends_of(run, "eval_diversity")
  warn_if(
    diversity < first_diversity / 2,
    "A prompt's images are becoming alike: their diversity fell from %.3g to %.3g. Raise --beta.",
    first_diversity,
    diversity
  )
  local skipped = steps_where(run, "grad_norm", function(norm)
    return norm ~= norm
  end)
  warn_if(skipped > 0, "In %d of the steps a gradient was not finite, and its update was skipped. Lower --lr.", skipped)
  local moved = steps_where(run, "grad_norm", function(norm)
    return norm ~= 0
  end)
  warn_if(
    run.series.grad_norm and moved == 0,
    "The gradient was exactly 0 in every step, so the model learned nothing."
  )
  local failed = steps_where(run, "reward_failures", function(count)
    return count > 0
  end)
  warn_if(failed > 0, "In %d of the steps a reward failed; samples.jsonl has the causes.", failed)
  for _, name in ipairs(json.keys(run.series)) do
    local reward = name:match("^reward/(.*)")
    if reward then
      local scored = steps_where(run, name, function(mean)
        return mean == mean
      end)
      warn_if(scored == 0, "The reward %s scored no sample in any step.", reward)
    end
  end
  return warnings
end
