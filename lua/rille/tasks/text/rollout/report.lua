--- What a language-model run logs and shows: its steps, its warnings and its evaluations.
local ScoreWatch = require("rille.train.score_watch")
local check = require("rille.base.check")
local default_task = require("rille.tasks.text.data.default_task")
local groups = require("rille.train.groups")
local logging = require("rille.train.logging")
local mean_text = require("rille.train.run.mean_text")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")
local warnings = require("rille.train.warnings")

--- What a language-model run logs and shows.
---@class rille.Report
---@field package run rille.Run
---@field package job rille.Job
---@field package trains boolean
---@field package watch? rille.ScoreWatch unless the job needs no reward
---@field package first? rille.Evaluation
---@field package last? rille.Evaluation
local Report = {}
Report.__index = Report

---@alias rille.Evaluation { step: integer, reward: string?, examples: rille.ScoredSample[] }

local EXAMPLES_SHOWN, PROMPTS_AT_ONCE = 6, 256

---@param job rille.Job
---@param prompts rille.Prompts
---@return boolean
local function are_scored(job, prompts)
  return assert(job._rewards):are_scored(prompts.rows)
end

--- Makes the report through which a recipe logs its steps and evaluates. It fails a run in which nothing is scored.
---@param run rille.Run
---@param job rille.Job
---@param options? { trains: boolean? } a recipe that only samples sets it false, and is never stopped early
---@return rille.Report
function Report.new(run, job, options)
  local only_samples = check.options(options, { "trains" }, "report").trains == false
  local watch = are_scored(job, job.prompts) and ScoreWatch.new(run, job, only_samples) or nil
  return setmetatable({ run = run, job = job, trains = not only_samples, watch = watch }, Report)
end

---@param sample rille.Sample
---@return boolean?
local function has_run_out(sample)
  return sample.has_run_out
end

---@param run rille.Run
---@param list rille.Group[]
---@param metrics table<string, any>
local function warn(run, list, metrics)
  local options = run.options
  local has_own_limit = options.episode and not tables.any(groups.samples(list), has_run_out)
  if metrics.cut_off >= 0.9 and not (options.ignore_eos or has_own_limit) then
    local text = "%severy completion was cut off at %d tokens; raise --max-new-tokens, add --stop, or ask for less"
    run:warn(text:format(metrics.cut_off < 1 and "nearly " or "", options.max_new_tokens), "cut off")
  end
  if metrics.unscored then
    warnings.of_step(run, groups.samples(list), metrics, "a larger --group-size or a higher --temperature")
  end
end

--- The groups with those that dynamic sampling threw away, without which the reward would hardly seem to move.
---@param kept rille.Group[]
---@return rille.Group[]
local function with_discarded(kept)
  local list = {}
  for _, group in ipairs(kept) do
    for _, discarded in ipairs(group.discarded or {}) do
      list[#list + 1] = discarded
      for _, sample in ipairs(discarded.samples) do
        sample.discarded = true
      end
    end
    list[#list + 1] = group
  end
  return list
end

--- Adds the metrics of episodes and of asynchronous runs, if the samples come from those.
---@param metrics table<string, any>
---@param samples rille.ScoredSample[]
local function add_turns_and_staleness(metrics, samples)
  local turns, staleness, stale_samples = 0, 0, 0
  for _, sample in ipairs(samples) do
    for _, turn in ipairs(sample.turns or {}) do
      if turn.role == "assistant" then
        turns = turns + 1
      end
    end
    if sample.staleness then
      staleness = staleness + sample.staleness
      stale_samples = stale_samples + 1
      metrics.staleness_max = math.max(metrics.staleness_max or 0, sample.staleness)
    end
  end
  metrics.turns = turns > 0 and turns / #samples or nil
  metrics.staleness = stale_samples > 0 and staleness / stale_samples or nil
end

--- Logs a step's samples, and its metrics: their summary, and those given.
---@param kept rille.Group[] the step's groups
---@param extra? table<string, any> more metrics
---@return table<string, any> metrics
function Report:step(kept, extra)
  self.run:phase(nil)
  local list = with_discarded(kept)
  local metrics = self.watch and groups.summary(list) or groups.token_summary(list)
  metrics.discarded_groups = self.run.options.dynamic_sampling and #list - #kept or nil
  add_turns_and_staleness(metrics, groups.samples(list))
  tables.overlay(metrics, extra)
  warn(self.run, list, metrics)
  if (self.run.options.keep_activations or 0) > 0 and self.job.engine.activations.overflowed then
    self.run:warn("the rollout has more tokens than --keep-activations, so it saves little or no time", "activations")
  end
  logging.samples(self.run, groups.samples(list))
  self.run:log(metrics)
  if self.watch then
    self.watch:after_step(groups.samples(list), #kept)
  end
  return metrics
end

--- Greedy answers to the held-out prompts, scored.
---@param job rille.Job
---@return rille.Group[]
local function answer_held_out(job)
  local prompts, list = assert(job.held_out), {}
  local positions = tables.evenly_spaced(prompts:count(), job.options.eval_size)
  for _, part in ipairs(tables.parts(positions, PROMPTS_AT_ONCE * job.layout.size)) do
    terminal.status("evaluating: %d of %d prompts done", #list, #positions)
    tables.extend(list, job:roll_out(prompts:at(part), { n = 1, temperature = 0 }))
  end
  return list
end

--- Evaluates, if there are held-out prompts and an evaluation is due.
---@param measure? fun(groups: rille.Group[]): table<string, number> gives a `loss` on the answers, and more to log
---@return table<string, number>? summary of its samples, as `rl.summary` gives it
function Report:evaluate_if_due(measure)
  if not (self.job.held_out and self.run:evaluation_due()) then
    return
  end
  self.run:phase("evaluation")
  local list = self.run:protect_evaluation(answer_held_out, self.job)
  local sums = measure and measure(list)
  self.run:phase(nil)
  local samples = groups.samples(list)
  local summary = are_scored(self.job, self.job.held_out) and groups.summary(list) or groups.token_summary(list)
  local is_default_task = not (self.job.options.data or self.job.options.eval_data)
  local figures = {}
  for i, sample in ipairs(samples) do
    figures[i] = is_default_task and { lenient = default_task.lenient(sample) } or {}
  end
  local function save_model(folder)
    self.job:save(folder)
  end
  local shown = logging.evaluation(self.run, samples, summary, figures, self.trains and save_model or nil, sums)
  local text = "step %d  held-out %s  length %.1f  cut off %.0f%%"
  terminal.print(text, self.run.step, shown, summary.completion_length, 100 * summary.cut_off)
  if self.watch then
    self.watch:after_evaluation(samples)
  end

  local examples = {}
  for i, position in ipairs(tables.evenly_spaced(#samples, EXAMPLES_SHOWN)) do
    examples[i] = samples[position]
  end
  local reward = summary.reward and mean_text("%.3f", summary.reward, summary.unscored)
  self.last = { step = self.run.step, reward = reward, examples = examples }
  self.first = self.first or self.last
  return summary
end

---@param label string
---@param sample rille.ScoredSample
---@param is_scored boolean
local function show_answer(label, sample, is_scored)
  local reward = sample.reward and ("%.3g"):format(sample.reward) or "none"
  terminal.print(
    "  %-7s %s%s",
    label,
    terminal.quoted(sample.text, 80),
    is_scored and (" (reward %s)"):format(reward) or ""
  )
end

--- Shows some held-out answers from the first evaluation and the last, side by side.
function Report:show_before_and_after()
  local first, last = self.first, self.last
  if not (first and last) or first == last then
    return
  end
  for i, sample in ipairs(last.examples) do
    terminal.print("\n%s", terminal.quoted(sample.prompt, 200))
    show_answer("before", first.examples[i], last.reward ~= nil)
    show_answer("after", sample, last.reward ~= nil)
  end
  if last.reward then
    local text = "\nHeld-out reward: %s at step %d, %s at step %d"
    terminal.print(text, first.reward, first.step, last.reward, last.step)
  end
end

return Report
