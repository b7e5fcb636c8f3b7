--- Reads a LoRA as diffusers stores it: one file, whose header may hold PEFT's config. Without that, each layer's rank
--- is that of its matrices, and its scale is 1.
local Config = require("rille.models.config")
local Weights = require("rille.models.weights")
local diffusers = require("rille.models.image.diffusers")
local errors = require("rille.base.errors")
local foreign_weights = require("rille.models.foreign_weights")
local json = require("rille.base.json")
local lora = require("rille.models.lora")
local origin = require("rille.formats.hub.origin")
local peft_config = require("rille.models.peft_config")
local safetensors = require("rille.formats.safetensors")
local scope = require("rille.tensor.scope")
local tensors = require("rille.tensor")

local diffusers_lora = {}

local METADATA = "lora_adapter_metadata"
local MERGE = "merge it in diffusers with fuse_lora, and load the result"
local CONVERT = "load it in diffusers and save it again with save_lora_adapter"

--- Patterns for the names of tensors that Rille cannot use, and what those are. The first that matches is the cause.
local REFUSED = {
  { "^text_encoder", "a text encoder's layer, and Rille has none; save the transformer's LoRA alone" },
  { "^lora_te", "a text encoder's layer under kohya's name, and Rille has no text encoder" },
  { "^lora_unet_", "kohya's name for a layer; " .. CONVERT },
  { "^lora_transformer_", "kohya's name for a layer; " .. CONVERT },
  { "%.lora_down%.weight$", "kohya's name for a matrix; " .. CONVERT },
  { "%.lora_up%.weight$", "kohya's name for a matrix; " .. CONVERT },
  { "%.alpha$", "a layer's alpha as kohya stores it; " .. CONVERT },
  { "double_blocks%.", "a layer's name in the original FLUX code; " .. CONVERT },
  { "single_blocks%.", "a layer's name in the original FLUX code; " .. CONVERT },
  { "%.lora_magnitude_vector", "part of DoRA, which Rille lacks; " .. MERGE },
  { "%.lora_B%.bias$", "an adapter's bias, which Rille lacks; " .. MERGE },
}

---@param text string
---@param prefix string
---@return string? rest nil unless the text starts so
local function after(text, prefix)
  return text:sub(1, #prefix) == prefix and text:sub(#prefix + 1) or nil
end

--- The adapted layers in order of name, and what stands before their names: a pipeline saves them under
--- `transformer.`, and a transformer under nothing. Raises if any tensor would be left over.
---@param model rille.BaseModel
---@param file rille.TensorFile
---@return string[]
---@return string prefix
local function layers_in(model, file)
  local names, prefix, layers = json.keys(file.entries), "", {}
  for _, stored in ipairs(names) do
    for _, refused in ipairs(REFUSED) do
      if stored:find(refused[1]) then
        errors.raise("%s holds %s, which is %s", file.path, stored, refused[2])
      end
    end
    if after(stored, diffusers.ADAPTER_PREFIX) then
      prefix = diffusers.ADAPTER_PREFIX
    end
  end
  for _, stored in ipairs(names) do
    local layer = (after(stored, prefix) or ""):match("^(.+)%.lora_[AB]%.weight$")
    if not layer then
      errors.raise("%s holds %s, which is no LoRA matrix as diffusers names them", file.path, stored)
    elseif model._linears[layer] then
      layers[layer] = true
    elseif model._weights[layer .. ".weight"] then
      errors.raise("%s adapts %s, and Rille adapts only the blocks' linear layers; %s", file.path, layer, MERGE)
    else
      errors.raise("%s adapts %s, which %s lacks; was it made for another model?", file.path, layer, model._name)
    end
  end
  if not names[1] then
    errors.raise("%s holds no tensors", file.path)
  end
  return json.keys(layers), prefix
end

--- The rank and alpha of each layer, if the file's header has them.
---@param file rille.TensorFile
---@param prefix string
---@return (fun(layer?: string): rille.LoraSettings)?
local function settings_in_header(file, prefix)
  local text = type(file.metadata) == "table" and file.metadata[METADATA]
  if type(text) ~= "string" or text == "" then
    return nil
  end
  local place, values = file.path .. ": " .. METADATA, json.object()
  for key, value in pairs(Config.new(json.decode(text, place), place).values) do
    local own = after(key, prefix)
    if own then
      values[own] = value
    end
  end
  return peft_config.settings(Config.new(values, place))
end

--- B as it was before `diffusers.save_adapter` multiplied it by the scale. Division can miss that by a last bit, which
--- stochastic rounding would now and then make a whole step of bf16.
---@param stored rille.Tensor
---@param scale number
---@return rille.Tensor
local function unscaled(stored, scale)
  local scaled = stored:to("f32")
  local quotient = scaled / scale
  local nearest = quotient:to("bf16"):to("f32")
  return tensors.where((nearest * scale):eq(scaled), nearest, quotient)
end

--- Reads and checks a file's adapter for the model, which it leaves unchanged. As in diffusers, the file alone decides
--- the function. An adapter_config.json only says how a scale of 1 splits into alpha and B, for training on.
---@param model rille.BaseModel
---@param path string
---@param config? string the path of an adapter_config.json
---@return rille.LoraSettings
---@return rille.LoraMatrices
---@return string[] paths of the files that it read
function diffusers_lora.read_file(model, path, config)
  foreign_weights.refuse_file(path)
  local file = safetensors.open(path)
  local layers, prefix = layers_in(model, file)
  local in_header = settings_in_header(file, prefix)
  local settings_of = in_header or config and peft_config.read(config)
  local matrices, largest_rank = {}, 0
  for _, layer in ipairs(layers) do
    local name_a, name_b = lora.names(prefix .. layer)
    local entry = file.entries[name_a] -- if that is missing, reading it says so
    local rank = math.max(1, entry and entry.shape[1] or 1)
    local settings = settings_of and settings_of(layer) or { rank = rank, alpha = rank }
    local shape_a, shape_b = lora.shapes(model._linears[layer], settings.rank)
    local a, b = Weights.read_matrix(file, name_a, shape_a), Weights.read_matrix(file, name_b, shape_b)
    if not in_header and settings.alpha ~= rank and settings.alpha > 0 then
      b = scope(unscaled, b, settings.alpha / rank)
    end
    matrices[layer] = { a = a, b = b, rank = rank, alpha = settings.alpha }
    largest_rank = math.max(largest_rank, rank)
  end
  return settings_of and settings_of() or { rank = largest_rank, alpha = largest_rank }, matrices, { path, config }
end

--- As `read_file`, for a folder or a name on the hub.
---@param model rille.BaseModel
---@param adapter rille.ModelSource
---@return rille.LoraSettings
---@return rille.LoraMatrices
---@return string[] paths of the files that it read
function diffusers_lora.read(model, adapter)
  local path = adapter:find(diffusers.ADAPTER)
  if not path then
    local text = "%s has no %s; a run keeps its adapter in final/adapter, and load_adapter also takes a file's path"
    errors.raise(text, adapter.name, diffusers.ADAPTER)
  end
  return diffusers_lora.read_file(model, path --[[@as string]], adapter:find(origin.ADAPTER_CONFIG))
end

return diffusers_lora
