--- A run folder as a MODEL: which of its models that means, and the options that it was trained with.
local Folder = require("rille.train.run.folder")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local outputs = require("rille.train.run.outputs")

local trained = {}

--- Where a run keeps its models.
local PLACES = { "/final$", "/best$", "/best%-step%-%d+$", "/checkpoints/step%-%d+$" }

---@class rille.TrainedModel
---@field name string that `rille.models.load` takes
---@field run? string the folder of the run that wrote it
---@field record? table that run's config.json

--- The config.json of a run folder; nil for any other folder.
---@param folder string
---@return table?
local function record_in(folder)
  local path = folder .. "/config.json"
  local record = fs.kind(path) == "file" and json.read(path)
  if type(record) == "table" and record.format_version ~= nil and record.model_type == nil then
    return Folder.read_record(path)
  end
end

--- final/, unless the run has gone on since that was written, or has yet to write it.
---@param run string
---@param record table
---@return string
local function newest_model(run, record)
  local step = table.remove(Folder.checkpoints_in(run))
  local checkpoint = step and ("%s/checkpoints/step-%d"):format(run, step)
  local has_weights = checkpoint and fs.kind(checkpoint .. "/optimizer.safetensors")
  if fs.kind(run .. "/final") and not (has_weights and step > (outputs.record(run .. "/final").step or step)) then
    return run .. "/final"
  elseif has_weights then
    return checkpoint
  elseif not fs.kind(run .. "/best") then
    errors.raise("%s is a run of %s that has saved no model", run, tostring(record.recipe))
  end
  return run .. "/best"
end

--- What a name stands for. A run folder stands for its newest model.
---@param name string
---@return rille.TrainedModel
function trained.find(name)
  if fs.kind(name) ~= "directory" then
    return { name = name }
  end
  name = name:gsub("(.)/+$", "%1")
  local record = record_in(name)
  if record then
    return { name = newest_model(name, record), run = name, record = record }
  end
  local path = assert(fs.real_path(name)):gsub("/adapter$", "")
  for _, place in ipairs(PLACES) do
    local run, count = path:gsub(place, "")
    record = count == 1 and record_in(run) or nil
    if record then
      return { name = name, run = run, record = record }
    end
  end
  return { name = name }
end

--- The run's values for these options, checked as a config file's are.
---@param found rille.TrainedModel
---@param set rille.OptionSet
---@param keys string[]
---@return table<string, any>
function trained.options(found, set, keys)
  local values = {}
  for _, key in ipairs(keys) do
    values[key] = found.record and found.record[key]
  end
  return found.run and set:from_table(values, found.run .. "/config.json") or {}
end

return trained
