--- Writes models and adapters as diffusers stores them.
local check = require("rille.base.check")
local deferred = require("rille.tensor.deferred")
local dtypes = require("rille.tensor.dtypes")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local lora = require("rille.models.lora")
local safetensors = require("rille.formats.safetensors")

local diffusers = {
  STEM = "diffusion_pytorch_model",
  ADAPTER = "pytorch_lora_weights.safetensors",
  ADAPTER_PREFIX = "transformer.",
}

--- The default of diffusers.
local SHARD_BYTES = 10e9

--- Cuts the weights, in order of name, into files. One that is too large by itself goes alone.
---@param weights table<string, rille.DeferredTensor>
---@param limit number
---@return table<string, rille.DeferredTensor>[]
---@return number bytes in all
local function shards_of(weights, limit)
  local shards = {}
  local room, total = -1, 0
  for _, name in ipairs(json.keys(weights)) do
    local bytes = weights[name]._count * dtypes.INFO[weights[name]._dtype].size
    if bytes > room then
      shards[#shards + 1] = {}
      room = limit
    end
    shards[#shards][name] = weights[name]
    room = room - bytes
    total = total + bytes
  end
  return shards, total
end

--- Writes config.json and the weights, and removes the files of weights that were there before.
---@param config table
---@param weights table<string, rille.DeferredTensor>
---@param folder any
---@param options? { shard_bytes: number? }
function diffusers.save(config, weights, folder, options)
  local limit = check.options(options, { "shard_bytes" }, "save").shard_bytes or SHARD_BYTES
  local shards, bytes = shards_of(weights, check.number(limit, "save: shard_bytes", 1))
  local index = { metadata = { total_size = bytes }, weight_map = {} }
  local written = {}
  fs.make_folder(check.type(folder, "string", "save: the folder"))
  for i, shard in ipairs(shards) do
    local file = diffusers.STEM .. (shards[2] and ("-%05d-of-%05d"):format(i, #shards) or "") .. ".safetensors"
    safetensors.save(folder .. "/" .. file, shard)
    written[file] = true
    for name in pairs(shard) do
      index.weight_map[name] = file
    end
  end
  if shards[2] then
    local file = diffusers.STEM .. ".safetensors.index.json"
    json._write(folder .. "/" .. file, index)
    written[file] = true
  end
  for _, file in ipairs(fs.list(folder)) do
    local rest = file:match("^" .. diffusers.STEM .. "[-%dof]*%.safetensors(.*)$")
    if not written[file] and (rest == "" or rest == ".index.json") then
      fs.remove(folder .. "/" .. file)
    end
  end
  json._write(folder .. "/config.json", config)
end

--- Writes what a pipeline's `load_lora_weights` reads. That takes alpha to be the rank, so the scale goes into B.
---@param model rille.BaseModel with adapters
---@param folder string
function diffusers.save_adapter(model, folder)
  local tensors = {}
  for name, layer in pairs(model._linears) do
    if layer.adapter then
      local name_a, name_b = lora.names(name)
      for key, scale in pairs({ [name_a] = 1, [name_b] = layer.adapter.scale }) do
        tensors[diffusers.ADAPTER_PREFIX .. key] = deferred.new(model._weights[key]._shape, "f32", function()
          return model._pass:full_weight(key):detach():to("f32") * scale
        end)
      end
    end
  end
  fs.make_folder(folder)
  safetensors.save(folder .. "/" .. diffusers.ADAPTER, tensors)
end

return diffusers
