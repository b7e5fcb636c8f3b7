--- What a flow run logs and shows: its steps, its warnings, and its evaluations with their grids.
local ScoreWatch = require("rille.train.score_watch")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local groups = require("rille.train.groups")
local image = require("rille.formats.image")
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

--- A grid's most rows and columns, and its images' longest side.
local GRID, TILE = 10, 256
--- How many of the training prompts are evaluated where none are held out.
local USUAL_PROMPTS = 4

--- Makes the report through which a recipe logs its steps and evaluates. It fails a run in which nothing is scored.
---@param run rille.Run
---@param job rille.FlowJob
---@param optimizer? rille.AdamW whose EMA of the weights is evaluated, if it keeps one
---@return rille.FlowReport
function Report.new(run, job, optimizer)
  return setmetatable({ run = run, job = job, optimizer = optimizer, watch = ScoreWatch.new(run, job) }, Report)
end

--- Logs a step's samples, and its metrics: their summary, what `rollout:update` measured, and those given.
---@param rollout rille.FlowRollout
---@param extra? table<string, any>
function Report:step(rollout, extra)
  local measured = tables.overlay(rollout:_metrics(), extra)
  self.run:phase(nil)
  local metrics = tables.overlay(groups.reward_summary(rollout.groups), measured)
  warnings.of_step(self.run, rollout.samples, metrics, "a larger --group-size or a higher --eta")
  logging.samples(self.run, rollout.samples)
  self.run:log(metrics)
  self.watch:after_step(rollout.samples, #rollout.groups)
end

--- The root mean square difference between two of the images, over all pairs and pixels, where white is 1.
---@param images rille.Tensor u8 [count, ...]
---@return number
local function diversity(images)
  return scope(function()
    return math.sqrt(2 * (images / 255):var(1):mean():item())
  end)
end

---@param pixels rille.Tensor
---@return rille.Tensor
local function tile_of(pixels)
  local height, width = pixels:size(1), pixels:size(2)
  local shrink = math.max(height, width) / TILE
  return shrink > 1 and image.resize(pixels, math.ceil(height / shrink), math.ceil(width / shrink)) or pixels:clone()
end

--- Draws and scores one prompt's images, by the ODE and from the same noise at every evaluation.
---@param job rille.FlowJob
---@param prompts rille.FlowPrompts
---@param position integer
---@param number integer among the prompts that are evaluated
---@return { samples: rille.FlowSample[], figures: table<string, number>, tiles: rille.Tensor[] }
local function evaluate_prompt(job, prompts, position, number)
  local count, samples, images = job.options.eval_samples, {}, {}
  for i = 1, count do
    samples[i] = prompts:get(position)
    samples[i].stream = streams.of_noise(0, (number - 1) * count + i)
    samples[i].first_stream = samples[i].stream
  end
  sampler.draw(job, samples, job.embeddings:of_samples(samples, job.model))
  job:score(prompts, samples)
  local result = { samples = samples, figures = {}, tiles = {} }
  for i, sample in ipairs(samples) do
    images[i] = sample.picture
    if i <= GRID and number <= GRID then
      result.tiles[i] = tile_of(sample.picture)
    end
  end
  if count > 1 then
    result.figures.diversity = diversity(tensors.stack(images))
  end
  for name, measure in pairs(job.files.measures or {}) do
    result.figures[name] = tensors.tensor(measure(samples), { device = "cpu" }):mean():item()
  end
  sampler.drop_images(samples)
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
  local most = job.options.eval_size or job.held_out and math.huge or USUAL_PROMPTS
  local positions = tables.evenly_spaced(prompts:count(), most)
  local count = #positions
  if count * job.options.eval_samples > streams.SAMPLES then
    errors.usage("an evaluation may have %d images; lower --eval-size or --eval-samples", streams.SAMPLES)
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
  local name = ("/grids/step-%d.png"):format(self.run.step)
  local rows = table.move(tables.pluck(results, "tiles"), 1, GRID, 1, {})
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
local function with_ema(self, fn, ...)
  if self.optimizer then
    return self.optimizer:with_average(fn, ...)
  end
  return fn(...)
end

---@param self rille.FlowReport
local function evaluate_and_log(self)
  local run = self.run
  run:phase("evaluation")
  local results = run:protect_evaluation(with_ema, self, evaluate, self.job)
  run:phase(nil)
  local summary, figures = groups.reward_summary(results), tables.pluck(results, "figures")
  local samples = groups.samples(results)
  local shown = logging.evaluation(run, samples, summary, figures, function(folder)
    with_ema(self, self.job.save, self.job, folder)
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
