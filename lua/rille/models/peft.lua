--- LoRA adapters as PEFT stores them: a folder with adapter_config.json and adapter_model.safetensors. In place of
--- the second, a checkpoint has its optimizer's state, and a flow model's adapter has the file that diffusers reads.
local Head = require("rille.models.head")
local Weights = require("rille.models.weights")
local checkpoint = require("rille.models.checkpoint")
local diffusers_lora = require("rille.models.image.diffusers_lora")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local kernels = require("rille.tensor.kernels")
local lora = require("rille.models.lora")
local origin = require("rille.formats.hub.origin")
local peft_config = require("rille.models.peft_config")
local safetensors = require("rille.formats.safetensors")

local peft = {}

local CONFIG, TENSORS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."

--- Writes adapter_config.json.
---@param model rille.BaseModel with adapters
---@param folder string
function peft.write_config(model, folder)
  json._write(folder .. "/" .. CONFIG, peft_config.of(model))
  if model._source.base_record then
    fs.write(folder .. "/" .. origin.BASE_RECORD, model._source.base_record)
  end
end

---@param model rille.TextModel with adapters
---@param folder string
function peft.write(model, folder)
  local tensors = {}
  for name, layer in pairs(model._linears) do
    if layer.adapter then
      local name_a, name_b = lora.names(name)
      local a, b = model._pass:full_weight(name_a), model._pass:full_weight(name_b)
      if layer.experts then -- as [experts * rank, inputs] and [outputs, rank * experts]
        a = a:detach():reshape({ -1, a:size(3) })
        b = b:detach():permute({ 2, 3, 1 }):reshape({ b:size(2), -1 })
      end
      for _, spelling in ipairs(model._stored.naming:in_adapters(layer.peft_name or name)) do
        name_a, name_b = lora.names(PREFIX .. spelling)
        tensors[name_a], tensors[name_b] = a, b
      end
    end
  end
  if model.kind == "reward" then
    tensors[PREFIX .. Head.SCORE] = model._pass:full_weight(Head.SCORE)
  end
  fs.make_folder(folder)
  safetensors.save(folder .. "/" .. TENSORS, tensors)
  peft.write_config(model, folder)
end

--- A layer's A and B.
---@param file rille.TensorFile
---@param name string in that
---@param layer rille.Layer
---@param rank integer
---@param is_flat boolean a stack of experts is two matrices, as in PEFT's files
---@return rille.Tensor
---@return rille.Tensor
local function read_pair(file, name, layer, rank, is_flat)
  local name_a, name_b = lora.names(name)
  local shape_a, shape_b = lora.shapes(layer, rank)
  if not (layer.experts and is_flat) then
    return Weights.read_matrix(file, name_a, shape_a), Weights.read_matrix(file, name_b, shape_b)
  end
  local inputs, outputs = lora.sizes(layer)
  local a = Weights.read_matrix(file, name_a, { layer.experts * rank, inputs })
  local b = Weights.read_matrix(file, name_b, { outputs, rank * layer.experts })
  return a:reshape(shape_a), b:reshape({ outputs, rank, layer.experts }):permute({ 3, 1, 2 }):contiguous()
end

--- Whether B is still zero, so that the pair adds nothing. Training on text leaves a vision tower's pairs so.
---@param file rille.TensorFile
---@param name string of the layer in that
---@return boolean
local function is_untrained(file, name)
  local _, name_b = lora.names(name)
  return file.entries[name_b] ~= nil and Weights.read_finite(file, name_b):to("f32"):abs():sum():item() == 0
end

--- The file with an adapter's matrices, and what stands there before the names of the layers.
---@param adapter rille.ModelSource
---@return rille.TensorFile
---@return string prefix
local function open_matrices(adapter)
  if adapter.checkpoint then
    return checkpoint.weights(adapter.checkpoint), ""
  end
  local path = adapter:find(TENSORS)
  if not path and fs.kind(adapter.folder .. "/adapter_model.bin") then
    local text = "%s has its adapter as a pickle, and Rille reads safetensors; load it in PEFT and call save_pretrained"
    errors.raise(text, adapter.name)
  elseif not path then
    errors.raise("%s has no %s", adapter.name, TENSORS)
  end
  return safetensors.open(path --[[@as string]]), PREFIX
end

--- The head that a reward model's adapter holds beside its matrices.
---@param adapter rille.ModelSource
---@param shape integer[]
---@return rille.Tensor
function peft.read_score_head(adapter, shape)
  local file, prefix = open_matrices(adapter)
  return Weights.read_matrix(file, prefix .. Head.SCORE, shape)
end

--- Reads and checks an adapter for the model, which it leaves unchanged.
---@param model rille.BaseModel
---@param adapter rille.ModelSource
---@return rille.LoraSettings
---@return rille.LoraMatrices
---@return string[] paths of the files that it read
function peft.read(model, adapter)
  if model.kind == "flow" and not adapter.checkpoint then
    return diffusers_lora.read(model, adapter)
  end
  local config = adapter:find(CONFIG)
  if not (config or adapter.lora) then
    errors.raise("%s has no %s; a run keeps its adapter in final/adapter", adapter.name, CONFIG)
  end
  local settings_of = adapter.lora and function()
    return adapter.lora
  end or peft_config.read(config --[[@as string]], model.kind)
  local matrices, by_peft_name = {}, {}
  for name, layer in pairs(model._linears) do
    by_peft_name[layer.peft_name or name] = name
  end
  local file, prefix = open_matrices(adapter)
  for _, stored in ipairs(json.keys(file.entries)) do
    local layer = stored:sub(1, #prefix) == prefix and stored:match("^(.+)%.lora_[AB]%.weight$", #prefix + 1) or ""
    local name = model._stored.naming:parameter(layer)
    name = by_peft_name[name] or name
    if not model._linears[name] then
      local is_head = model.kind == "reward" and stored == prefix .. Head.SCORE
      if not (is_head or is_untrained(file, prefix .. layer)) then
        local text = "%s holds %s, which is no LoRA matrix of a linear layer in this model's blocks; "
          .. "if the adapter is this model's, merge it with PEFT and give the result"
        errors.raise(text, file.path, stored)
      end
    elseif not matrices[name] then
      local settings = settings_of(peft_config.target(layer, model._linears[name]))
      local a, b = read_pair(file, prefix .. layer, model._linears[name], settings.rank, prefix == PREFIX)
      matrices[name] = { a = a, b = b, rank = settings.rank, alpha = settings.alpha }
    end
  end
  if not next(matrices) then
    errors.raise("%s holds no tensors", file.path)
  end
  return settings_of(), matrices, { file.path, config }
end

--- Raises if options ask for another adapter than the one that a model came with.
---@param name string of that model
---@param settings rille.LoraSettings
---@param wanted { rank: integer?, alpha: number? }
function peft.check_settings(name, settings, wanted)
  local text = "%s %s does not fit %s, an adapter whose %s is %s. To train that adapter on, leave the option out; "
    .. "to start a new one, give a merged model, such as a run's final/"
  if wanted.rank and wanted.rank ~= settings.rank then
    errors.usage(text, "--lora", wanted.rank, name, "rank", settings.rank)
  elseif wanted.alpha and math.abs(wanted.alpha - settings.alpha) > 1e-9 * settings.alpha then
    errors.usage(text, "--lora-alpha", wanted.alpha, name, "scale times its rank", settings.alpha)
  end
end

--- Gives a model the adapter that came with it, and keeps a copy of that for `adapter = "initial"`.
---@param model rille.BaseModel
---@param adapter rille.ModelSource
---@return string[] paths of the files that it read
function peft.attach(model, adapter)
  local settings, matrices, paths = peft.read(model, adapter)
  lora.attach(model, settings, matrices)
  for name in pairs(matrices) do
    local live = model._linears[name].adapter
    live.initial = { a = kernels.copy_of(live.a):keep(), b = kernels.copy_of(live.b):keep() }
  end
  return paths
end

return peft
