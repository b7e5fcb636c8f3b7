--- A run's checkpoint as a model. Its weights are in the optimizer's state, and the small files lie beside that.
local Source = require("rille.models.source")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local origin = require("rille.formats.hub.origin")
local safetensors = require("rille.formats.safetensors")

local checkpoint = {}

--- The weights in an optimizer's state, as a file that has them under the model's names. Where the optimizer keeps
--- their running average (EMA), final/ gets that, and so does this.
---@param path string
---@return rille.TensorFile
function checkpoint.weights(path)
  local file, entries = safetensors.open(path), {}
  for _, key in ipairs(json.keys(file.entries)) do
    local name = key:match("^weight%.(.+)$")
    if name then
      entries[name] = file.entries["average." .. name] or file.entries[key]
    end
  end
  file.entries = entries
  return file
end

---@param folder string
---@param source rille.ModelSource that the model was loaded from
---@param names string[] of the weights, as that has them
function checkpoint.write_untrained(folder, source, names)
  local earlier = source.checkpoint and source:config(origin.UNTRAINED)
  local record = earlier and earlier.values or { model = source.base, written = source.base_record, weights = names }
  json._write(folder .. "/" .. origin.UNTRAINED, record)
end

---@param source rille.ModelSource a checkpoint
---@return any base its `rille.ModelSource`, if it needs one
---@return string[] names
function checkpoint.untrained(source)
  local record = source:config(origin.UNTRAINED)
  if not record then
    return nil, {}
  end
  local function text(value, what)
    return check.type(value, "string", what)
  end
  local base = errors.at(record.place, Source.open, text(record:get("model"), record.place .. ": model"), nil, "")
  if base.checkpoint then
    errors.raise("%s names a checkpoint, where a model is needed", record.place)
  elseif record:get("written") and record:get("written") ~= base.base_record then
    errors.raise("%s needs weights of %s, which has been replaced since", source.name, base.name)
  end
  return base, record:list("weights", nil, text) or {}
end

return checkpoint
