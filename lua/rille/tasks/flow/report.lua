--- What a flow run logs and shows: its steps, its warnings, and its evaluations with their grids.
local ScoreWatch = require("rille.train.score_watch")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local groups = require("rille.train.groups")
local image = require("rille.formats.image")
local json = require("rille.base.json")
local logging = require("rille.train.logging")
local sampler = require("rille.tasks.flow.sampler")
local scope = require("rille.tensor.scope")
local streams = require("rille.tasks.flow.streams")
local tables = require("rille.base.tables")
local tensors = require("rille.tensor")
local terminal = require("rille.base.terminal")
local warnings = require("rille.train.warnings")

--- What an image model's run logs and shows.
---@class rille.FlowReport
---@field package run rille.Run
---@field package job rille.FlowJob
---@field package watch rille.ScoreWatch
---@field package optimizer? rille.AdamW
local Report = {}
Report.__index = Report

--- A grid's most rows and columns, and its pictures' longest side.
local GRID, TILE = 10, 256
--- How many of the training prompts are evaluated where none are held out.
local USUAL_PROMPTS = 4

--- Makes the report through which a recipe logs its steps and evaluates. It fails a run in which nothing is scored.
---@param run rille.Run
---@param job rille.FlowJob
---@param optimizer? rille.AdamW whose average of the weights is evaluated, if it keeps one
---@return rille.FlowReport
function Report.new(run, job, optimizer)
  return setmetatable({ run = run, job = job, optimizer = optimizer, watch = ScoreWatch.new(run, job) }, Report)
end

--- Logs a step's samples, and its metrics: their summary, and those given.
---@param rollout rille.FlowRollout
---@param extra table<string, any>
function Report:step(rollout, extra)
  self.run:phase(nil)
  local metrics = tables.overlay(groups.reward_summary(rollout.groups), extra)
  warnings.of_step(self.run, rollout.samples, metrics, "a larger --group-size or a higher --eta")
  logging.samples(self.run, rollout.samples)
  self.run:log(metrics)
  self.watch:after_step(rollout.samples, #rollout.groups)
end

--- The root mean square difference between two of the pictures, over all pairs and pixels, where white is 1.
---@param pictures rille.Tensor u8 [count, ...]
---@return number
function Report.diversity(pictures)
  return scope(function()
    return math.sqrt(2 * (pictures / 255):var(1):mean():item())
  end)
end

---@param picture rille.Tensor
---@return rille.Tensor
local function tile_of(picture)
  local height, width = picture:size(1), picture:size(2)
  local shrink = math.max(height, width) / TILE
  return shrink > 1 and image.resize(picture, math.ceil(height / shrink), math.ceil(width / shrink)) or picture:clone()
end

--- Draws and scores one prompt's pictures, by the ODE and from the same noise at every evaluation.
---@param job rille.FlowJob
---@param prompts rille.FlowPrompts
---@param position integer
---@param number integer among the prompts that are evaluated
---@return { samples: rille.FlowSample[], figures: table<string, number>, tiles: rille.Tensor[] }
local function evaluate_prompt(job, prompts, position, number)
  local count, samples, pictures = job.options.eval_samples, {}, {}
  for i = 1, count do
    samples[i] = prompts:get(position)
    samples[i].stream = streams.of_noise(0, (number - 1) * count + i)
    samples[i].first_stream = samples[i].stream
  end
  sampler.draw(job, samples, job.embeddings:of_samples(samples, job.model))
  job:score(prompts, samples)
  local result = { samples = samples, figures = {}, tiles = {} }
  for i, sample in ipairs(samples) do
    pictures[i], result.tiles[i] = sample.picture, math.max(i, number) <= GRID and tile_of(sample.picture) or nil
  end
  result.figures.diversity = count > 1 and Report.diversity(tensors.stack(pictures)) or nil
  for _, name in ipairs(json.keys(job.measures)) do
    result.figures[name] = tensors.tensor(job.measures[name](samples), { device = "cpu" }):mean():item()
  end
  sampler.drop_pictures(samples)
  for _, sample in ipairs(samples) do
    sample.row = nil -- the result goes to every rank, and none needs it
  end
  return result
end

--- The results of evenly spread prompts, which the ranks share out.
---@param job rille.FlowJob
---@return table[]
local function evaluate(job)
  local prompts, layout, results = job.held_out or job.prompts, job.layout, {}
  local positions = tables.spread(prompts:count(), job.options.eval_size or job.held_out and math.huge or USUAL_PROMPTS)
  local count = #positions
  if count * job.options.eval_samples > streams.SAMPLES then
    errors.usage("an evaluation may have %d pictures; lower --eval-size or --eval-samples", streams.SAMPLES)
  end
  local parts = job:on_every_rank(function()
    local own = {}
    for number = layout.rank + 1, count, layout.size do
      terminal.status("evaluating: %d of %d prompts done", number - 1, count)
      own[number] = scope(evaluate_prompt, job, prompts, positions[number], number)
    end
    return own
  end)
  for number = 1, count do
    results[number] = parts[(number - 1) % layout.size + 1][number]
  end
  return results
end

---@param self rille.FlowReport
---@param results table[]
---@return string path
local function save_grid(self, results)
  local name, rows = ("/grids/step-%d.png"):format(self.run.step), {}
  for i = 1, math.min(GRID, #results) do
    rows[i] = results[i].tiles
  end
  self.job.layout:on_first_rank(function()
    fs.make_folder(self.run._path .. "/grids")
    image.save(self.run._path .. name, image.grid(rows))
  end)
  return self.run.options.out .. name
end

---@param self rille.FlowReport
---@param fn function
---@param ... any
---@return any
local function with_average(self, fn, ...)
  if self.optimizer then
    return self.optimizer:with_average(fn, ...)
  end
  return fn(...)
end

---@param self rille.FlowReport
local function evaluate_and_log(self)
  local run = self.run
  run:phase("evaluation")
  local results = run:protect_evaluation(with_average, self, evaluate, self.job)
  run:phase(nil)
  local summary, figures = groups.reward_summary(results), {}
  for i, result in ipairs(results) do
    figures[i] = result.figures
  end
  local samples = groups.samples(results)
  local shown = logging.evaluation(run, samples, summary, figures, function(folder)
    with_average(self, self.job.save, self.job, folder)
  end)
  terminal.print("step %d  evaluation: %s  %s", run.step, shown, save_grid(self, results))
  self.watch:after_evaluation(samples)
end

--- Evaluates, if an evaluation is due.
function Report:evaluate_if_due()
  if self.run:evaluation_due() then
    scope(evaluate_and_log, self)
  end
end

return Report
