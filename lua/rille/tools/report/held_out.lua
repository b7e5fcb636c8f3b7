--- A run's evaluations in its report: the best step, and the same rows' answers before and after.
local best = require("rille.train.run.best")
local cells = require("rille.tools.report.cells")
local html = require("rille.tools.report.html")
local json = require("rille.base.json")
local logs = require("rille.tools.report.logs")
local mean_text = require("rille.train.run.mean_text")
local outputs = require("rille.train.run.outputs")
local tables = require("rille.base.tables")

local held_out = {}

local element = html.element

local PAIRS_SHOWN = 4

---@class rille.BestStep
---@field metric string
---@field step number
---@field score number
---@field shown string the metric with its score
---@field since number the first step that was scored in the same way

--- As a run would have chosen best/, for a folder that lacks it.
---@param run rille.RunLogs
---@return rille.OutputRecord?
local function best_in_logs(run)
  local metric = run.series.eval_reward and "eval_reward" or "eval_loss"
  local series, held = run.series[metric], nil
  if not series then
    return nil
  end
  local samples = #logs.evaluation(run, series.steps[1])
  for i, score in ipairs(series.values) do
    local step = series.steps[i]
    local new = { metric = metric, step = step, score = score, unscored = logs.unscored(run, metric, step, step) or 0 }
    if score == score and (not held or best.is_better(new, held, metric == "eval_loss" and -1 or 1, samples)) then
      held = new
    end
  end
  return held
end

--- The evaluation that best/ is of, or would be; nil if the run has none.
---@param run rille.RunLogs
---@return rille.BestStep?
function held_out.best(run)
  local record = outputs.record(run.path .. "/best")
  local held = type(record.score) == "number" and type(record.step) == "number" and record or best_in_logs(run)
  return held
    and {
      metric = held.metric,
      step = held.step,
      score = held.score,
      shown = ("%s %s"):format(held.metric, mean_text("%.4g", held.score, held.unscored)),
      since = tonumber(held.since) or 0,
    }
end

--- The first evaluation that compares with the last, the best if it lies between them, and the last.
---@param run rille.RunLogs
---@return number[]
local function steps_to_compare(run)
  local evaluated, steps = run.best and run.series.eval_reward and run.series.eval_reward.steps or {}, {}
  for i, step in ipairs(evaluated) do
    if step >= run.best.since and (not steps[1] or step == run.best.step or i == #evaluated) then
      table.insert(steps, step)
    end
  end
  return steps
end

--- For each row that all these steps have answered, its samples in their order.
---@param run rille.RunLogs
---@param steps number[]
---@return table[][]
local function matched_rows(run, steps)
  local by_key, rows = {}, {}
  for i, step in ipairs(steps) do
    for _, sample in ipairs(logs.evaluation(run, step)) do
      local key = json.encode({ sample.place or "", sample.prompt or "" })
      by_key[key] = by_key[key] or {}
      if sample.completion and #by_key[key] == i - 1 then
        table.insert(by_key[key], sample)
        if i == #steps then
          table.insert(rows, by_key[key])
        end
      end
    end
  end
  return rows
end

--- From the first step to the last; nil if either has no reward.
---@param row table[]
---@return number?
local function gain_of(row)
  local before, after = row[1].reward, row[#row].reward
  return type(before) == "number" and type(after) == "number" and after - before or nil
end

--- The rows that got better, got worse, or stayed, with the largest changes first.
---@param rows table[][]
---@return table<string, table[][]>
local function by_change(rows)
  local kinds, position = { better = {}, worse = {}, same = {}, unscored = {} }, {}
  for i, row in ipairs(rows) do
    local gain = gain_of(row)
    table.insert(kinds[not gain and "unscored" or gain > 0 and "better" or gain < 0 and "worse" or "same"], row)
    position[row] = i
  end
  for _, list in pairs(kinds) do
    table.sort(list, function(a, b)
      local first, second = math.abs(gain_of(a) or 0), math.abs(gain_of(b) or 0)
      return first > second or first == second and position[a] < position[b]
    end)
  end
  return kinds
end

---@param title string
---@param rows table[][]
---@param headings string[]
---@return rille.Content
local function section(title, rows, headings)
  local lines = {}
  for i = 1, math.min(#rows, PAIRS_SHOWN) do
    lines[i] = { { cells.text(rows[i][1].prompt, true), element("p", { rows[i][1].place or "", class = "note" }) } }
    for _, sample in ipairs(rows[i]) do
      local reward = element("div", { "reward ", cells.reward(sample), class = "note" })
      table.insert(lines[i], { cells.completion(sample), reward })
    end
  end
  return lines[1] ~= nil
    and { element("h3", { ("%s (%d of %d)"):format(title, #lines, #rows) }), html.table(headings, lines) }
end

--- Held-out answers from the first evaluation and the last, side by side.
---@param run rille.RunLogs
---@return rille.Content
function held_out.pairs(run)
  local steps = steps_to_compare(run)
  local rows = steps[2] and matched_rows(run, steps) or {}
  if not rows[1] then
    return false
  end
  local kinds = by_change(rows)
  local headings = tables.extend(
    { "Prompt" },
    tables.map(steps, function(step)
      return ("Step %.0f%s"):format(step, step == run.best.step and " (the best)" or "")
    end)
  )
  local counts = "From step %.0f to step %.0f, of %d held-out rows %d got better, %d got worse and %d stayed."
  counts = counts:format(steps[1], steps[#steps], #rows, #kinds.better, #kinds.worse, #kinds.same)
  return element("div", {
    class = "pairs",
    element(
      "p",
      { counts, kinds.unscored[1] ~= nil and (" %d lack a score at one of the two."):format(#kinds.unscored) }
    ),
    section("Better", kinds.better, headings),
    section("Worse", kinds.worse, headings),
    section("The same reward", kinds.same, headings),
  })
end

return held_out
