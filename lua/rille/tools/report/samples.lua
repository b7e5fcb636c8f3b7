--- What a run has drawn: its grids of images, and its best and worst samples.
local base64 = require("rille.base.digest").base64
local cells = require("rille.tools.report.cells")
local fs = require("rille.base.fs")
local html = require("rille.tools.report.html")
local json = require("rille.base.json")

local element = html.element

local SAMPLES_SHOWN, GRIDS_SHOWN = 4, 3

--- The scored samples of the last tenth of the steps, best first, each text once. Of equals the later comes first.
---@param run rille.RunLogs
---@return table[]
local function ranked_samples(run)
  local ranked, seen, places = {}, {}, {}
  for i = #run.samples, 1, -1 do
    local sample = run.samples[i]
    local key = json.encode({ sample.prompt or "", sample.completion or "" })
    if type(sample.reward) == "number" and sample.step >= 0.9 * run.step and not seen[key] then
      table.insert(ranked, sample)
      seen[key] = true
      places[sample] = i
    end
  end
  table.sort(ranked, function(a, b)
    return a.reward > b.reward or a.reward == b.reward and places[a] > places[b]
  end)
  return ranked
end

---@param run rille.RunLogs
---@return rille.Content
local function tables(run)
  local ranked, sections = ranked_samples(run), {}
  local function section(title, first, last, direction)
    local rows, has_text = {}, ranked[1].completion ~= nil
    for i = first, last, direction do
      local sample = ranked[i]
      local step = ("%.0f%s"):format(sample.step, sample.evaluation and " (evaluation)" or "")
      rows[#rows + 1] = { cells.reward(sample), step, cells.text(sample.prompt, true) }
      rows[#rows][4] = has_text and cells.completion(sample) or nil
    end
    sections[#sections + 1] =
      { element("h3", { title }), html.table({ "Reward", "Step", "Prompt", has_text and "Completion" or nil }, rows) }
  end
  local count = math.min(SAMPLES_SHOWN, math.ceil(#ranked / 2))
  if ranked[1] then
    section("The best of the latest samples", 1, count, 1)
  end
  if ranked[2] then
    section("The worst", #ranked, math.max(count + 1, #ranked - count + 1), -1)
  end
  return sections
end

--- The first and the last grid, and some between them.
---@param run rille.RunLogs
---@return rille.Content
local function grids(run)
  local figures, count = { class = "figures" }, math.min(GRIDS_SHOWN, #run.grids)
  for i = 1, count do
    local grid = run.grids[1 + math.floor((i - 1) * (#run.grids - 1) / math.max(1, count - 1))]
    local caption, source = ("Step %d"):format(grid.step), "data:image/png;base64," .. base64(fs.read(grid.path))
    figures[i] =
      element("figure", { element("figcaption", { caption }), element("img", { src = source, alt = caption }) })
  end
  return count > 0 and element("div", figures)
end

---@param run rille.RunLogs
---@return rille.Content
return function(run)
  return { grids(run), tables(run) }
end
