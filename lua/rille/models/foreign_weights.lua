--- Refuses weights that are GGUF or a pickle, and says how to convert them to safetensors.
local errors = require("rille.base.errors")
local foreign = require("rille.formats.data.foreign")
local fs = require("rille.base.fs")

local foreign_weights = {}

local FROM_GGUF = "a GGUF file, and Rille reads safetensors. GGUF is usually quantized, so prefer the model that it "
  .. "was made from; or convert it in Python, with the package gguf, and load $NEW: import transformers as t; "
  .. "t.AutoTokenizer.from_pretrained($FOLDER, gguf_file=$FILE).save_pretrained($NEW); "
  .. "t.AutoModelForCausalLM.from_pretrained($FOLDER, gguf_file=$FILE, "
  .. "quantization_config=t.GgufConfig(dequantize=True)).save_pretrained($NEW)"
local FROM_ONE_PICKLE = "convert it in Python, and then load $FOLDER: import torch, safetensors.torch as s; "
  .. "s.save_file({k: v.contiguous().clone() for k, v in torch.load($PATH, 'cpu'%s).items()}, $NEW)"
local FROM_SHARDS = "convert it in Python, and then load $FOLDER: import transformers as t; "
  .. "t.AutoModelForCausalLM.from_pretrained($FOLDER).save_pretrained($FOLDER)"
local FROM_STATE = "in Python, give its weights to the model of transformers or diffusers with load_state_dict, and "
  .. "call save_pretrained"

--- By the name of a pickle that holds all of a model's weights, that of its safetensors.
local CONVERTED = {
  ["pytorch_model.bin"] = "model.safetensors",
  ["diffusion_pytorch_model.bin"] = "diffusion_pytorch_model.safetensors",
}

--- What the file is and how to convert it; nil unless it is GGUF or a pickle.
---@param path string
---@return string?
local function advice_for(path)
  local stream = fs.kind(path) == "file" and io.open(fs.locate(path), "rb")
  if not stream then
    return nil
  end
  local format = foreign.format(stream:read(4096) or "")
  stream:close()
  local folder, file = path:match("^(.*)/") or ".", path:match("[^/]*$")
  local paths = { PATH = path, FOLDER = folder, FILE = file, NEW = folder .. "/" .. (CONVERTED[file] or "converted") }
  if format == "gguf" then
    return foreign.with_paths(FROM_GGUF, paths)
  elseif format == "torch" or format == "old_torch" or format == "pickle" then
    local runs_code = format ~= "torch"
    local way = CONVERTED[file] and FROM_ONE_PICKLE:format(runs_code and ", weights_only=False" or "")
      or file:match("^pytorch_model%-.*%.bin$") and FROM_SHARDS
      or FROM_STATE
    local warning = runs_code and "it runs code as it loads, so only if you trust it, " or ""
    return "a pickle, and Rille reads safetensors; " .. warning .. foreign.with_paths(way, paths)
  end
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
