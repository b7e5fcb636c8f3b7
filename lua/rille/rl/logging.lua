--- What the reports of language models and of image models log alike.
local json = require("rille.json")
local utf8 = require("rille.utf8")

local logging = {}

--- Appends samples to samples.jsonl. Each kind of sample has some of these fields.
---@param run rille.Run
---@param samples table[]
---@param is_evaluation? boolean
function logging.samples(run, samples, is_evaluation)
  local records = {}
  for i, sample in ipairs(samples) do
    records[i] = {
      evaluation = is_evaluation,
      place = utf8.repair(sample.place),
      prompt = sample.prompt,
      completion = sample.text,
      tokens = sample.tokens,
      finish = sample.finish,
      reward = sample.reward or json.null,
      failure = sample.failure,
      advantage = sample.advantage,
      turns = sample.turns,
      staleness = sample.staleness,
      discarded = sample.discarded,
      timesteps = sample.timesteps,
    }
  end
  run:log_samples(records)
end

--- Logs an evaluation's samples and its line of metrics, and gives the means as the terminal shows them.
---@param run rille.Run
---@param samples table[]
---@param summary table<string, number> of the samples
---@param figures table<string, number>[] more to log, as their means
---@return string
function logging.evaluation(run, samples, summary, figures)
  local line, shown = {}, ""
  for _, key in ipairs({ "reward", "completion_length", "cut_off", "unscored", "reward_failures" }) do
    line["eval_" .. key] = summary[key]
  end
  for _, name in ipairs(json.keys(figures[1])) do
    local total = 0
    for _, each in ipairs(figures) do
      total = total + each[name]
    end
    line["eval_" .. name], shown = total / #figures, ("%s  %s %.3f"):format(shown, name, total / #figures)
  end
  logging.samples(run, samples, true)
  run:log_evaluation(line)
  return shown
end

return logging
