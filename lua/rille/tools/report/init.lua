--- `rille report`: one page about one or more runs, which needs no other file and holds no script.
local STYLE = require("rille.tools.report.style")
local address = require("rille.base.http.address")
local best = require("rille.train.run.best")
local chart = require("rille.tools.report.chart")
local diagnose = require("rille.tools.report.diagnosis")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local held_out = require("rille.tools.report.held_out")
local html = require("rille.tools.report.html")
local json = require("rille.base.json")
local logs = require("rille.tools.report.logs")
local mean_text = require("rille.train.run.mean_text")
local samples = require("rille.tools.report.samples")
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")

local report = {}

local element = html.element

local USAGE = "rille report RUN... writes report.html in the first of these run folders"
local COLOURS = 7

--- The metrics that come first, after the rewards.
-- stylua: ignore
local FOREMOST = {
  "eval_judged", "eval_diversity", "episode_return", "eval_loss", "eval_accuracy", "accuracy", "margin",
  "token_accuracy", "eval_kl",
  "completion_length", "cut_off", "entropy", "kl", "equal_groups", "grad_norm",
}

local HEAD = html.trusted(table.concat({
  '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">',
  [[<meta http-equiv="Content-Security-Policy"]],
  [[  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">]],
  "<style>" .. STYLE .. "</style>",
}, "\n"))

---@param number integer of a run
---@return string
local function class_of(number)
  return ("run%d%s"):format((number - 1) % COLOURS, number > COLOURS and " dashed" or "")
end

---@param runs rille.RunLogs[]
---@param number integer
---@return rille.Content
local function name_of(runs, number)
  return { element("span", { number > COLOURS and "┅ " or "━ ", class = class_of(number) }), runs[number].path }
end

--- An option's value. Of an address only the host is shown, since reports get passed around.
---@param value any
---@return string
local function shown(value)
  local text = value ~= nil and value ~= json.null and address.hide_secrets(json.encode(value)) or ""
  return text:match('^"([^\\]*)"$') or text
end

--- The foremost metric that the run has, from its first value to its last.
---@param run rille.RunLogs
---@return string
local function outcome_of(run)
  for _, name in ipairs({ "eval_reward", "eval_loss", "reward", "episode_return", "loss" }) do
    local series = run.series[name] or { steps = {}, values = {} }
    local is_reward = logs.unscored(run, name, 0, 0) ~= nil
    local known = {}
    for i, value in ipairs(series.values) do
      if value == value or is_reward then -- that nothing was scored is an outcome too
        table.insert(known, i)
      end
    end
    local function text_of(i)
      return mean_text("%.4g", series.values[i], logs.unscored(run, name, series.steps[i], series.steps[i]))
    end
    if known[1] then
      return ("%s %s → %s"):format(name, text_of(known[1]), text_of(known[#known]))
    end
  end
  return ""
end

---@param runs rille.RunLogs[]
---@return rille.Content
local function overview(runs)
  local rows, warnings = {}, {}
  for i, run in ipairs(runs) do
    local times = run.series.time_step
    local seconds = times and logs.mean(times, 1, #times.values) * #times.values or 0
    local progress = ("%.0f of %s"):format(run.step, shown(run.config.steps))
    rows[i] = { name_of(runs, i), shown(run.config.recipe), progress, terminal.duration(seconds), outcome_of(run) }
    table.insert(rows[i], run.best and ("%.0f: %s"):format(run.best.step, run.best.shown) or "")
    local best_line = best.describe(run.path)
    if best_line then
      table.insert(warnings, element("p", { best_line, "." }))
    end
    for _, warning in ipairs(diagnose(run)) do
      warnings[#warnings + 1] =
        element("p", { runs[2] ~= nil and { name_of(runs, i), ": " }, warning, class = "warning" })
    end
  end
  return { html.table({ "Run", "Recipe", "Steps", "Time in steps", "First and last", "Best step" }, rows), warnings }
end

--- The loss of an on-policy step says little, so it comes first only where there is no reward. A lone reward's own
--- curve repeats the sum's.
---@param names table<string, boolean> of all metrics
---@return string[]
local function foremost_of(names)
  if not (names.reward or names.episode_return) then
    return tables.extend({ "loss", "eval_reward" }, FOREMOST)
  end
  local foremost, own, count = { "eval_reward", "reward" }, {}, 0
  for _, name in ipairs(json.keys(names)) do
    if name:find("^reward/") then
      count = count + 1
      tables.extend(own, { "eval_" .. name, name })
    end
  end
  if count > 1 then
    tables.extend(foremost, own)
  end
  return tables.extend(foremost, FOREMOST)
end

---@param runs rille.RunLogs[]
---@return rille.Content
local function curves(runs)
  local names, first = {}, { class = "figures" }
  for _, run in ipairs(runs) do
    tables.overlay(names, run.series)
  end
  for _, name in ipairs(foremost_of(names)) do
    if names[name] then
      table.insert(first, chart(name, runs, class_of))
      names[name] = nil
    end
  end
  local others = tables.extend({ class = "figures" }, tables.map(json.keys(names), chart, runs, class_of))
  local rest = others[1] ~= nil
    and element("details", { element("summary", { "The other metrics" }), element("div", others) })
  return { element("h2", { "Metrics by step" }), element("div", first), rest }
end

--- With several runs, the options in which they differ stand open.
---@param runs rille.RunLogs[]
---@return rille.Content
local function options(runs)
  local headings = { "Option" } ---@type rille.Content[]
  local listed = { out = true, file_bytes = true, _inputs = true, _folder = true, _own_threads = true, _sized = true }
  local all, different = {}, {}
  for i, run in ipairs(runs) do
    headings[i + 1] = name_of(runs, i)
    for _, key in ipairs(json.keys(run.config)) do
      if not listed[key] then
        listed[key] = true
        local row, differs = { key }, false
        for _, other in ipairs(runs) do
          table.insert(row, element("div", { shown(other.config[key]), class = "text" }))
          differs = differs or shown(other.config[key]) ~= shown(run.config[key])
        end
        table.insert(all, row)
        if differs then
          table.insert(different, row)
        end
      end
    end
  end
  return {
    element("h2", { "Options" }),
    different[1] ~= nil and html.table(headings, different),
    element("details", { element("summary", { "All of them" }), html.table(headings, all) }),
  }
end

---@param runs rille.RunLogs[]
---@return string
local function page(runs)
  local title = runs[2] and ("%d runs"):format(#runs) or runs[1].path
  local body = { element("h1", { title }), overview(runs), curves(runs) }
  for i, run in ipairs(runs) do
    for _, section in ipairs({ { "Before and after", held_out.pairs(run) }, { "Samples", samples(run) } }) do
      body[#body + 1] = html.source(section[2]) ~= ""
        and { element("h2", { section[1], runs[2] ~= nil and { " of ", name_of(runs, i) } }), section[2] }
    end
  end
  body[#body + 1] = options(runs)
  local head = element("head", { HEAD, element("title", { title }) })
  return "<!DOCTYPE html>\n" .. html.source(element("html", { head, element("body", body), lang = "en" })) .. "\n"
end

---@param arguments string[]
function report.run(arguments)
  local runs = {}
  for _, argument in ipairs(arguments) do
    if argument == "--help" or argument == "-h" then
      errors.finished("Usage: " .. USAGE)
    elseif argument:sub(1, 1) == "-" then
      errors.usage('report has no option "%s"; %s', argument, USAGE)
    elseif arguments[2] and fs.kind(argument) == "directory" and not fs.list(argument)[1] then
      terminal.say("note: %s is empty, as a run that fails before its first step leaves it", argument)
    else
      runs[#runs + 1] = logs.read((argument:gsub("(.)/+$", "%1")))
      runs[#runs].best = held_out.best(runs[#runs])
    end
  end
  if not runs[1] then
    errors.usage("report needs a run folder: %s", USAGE)
  end
  fs.write(runs[1].path .. "/report.html", page(runs))
  for _, run in ipairs(runs) do
    for _, warning in ipairs(diagnose(run)) do
      terminal.say("warning: %s: %s", run.path, warning)
    end
  end
  terminal.print("Wrote %s/report.html", runs[1].path)
end

return report
