--- One metric of several runs as an SVG chart.
local check = require("rille.base.check")
local html = require("rille.tools.report.html")
local logs = require("rille.tools.report.logs")
local mean_text = require("rille.train.run.mean_text")
local tables = require("rille.base.tables")

local element = html.element

local WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 380, 210, 52, 14, 10, 24
--- A longer curve is drawn as the means of this many stretches. A shorter one than the second has its points marked.
local MOST_POINTS, MOST_MARKED = 150, 30

---@param run rille.RunLogs
---@param name string
---@return { x: number, y: number, unscored: number? }[]
local function points_of(run, name)
  local series = run.series[name]
  local points, each = {}, math.ceil(#series.values / MOST_POINTS)
  for first = 1, #series.values, math.max(each, 1) do
    local last = math.min(first + each - 1, #series.values)
    local y = logs.mean(series, first, last)
    if check.is_finite(y) then
      local from, to = series.steps[first], series.steps[last]
      table.insert(points, { x = (from + to) / 2, y = y, unscored = logs.unscored(run, name, from, to) })
    end
  end
  return points
end

--- Under a chart of mean rewards, how many samples each run's curve leaves out.
---@param name string
---@param runs rille.RunLogs[]
---@param class_of fun(run: integer): string
---@return rille.Content
local function unscored_note(name, runs, class_of)
  local counts = {}
  for i, run in ipairs(runs) do
    local count = logs.unscored(run, name, 0, math.huge)
    if count then
      table.insert(counts, element("span", { ("%.0f unscored"):format(count), class = class_of(i), title = run.path }))
    end
  end
  return counts[1] ~= nil and element("p", { "In all: ", counts, class = "note" })
end

--- Round numbers that span a range, and a function from a value to its share of their span.
---@param low number
---@param high number
---@param least_gap number
---@return number[]
---@return fun(value: number): number
local function axis(low, high, least_gap)
  local size = math.max(math.abs(low), math.abs(high))
  if high - low <= 1e-4 * size then
    local margin = math.max(size > 0 and size / 10 or 1, least_gap)
    low, high = low - (low == 0 and 0 or margin), high + margin
  end
  local rough = high / 5 - low / 5
  local power = 10 ^ math.floor(math.log10(rough))
  local gap =
    math.max(least_gap, power * (rough <= power and 1 or rough <= 2 * power and 2 or rough <= 5 * power and 5 or 10))
  local first, last, ticks = math.floor(low / gap), math.ceil(high / gap), {}
  for i = first, last do
    ticks[#ticks + 1] = i * gap + 0
  end
  return ticks, function(value)
    return (value / gap - first) / (last - first)
  end
end

---@param name string
---@param runs rille.RunLogs[]
---@param class_of fun(run: integer): string that gives each its colour
---@return rille.Markup|false figure false if no run has a finite value
return function(name, runs, class_of)
  local curves, bounds = {}, { x = { math.huge, -math.huge }, y = { math.huge, -math.huge } }
  for i, run in ipairs(runs) do
    curves[i] = run.series[name] and points_of(run, name) or {}
    local best = run.best and run.best.metric == name and { x = run.best.step, y = run.best.score } or nil
    for _, point in ipairs(tables.extend({ best }, curves[i])) do
      for key, range in pairs(bounds) do
        range[1], range[2] = math.min(range[1], point[key]), math.max(range[2], point[key])
      end
    end
  end
  if bounds.x[1] == math.huge then
    return false
  end
  local steps, share_across = axis(bounds.x[1], bounds.x[2], 1)
  local levels, share_up = axis(bounds.y[1], bounds.y[2], 0)
  local function x_of(step)
    return ("%.1f"):format(LEFT + share_across(step) * (WIDTH - LEFT - RIGHT))
  end
  local function y_of(value)
    return ("%.1f"):format(HEIGHT - BOTTOM - share_up(value) * (HEIGHT - TOP - BOTTOM))
  end

  local svg = {} ---@type rille.Markup[]
  for _, level in ipairs(levels) do
    local y = y_of(level)
    svg[#svg + 1] = element("line", { x1 = LEFT, x2 = WIDTH - RIGHT, y1 = y, y2 = y })
    svg[#svg + 1] = element("text", { ("%.6g"):format(level), x = LEFT - 6, y = y, dy = 4, ["text-anchor"] = "end" })
  end
  for _, step in ipairs(steps) do
    svg[#svg + 1] =
      element("text", { ("%.0f"):format(step), x = x_of(step), y = HEIGHT - 6, ["text-anchor"] = "middle" })
  end
  for i, points in ipairs(curves) do
    local corners, group = {}, { class = class_of(i), element("title", { runs[i].path }) }
    for j, point in ipairs(points) do
      local value = mean_text("%.5g", point.y, point.unscored)
      local label = element("title", { ("%s, step %.0f: %s"):format(runs[i].path, point.x, value) })
      corners[j] = x_of(point.x) .. "," .. y_of(point.y)
      group[#group + 1] = #points <= MOST_MARKED
          and element("circle", { label, cx = x_of(point.x), cy = y_of(point.y), r = 2.5 })
        or nil
    end
    local best = runs[i].best
    if best and best.metric == name then
      local label = element("title", { ("%s, the best step, %.0f: %s"):format(runs[i].path, best.step, best.shown) })
      group[#group + 1] =
        element("circle", { label, class = "best", cx = x_of(best.step), cy = y_of(best.score), r = 6 })
    end
    group[#group + 1] = element("polyline", { points = table.concat(corners, " ") })
    svg[#svg + 1] = element("g", group)
  end
  local box, label = ("0 0 %d %d"):format(WIDTH, HEIGHT), name .. " by step"
  local drawing = element("svg", { svg, viewBox = box, role = "img", ["aria-label"] = label })
  return element("figure", { element("figcaption", { name }), drawing, unscored_note(name, runs, class_of) })
end
