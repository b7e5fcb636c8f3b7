--- What a run has drawn: its grids of images, and its best and worst samples.
local base64 = require("rille.base.digest").base64
local fs = require("rille.base.fs")
local html = require("rille.tools.report.html")
local json = require("rille.base.json")
local utf8 = require("rille.base.utf8")
local mean_text = require("rille.train.run.mean_text")

local element = html.element

local SAMPLES_SHOWN, GRIDS_SHOWN, TEXT_BYTES = 4, 3, 4000

--- A prompt's end and a completion's start are what tell them apart.
---@param value any
---@param keeps_end? boolean
---@return rille.Content
local function text_cell(value, keeps_end)
  local text = type(value) == "string" and value or json.encode(value or "")
  if not keeps_end then
    text = utf8.shortened(text, TEXT_BYTES)
  elseif #text > TEXT_BYTES then
    text = "..." .. text:sub(-TEXT_BYTES):gsub("^[\128-\191]*", "") -- from a whole character on
  end
  return element("div", { text, class = "text" })
end

--- A sample's reward, and if that is a sum, each reward's own value.
---@param sample table
---@return rille.Content
local function reward_cell(sample)
  local cell = { ("%.4g"):format(sample.reward) } ---@type rille.Content[]
  local names = type(sample.rewards) == "table" and json.keys(sample.rewards) or {}
  if names[2] then
    for _, name in ipairs(names) do
      table.insert(cell, element("p", { name, " ", mean_text("%.4g", sample.rewards[name]), class = "note" }))
    end
  end
  return cell
end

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
      rows[#rows + 1] = { reward_cell(sample), step, text_cell(sample.prompt, true) }
      rows[#rows][4] = has_text
          and { text_cell(sample.completion), sample.finish == "length" and element("i", { "cut off" }) }
        or nil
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
