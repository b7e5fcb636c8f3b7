--- Refuses weights that are GGUF or a pickle, and says how to convert them to safetensors.
local errors = require("rille.base.errors")
local foreign = require("rille.formats.data.foreign")
local fs = require("rille.base.fs")

local foreign_weights = {}

local ADVICE = {
  gguf = "a GGUF file, and Rille reads safetensors; use the model that it was made from",
  pickle = "a pickle, and Rille reads safetensors; if you trust it, load it in transformers or diffusers and call "
    .. "save_pretrained",
}

--- What the file is and how to convert it; nil unless it is GGUF or a pickle.
---@param path string
---@return string?
local function advice_for(path)
  local stream = fs.kind(path) == "file" and io.open(fs.locate(path), "rb")
  if not stream then
    return nil
  end
  local format = foreign.recognise(stream:read(4096) or "", path)
  stream:close()
  return ADVICE[format]
end

---@param path string
function foreign_weights.refuse_file(path)
  local advice = advice_for(path)
  if advice then
    errors.raise("%s is %s", path, advice)
  end
end

--- Leaves a folder alone that has safetensors too.
---@param folder string
function foreign_weights.refuse_folder(folder)
  local paths = {}
  for _, file in ipairs(fs.list(folder)) do
    local path = folder:gsub("/+$", "") .. "/" .. file
    local is_usual = file == "model.safetensors" or file == "diffusion_pytorch_model.safetensors"
    if is_usual and not advice_for(path) or file:match("%.safetensors%.index%.json$") then
      return
    elseif is_usual or file:match("%.gguf$") or file:match("pytorch_model.*%.bin$") then
      paths[#paths + 1] = path
    end
  end
  for _, path in ipairs(paths) do
    foreign_weights.refuse_file(path)
  end
end

return foreign_weights
