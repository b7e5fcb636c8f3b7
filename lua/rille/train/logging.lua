--- What the reports of language models and of image models log alike.
local groups = require("rille.train.groups")
local json = require("rille.base.json")
local mean_text = require("rille.train.run.mean_text")
local tables = require("rille.base.tables")
local utf8 = require("rille.base.utf8")

local logging = {}

--- The metrics of a summary that an evaluation logs, with those of each reward.
local EVALUATED = { reward = true, unscored = true, reward_failures = true, completion_length = true, cut_off = true }

---@param rewards table<string, number|false>
---@return table
local function with_nulls(rewards)
  local object = json.object()
  for name, value in pairs(rewards) do
    object[name] = value or json.null
  end
  return object
end

--- A sample as samples.jsonl holds it. Each kind of sample has some of these fields.
---@param sample table
---@return table
function logging.record(sample)
  return {
    place = utf8.repair(sample.place),
    prompt = sample.prompt,
    completion = sample.text,
    tokens = sample.tokens,
    finish = sample.finish,
    reward = sample.reward or json.null,
    rewards = sample.rewards and with_nulls(sample.rewards),
    failure = sample.failure,
    extra = sample.extra,
    advantage = sample.advantage,
    turns = sample.turns,
    sequences = sample.sequences,
    staleness = sample.staleness,
    discarded = sample.discarded,
    timesteps = sample.timesteps,
  }
end

--- Appends samples to samples.jsonl.
---@param run rille.Run
---@param samples table[]
---@param is_evaluation? boolean
function logging.samples(run, samples, is_evaluation)
  local records = {}
  for i, sample in ipairs(samples) do
    records[i] = logging.record(sample)
    records[i].evaluation = is_evaluation
  end
  run:log_samples(records)
end

--- Metrics under the names that an evaluation gives them.
---@param metrics table<string, number>
---@return table<string, number>
function logging.held_out(metrics)
  local line = {}
  for name, value in pairs(metrics) do
    line["eval_" .. name] = value
  end
  return line
end

--- Logs an evaluation's samples and its line of metrics, and gives the means as the terminal shows them.
---@param run rille.Run
---@param samples table[]
---@param summary table<string, number> of the samples
---@param figures table<string, number>[] more to log, as their means
---@param save_model? fun(folder: string) for best/
---@param sums? table<string, number> of a recipe's loss on the samples
---@return string
function logging.evaluation(run, samples, summary, figures, save_model, sums)
  local line, logged = logging.held_out(sums or {}), groups.logged_metrics(samples)
  for key, value in pairs(summary) do
    if EVALUATED[key:match("^[^/]*")] or logged[key] then
      line["eval_" .. key] = value
    end
  end
  local shown = { sums and ("loss %.4f"):format(sums.loss) }
  if summary.reward then
    table.insert(shown, "reward " .. mean_text("%.3f", summary.reward, summary.unscored))
  end
  if (summary.reward_failures or 0) > 0 then
    table.insert(shown, ("reward failures %d"):format(summary.reward_failures))
  end
  for _, name in ipairs(json.keys(figures[1])) do
    local total = tables.sum(tables.pluck(figures, name))
    line["eval_" .. name] = total / #figures
    table.insert(shown, ("%s %.3f"):format(name, total / #figures))
  end
  logging.samples(run, samples, true)
  run:log_evaluation(line, save_model, #samples)
  return table.concat(shown, "  ")
end

return logging
