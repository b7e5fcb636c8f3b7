--- `quantize = "int8"`: a language model's matrices become integers as they stream from its files, and the model is
--- frozen. Norms, biases, convolutions and routers stay as they are.
local Int8 = require("rille.nn.ops.int8")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local scope = require("rille.tensor.scope")

local quantize = {}

local ELEMENTS_AT_ONCE = 2 ^ 22

--- The weights to quantize, by name: whether each is stored as [inputs, outputs].
---@param model rille.BaseModel
---@return table<string, boolean>
local function matrices_of(model)
  local network = model._network
  local matrices = { [network.embedding._parameter_name] = false }
  if not network.head.is_score then
    matrices[network.head.weight._parameter_name] = false
  end
  for _, layer in pairs(model._linears) do
    if not layer.is_left_alone then
      matrices[layer.weight._parameter_name] = layer.in_out or false
    end
  end
  return matrices
end

--- Gives `visit` some rows of a weight at a time, with the number of their matrix and of the first row.
---@param weight rille.Tensor
---@param in_out boolean
---@param read rille.WeightReader
---@param visit fun(matrix: integer, first: integer, rows: rille.Tensor)
local function each_part(weight, in_out, read, visit)
  if in_out then
    return scope(function()
      visit(1, 1, read():transpose(1, 2))
    end)
  end
  local outputs, inputs = weight:size(-2), weight:size(-1)
  local step = math.ceil(ELEMENTS_AT_ONCE / inputs / Int8.BLOCK) * Int8.BLOCK
  for matrix = 1, weight._count / (outputs * inputs) do
    for first = 1, outputs, step do
      local count = math.min(step, outputs - first + 1)
      local range = { skipped = ((matrix - 1) * outputs + first - 1) * inputs, count = count * inputs }
      scope(function()
        visit(matrix, first, read(range):reshape({ count, inputs }))
      end)
    end
  end
end

---@param weight rille.Tensor
---@param in_out boolean
---@param read rille.WeightReader
---@return rille.Int8Matrix
local function quantized(weight, in_out, read)
  local outputs, inputs = weight:size(in_out and 2 or -2), weight:size(in_out and 1 or -1)
  local int8 = Int8.empty(weight._count / (outputs * inputs), outputs, inputs, weight._device)
  each_part(weight, in_out, read, function(...)
    int8:set(...)
  end)
  return int8
end

--- Fills in the matrices of a model whose weights are still meta tensors.
---@param model rille.BaseModel
function quantize.load(model)
  local weights, matrices = model._stored, matrices_of(model)
  for _, weight in model:parameters() do
    weight:requires_grad(false)
  end
  for _, name in ipairs(json.keys(matrices)) do
    weights:hold(name)
    local int8 = quantized(model._weights[name], matrices[name], function(range)
      return weights:read(name, range)
    end)
    int8.codes:keep()
    int8.scales:keep()
    model._weights[name]._int8 = int8
  end
end

--- A quantized weight as its file has it, to be saved. Its scales show whether that has been written to since.
---@param model rille.BaseModel
---@param name string
---@return rille.Tensor
function quantize.original(model, name)
  local weight = model._weights[name]
  local values = model._stored:read(name):reshape(weight._shape)
  local function read(range)
    return range and values:reshape({ -1 }):narrow(1, range.skipped + 1, range.count) or values
  end
  each_part(weight, matrices_of(model)[name], read, function(matrix, first, rows)
    local again = Int8.empty(1, rows:size(1), rows:size(2), rows:device())
    again:set(1, 1, rows)
    local held = weight._int8.scales:select(1, matrix):narrow(1, first, again.scales._count)
    if (again.scales - held):abs():max():item() ~= 0 then
      errors.raise("%s: %s has changed in its file since it was loaded, so it cannot be saved", model._name, name)
    end
  end)
  return values
end

return quantize
