--- Prints the summary of `rille eval`: a column for each model, and some of the rows that changed.
local tables = require("rille.base.tables")
local terminal = require("rille.base.terminal")

local ANSWER_BYTES = 100

--- Three, or fewer for large rewards.
---@param estimates rille.Estimate[]
---@return integer
local function decimals_for(estimates)
  local largest = 0
  for _, estimate in ipairs(estimates) do
    largest = math.max(largest, math.abs(estimate.mean or 0))
  end
  return largest >= 100 and 1 or largest >= 10 and 2 or 3
end

---@param estimate? rille.Estimate
---@param format string of a number
---@param rows integer in all
---@return string
local function cell(estimate, format, rows)
  if not (estimate and estimate.mean) then
    return estimate and "none" or ""
  end
  local text = format:format(estimate.mean)
  if estimate.low then
    text = ("%s [%s, %s]"):format(text, format:format(estimate.low), format:format(estimate.high))
  end
  return estimate.rows < rows and ("%s on %d rows"):format(text, estimate.rows) or text
end

--- The table's lines, as lists of cells.
---@param summary table
---@return string[][]
local function table_of(summary)
  local lines, models = {}, summary.models
  local function add(label, items, text_of)
    local line = { label }
    for number, item in ipairs(items) do
      line[number + 1] = text_of(item, number)
    end
    table.insert(lines, line)
  end
  local function add_count(label, items, key)
    add(label, items, function(item)
      return ("%d of %d"):format(item[key], summary.rows * summary.samples)
    end)
  end
  local function add_metric(label, estimates)
    local decimals = decimals_for(estimates)
    add(label, estimates, function(estimate)
      return cell(estimate, "%." .. decimals .. "f", summary.rows)
    end)
    if models[2] then
      add("  difference", estimates, function(estimate)
        return cell(estimate.difference, "%+." .. decimals .. "f", summary.rows)
      end)
    end
  end

  add("", models, function(_, number)
    return "model " .. number
  end)
  local weights = summary.reward_weights
  if summary.rewards[2] or weights[1] and weights[1] ~= 1 then
    add_metric("weighted sum", tables.pluck(models, "reward"))
  end
  for _, label in ipairs(summary.rewards) do
    local estimates = tables.pluck(tables.pluck(models, "rewards"), label)
    add_metric("reward " .. label, estimates)
    if summary.rewards[2] and tables.sum(tables.pluck(estimates, "unscored")) > 0 then
      add_count("  unscored", estimates, "unscored")
    end
  end
  for _, k in ipairs(summary.pass.k) do
    add_metric("pass@" .. k, tables.pluck(tables.pluck(models, "pass_at"), tostring(k)))
  end
  add_count("unscored", tables.pluck(models, "reward"), "unscored")
  if tables.sum(tables.pluck(models, "reward_failures")) > 0 then
    add_count("reward failures", models, "reward_failures")
  end
  add_count("cut off", models, "cut_off")
  add("mean tokens", models, function(entry)
    return ("%.1f"):format(entry.completion_length)
  end)
  if models[2] then
    add("rows", models, function(entry)
      return entry.changed and ("%d better, %d worse"):format(#entry.changed.better, #entry.changed.worse) or ""
    end)
  end
  return lines
end

--- A cell starts with its sign, or with a space in place of one.
---@param lines string[][]
local function print_table(lines)
  local widths = {}
  for _, line in ipairs(lines) do
    for column, text in ipairs(line) do
      line[column] = (column == 1 or text:find("^[+-]")) and text or " " .. text
      widths[column] = math.max(widths[column] or 0, #line[column])
    end
  end
  for _, line in ipairs(lines) do
    for column, text in ipairs(line) do
      line[column] = text .. (" "):rep(widths[column] - #text)
    end
    terminal.print("%s", (table.concat(line, "  "):gsub("%s+$", "")))
  end
end

---@param number integer of the model
---@param way "better"|"worse"
---@param changes table[]
---@param most integer
local function print_changes(number, way, changes, most)
  local count = math.min(#changes, most)
  if count > 0 then
    terminal.print("\nWhere model %d is %s (%d of %d rows):", number, way, count, #changes)
  end
  for i = 1, count do
    terminal.print("%s  %s", changes[i].place, terminal.quoted(changes[i].prompt, math.huge))
    for _, side in ipairs({ { 1, changes[i].first }, { number, changes[i].own } }) do
      local answer = terminal.quoted(side[2].completion, ANSWER_BYTES)
      terminal.print("  model %d  %s (reward %.3g)", side[1], answer, side[2].reward)
    end
  end
end

---@param summary table from `summary.of`
---@param rows_shown integer of those that changed, each way
return function(summary, rows_shown)
  for number, entry in ipairs(summary.models) do
    if entry.changed then
      print_changes(number, "better", entry.changed.better, rows_shown)
      print_changes(number, "worse", entry.changed.worse, rows_shown)
    end
  end
  local drawn = summary.temperature == 0 and "greedy" or ("at temperature %g"):format(summary.temperature)
  local answers = summary.samples == 1 and "one answer" or summary.samples .. " answers"
  terminal.print("\n%s: %d rows, %s to each, %s", summary.data, summary.rows, answers, drawn)
  for number, entry in ipairs(summary.models) do
    terminal.print("model %d: %s", number, entry.options.model)
  end
  terminal.print("")
  print_table(table_of(summary))
  local paired = summary.models[2] and " Differences are from model 1, row by row." or ""
  terminal.print("\nIn brackets: 95%% intervals.%s", paired)
  terminal.print("An answer passes if the reward %s gives it %g or more.", summary.pass.reward, summary.pass.score)
end
