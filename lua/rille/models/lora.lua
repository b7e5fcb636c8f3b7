--- LoRA: a frozen linear layer gives W·x + (alpha / rank)·B·A·x, and only A [rank, inputs] and B [outputs, rank] learn.
--- For a stack of experts, A and B are stacks too.
local async = require("rille.base.async")
local autograd = require("rille.tensor.autograd")
local check = require("rille.base.check")
local create = require("rille.tensor.create")
local deferred = require("rille.tensor.deferred")
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local nn = require("rille.nn")
local rounding = require("rille.tensor.rounding")
local task_local = require("rille.base.task_local")
local transfer = require("rille.tensor.transfer")

local lora = {}

--- Clear of the streams that shuffle the data under the same seed.
local FIRST_STREAM = 2 ^ 39

---@class rille.Tensor
---@field _frozen_by_lora? boolean for an older optimizer to notice

---@alias rille.LoraSettings { rank: integer, alpha: number }
---@alias rille.AdapterChoice boolean|"initial"
---@alias rille.LoraPair { a: rille.Tensor, b: rille.Tensor, rank: integer, alpha: number }
---@alias rille.LoraMatrices table<string, rille.LoraPair> by the name of their layer

--- Gives A, B and their scale, or nothing while it is switched off.
local Adapter = nn.layer(function(adapter)
  local choice, matrices = async.state().adapter_choice, adapter
  if choice == "initial" then
    matrices = adapter.initial
  end
  if choice ~= false and matrices then
    return matrices.a, matrices.b, adapter.scale
  end
end)

---@param a rille.Tensor
---@param b rille.Tensor
---@param settings { rank: integer, alpha: number } the layer's own
---@return rille.Layer
function lora.adapter(a, b, settings)
  local rank, alpha = settings.rank, settings.alpha
  return Adapter({ a = a, b = b, rank = rank, alpha = alpha, scale = alpha / rank })
end

--- The block with its adapters off, or as they were loaded. The switch is part of the function, so it holds when
--- backward recomputes it.
---@param block function
---@param choice? rille.AdapterChoice
---@return function
function lora.switched(block, choice)
  if choice == nil or choice == true then
    return block
  end
  return function(...)
    return task_local.with("adapter_choice", choice, block, ...)
  end
end

---@param layer rille.Layer
---@return integer inputs
---@return integer outputs
function lora.sizes(layer)
  return layer.weight:size(layer.in_out and 1 or -1), layer.weight:size(layer.in_out and 2 or -2)
end

--- The shapes of a layer's A and B.
---@param layer rille.Layer
---@param rank integer
---@return integer[]
---@return integer[]
function lora.shapes(layer, rank)
  local inputs, outputs = lora.sizes(layer)
  if layer.experts then
    return { layer.experts, rank, inputs }, { layer.experts, outputs, rank }
  end
  return { rank, inputs }, { outputs, rank }
end

--- The names of a layer's A and B among the model's parameters, which are PEFT's.
---@param name string
---@return string
---@return string
function lora.names(name)
  return name .. ".lora_A.weight", name .. ".lora_B.weight"
end

--- Freezes the model's weights but a score head, and gives the layers these adapters.
---@param model rille.BaseModel
---@param settings rille.LoraSettings
---@param matrices rille.LoraMatrices
function lora.attach(model, settings, matrices)
  if model.lora then
    errors.raise("%s has adapters already; to start from them, save the merged model and load that", model._name)
  end
  model._pass:check_can_add_adapters()
  local head = model._network.head
  for _, weight in pairs(model._weights) do
    local is_trained = head ~= nil and head.is_score == true and weight == head.weight
    weight:zero_grad()
    weight:requires_grad(is_trained)
    weight._frozen_by_lora = not is_trained
  end
  local function parameter(name, values)
    local weight = rounding.to(transfer.to(values, model.device), model.dtype, name):requires_grad(true):keep()
    weight._parameter_name = name
    model._weights[name] = weight
    model._lock:guard(weight)
    return weight
  end
  for name, pair in pairs(matrices) do
    local name_a, name_b = lora.names(name)
    model._linears[name].adapter = lora.adapter(parameter(name_a, pair.a), parameter(name_b, pair.b), pair)
  end
  model.lora = settings
end

--- New adapters for every linear layer: A is uniform within ±1/sqrt(inputs), and B is zero.
---@param model rille.BaseModel
---@param options { rank: integer, alpha: number?, seed: integer? }
---@return rille.LoraSettings
---@return rille.LoraMatrices
function lora.initial(model, options)
  options = check.options(options, { "rank", "alpha", "seed" }, "add_lora")
  local rank = check.integer(options.rank, "add_lora: rank", 1, 4096)
  local alpha = check.number(options.alpha or (2 * rank), "add_lora: alpha", 1e-9)
  local seed = check.integer(options.seed or 0, "add_lora: seed")
  local matrices = {}
  local names = {}
  for _, name in ipairs(json.keys(model._linears)) do
    if not model._linears[name].is_left_alone then
      table.insert(names, name)
    end
  end
  for i, name in ipairs(names) do
    local shape_a, shape_b = lora.shapes(model._linears[name], rank)
    local uniform = create.rand(shape_a, { seed = seed, stream = FIRST_STREAM + i })
    local a = (uniform * 2 - 1) / math.sqrt(shape_a[#shape_a])
    matrices[name] = { a = a, b = create.zeros(shape_b), rank = rank, alpha = alpha }
  end
  return { rank = rank, alpha = alpha }, matrices
end

--- What a layer's adapter adds to its weight.
---@param layer rille.Layer
---@param a rille.Tensor
---@param b rille.Tensor
---@return rille.Tensor
function lora.change(layer, a, b)
  local change = b:matmul(a) * layer.adapter.scale
  return layer.in_out and change:transpose(1, 2) or change
end

---@param model rille.BaseModel
---@param name string of a layer with an adapter
---@return rille.Tensor
local function merged_weight(model, name)
  local function full(key)
    return model._pass:full_weight(key):to("f32")
  end
  local layer = model._linears[name]
  local name_a, name_b = lora.names(name)
  local exact = full(layer.weight._parameter_name) + lora.change(layer, full(name_a), full(name_b))
  return rounding.to(exact, model.dtype, layer.weight._parameter_name)
end

--- The weights of the same model without adapters, to be saved one at a time.
---@param model rille.BaseModel
---@return table<string, rille.DeferredTensor>
function lora.merged(model)
  local weights = {}
  for name, weight in pairs(model._weights) do
    weights[name] = deferred.new(weight._shape, weight._dtype, function()
      return model._pass:full_weight(name)
    end)
  end
  for name, layer in pairs(model._linears) do
    if layer.adapter then
      local name_a, name_b = lora.names(name)
      weights[layer.weight._parameter_name] = deferred.new(layer.weight._shape, model.dtype, function()
        return autograd.no_grad(merged_weight, model, name)
      end)
      weights[name_a], weights[name_b] = nil, nil
    end
  end
  return weights
end

return lora
