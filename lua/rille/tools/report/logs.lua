--- Reads what a report shows from a run folder, which another process may still be writing.
local Folder = require("rille.train.run.folder")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local uv = require("luv")

local logs = {}

--- samples.jsonl can have gigabytes, of which this much of the end is read.
local SAMPLE_BYTES = 2 ^ 22

--- A value that was not finite is NaN.
---@alias rille.Series { steps: number[], values: number[] }

---@class rille.RunLogs
---@field path string
---@field config table
---@field step integer the last that was logged
---@field series table<string, rille.Series> by metric
---@field samples table[] the latest
---@field best? rille.BestStep
---@field grids { step: integer, path: string }[] in order of step

---@param path string
---@param from integer bytes to skip
---@return string
local function read_from(path, from)
  local text = ""
  if fs.size(path) > from then
    fs.with_descriptor(path, "r", function(descriptor)
      text = uv.fs_read(descriptor, fs.size(path) - from, from) or ""
    end)
  end
  return text
end

--- Calls `visit` with the object on each whole line.
---@param text string
---@param place fun(line: integer): string
---@param visit fun(record: table)
local function each_record(text, place, visit)
  local number, first = 0, 1
  while text:find("\n", first, true) do
    local last = text:find("\n", first, true) --[[@as integer]]
    local ok, record = pcall(json.decode, text:sub(first, last))
    number, first = number + 1, last + 1
    if not (ok and type(record) == "table" and type(record.step) == "number") then
      errors.raise("%s is not a JSON object with a step, as a run writes them", place(number))
    end
    visit(record)
  end
end

---@param run rille.RunLogs
local function read_metrics(run)
  local path = run.path .. "/metrics.jsonl"
  local function place(line)
    return ("%s:%d"):format(path, line)
  end
  each_record(read_from(path, 0), place, function(record)
    run.step = math.max(run.step, record.step)
    for name, value in pairs(record) do
      if name ~= "step" and (type(value) == "number" or value == json.null) then
        run.series[name] = run.series[name] or { steps = {}, values = {} }
        table.insert(run.series[name].steps, record.step)
        table.insert(run.series[name].values, value == json.null and 0 / 0 or value)
      end
    end
  end)
end

---@param run rille.RunLogs
local function read_samples(run)
  local path = run.path .. "/samples.jsonl"
  local skipped = math.max(0, fs.size(path) - SAMPLE_BYTES)
  local function place(line)
    return skipped > 0 and "a line near the end of " .. path or ("%s:%d"):format(path, line)
  end
  local text = read_from(path, skipped)
  each_record(skipped > 0 and text:sub((text:find("\n", 1, true) or #text) + 1) or text, place, function(record)
    table.insert(run.samples, record)
  end)
end

--- The next whole line's record; nil at the end of the file.
---@param file file*
---@param path string
---@return table?
local function next_record(file, path)
  local found
  each_record(file:read("*L") or "", function()
    return "a line of " .. path
  end, function(record)
    found = record
  end)
  return found
end

--- The held-out samples of one step. The log is in order of step, so bisection finds them in a file of any size.
---@param run rille.RunLogs
---@param step number
---@return table[]
function logs.evaluation(run, step)
  local path, samples = run.path .. "/samples.jsonl", {}
  local file = io.open(fs.locate(path), "rb")
  if not file then
    return samples
  end
  local function record_after(offset)
    file:seek("set", offset)
    if offset > 0 then
      local _ = file:read("*L") -- the rest of a line
    end
    return next_record(file, path)
  end
  local low, high = 0, fs.size(path)
  while high - low > 1 do
    local middle = math.floor((low + high) / 2)
    local record = record_after(middle)
    if record and record.step < step then
      low = middle
    else
      high = middle
    end
  end
  local record = record_after(low) ---@type table?
  while record and record.step <= step do
    if record.step == step and record.evaluation then
      table.insert(samples, record)
    end
    record = next_record(file, path)
  end
  file:close()
  return samples
end

---@param path string
---@return rille.RunLogs
function logs.read(path)
  if fs.kind(path) ~= "directory" then
    errors.raise("there is no folder %s", path)
  elseif not fs.kind(path .. "/config.json") then
    errors.raise("%s is no run folder, or its run has not ended a step yet: it has no config.json", path)
  end
  local config = Folder.read_record(path .. "/config.json")
  local run = { path = path, config = config, step = 0, series = {}, samples = {}, grids = {} }
  read_metrics(run)
  read_samples(run)
  for _, name in ipairs(fs.list_if_there(path .. "/grids")) do
    local step = tonumber(name:match("^step%-(%d+)%.png$") or "")
    if step and step <= run.step then
      table.insert(run.grids, { step = step, path = path .. "/grids/" .. name })
    end
  end
  table.sort(run.grids, function(a, b)
    return a.step < b.step
  end)
  return run
end

--- The mean of a stretch of the finite values; NaN if there is none.
---@param series rille.Series
---@param first integer
---@param last integer
---@return number
function logs.mean(series, first, last)
  local total, count = 0, 0
  for i = first, last do
    if series.values[i] == series.values[i] then
      total, count = total + series.values[i], count + 1
    end
  end
  return total / count
end

--- How many samples a mean reward leaves out, from one step to another; nil for a metric that has no such count.
---@param run rille.RunLogs
---@param name string of the mean, such as "eval_reward/exact"
---@param first_step number
---@param last_step number
---@return number?
function logs.unscored(run, name, first_step, last_step)
  local prefix, suffix = name:match("^(.-)reward(.*)$")
  local series = prefix and run.series[prefix .. "unscored" .. suffix]
  if not series then
    return nil
  end
  local count = 0
  for i, step in ipairs(series.steps) do
    if step >= first_step and step <= last_step then
      count = count + series.values[i]
    end
  end
  return count
end

return logs
