--- The parts of a sample in a report's tables.
local html = require("rille.tools.report.html")
local json = require("rille.base.json")
local mean_text = require("rille.train.run.mean_text")
local utf8 = require("rille.base.utf8")

local cells = {}

local element = html.element

local TEXT_BYTES = 4000

--- A prompt's end and a completion's start are what tell them apart.
---@param value any
---@param keeps_end? boolean
---@return rille.Content
function cells.text(value, keeps_end)
  local text = type(value) == "string" and value or json.encode(value or "")
  text = (keeps_end and utf8.ending or utf8.shortened)(text, TEXT_BYTES)
  return element("div", { text, class = "text" })
end

--- A sample's reward, and if that is a sum, each reward's own value.
---@param sample table
---@return rille.Content
function cells.reward(sample)
  local cell = { mean_text("%.4g", sample.reward) } ---@type rille.Content[]
  local names = type(sample.rewards) == "table" and json.keys(sample.rewards) or {}
  if names[2] then
    for _, name in ipairs(names) do
      table.insert(cell, element("p", { name, " ", mean_text("%.4g", sample.rewards[name]), class = "note" }))
    end
  end
  return cell
end

---@param sample table
---@return rille.Content
function cells.completion(sample)
  return { cells.text(sample.completion), sample.finish == "length" and element("i", { "cut off" }) }
end

return cells
