--- A run's checkpoint as a model. Its weights are in the optimizer's state, and the small files lie beside that.
local json = require("rille.base.json")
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

return checkpoint
