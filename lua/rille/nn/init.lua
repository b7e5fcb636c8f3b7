--- `rille.nn`: layers, which are callable tables that hold their tensors, so that a network is any table of layers.
local autograd = require("rille.tensor.autograd")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local linear = require("rille.nn.ops.linear")
local ops = require("rille.nn.ops")
local scope = require("rille.tensor.scope")
local tensors = require("rille.tensor")

local nn = {}

--- A table of tensors and layers, which is called like a function.
---@class rille.Layer
---@field weight rille.Tensor
---@field bias? rille.Tensor
---@field [string|integer] any
---@overload fun(...): rille.Tensor

--- A kind of layer: `nn.layer(forward)` gives a function that turns a table of fields into a callable layer.
---@param forward fun(layer: any, ...): ...
---@return fun(fields: table): rille.Layer
function nn.layer(forward)
  local metatable = { __name = "layer", __call = check.type(forward, "function", "layer: forward") }
  return function(fields)
    return setmetatable(fields, metatable)
  end
end

--- A new trainable tensor that no scope frees.
---@param make fun(): rille.Tensor
---@param dtype? rille.Dtype
---@return rille.Tensor
local function parameter(make, dtype)
  local tensor = autograd.no_grad(scope, function()
    return make():to(check.one_of(dtype or "f32", { "f32", "bf16" }, "a layer's dtype"))
  end)
  return tensor:requires_grad(true):keep()
end

---@param shape integer[]
---@param value number
---@param dtype? rille.Dtype
---@return rille.Tensor
local function constant_parameter(shape, value, dtype)
  return tensors.full(shape, value, { dtype = dtype, requires_grad = true }):keep()
end

--- A linear layer's `adapter` (see models/lora.lua) gives the matrices that are in force, and their scale.
---@param layer rille.Layer
---@param x rille.Tensor
---@param residual? rille.Tensor
---@return rille.Tensor
local function project(layer, x, residual)
  local a, b, scale
  if layer.adapter then
    a, b, scale = layer.adapter()
  end
  return linear.apply(x, layer.weight, layer.bias, layer.in_out and true or false, residual, a, b, scale)
end

---@param layer rille.Layer
---@param x rille.Tensor
---@return rille.Tensor
local function gated(layer, x)
  return ops.swiglu(layer.gate(x), layer.up(x))
end

--- Layers around tensors that exist already, such as a checkpoint's: `nn.wrap.Linear({ weight = w })`. It has each kind
--- of layer.
---@type table<string, fun(fields: table): rille.Layer>
nn.wrap = {
  Linear = nn.layer(function(layer, x)
    return project(layer, x)
  end),
  Embedding = nn.layer(function(layer, ids)
    return layer.weight:index_select(1, ids)
  end),
  RMSNorm = nn.layer(function(layer, x)
    return ops.rms_norm(x, layer.weight, layer.eps)
  end),
  LayerNorm = nn.layer(function(layer, x)
    return ops.layer_norm(x, layer.weight, layer.bias, layer.eps)
  end),
  GatedMLP = nn.layer(function(layer, x)
    return layer.down(gated(layer, x))
  end),
  Sequential = nn.layer(function(layers, x)
    for _, layer in ipairs(layers) do
      x = type(layer) == "string" and x[layer](x) or layer(x)
    end
    return x
  end),
}

local LINEAR, GATED_MLP = getmetatable(nn.wrap.Linear({})), getmetatable(nn.wrap.GatedMLP({}))

--- residual + layer(x). Linear and GatedMLP add it as they multiply.
---@param residual rille.Tensor
---@param layer rille.Layer|function
---@param x rille.Tensor
---@return rille.Tensor
function nn.add(residual, layer, x)
  if getmetatable(layer) == GATED_MLP then
    return nn.add(residual, layer.down, gated(layer --[[@as rille.Layer]], x))
  end
  return getmetatable(layer) == LINEAR and project(layer --[[@as rille.Layer]], x, residual) or residual + layer(x)
end

--- x · weightᵀ + bias. The weight starts uniform within ±1/sqrt(inputs), and the bias, unless it is false, at 0.
---@param inputs integer
---@param outputs integer
---@param options? { bias: boolean?, dtype: rille.Dtype?, seed: integer? }
---@return rille.Layer
function nn.Linear(inputs, outputs, options)
  options = check.options(options, { "bias", "dtype", "seed" }, "Linear")
  local shape = { check.integer(outputs, "Linear: outputs", 1), check.integer(inputs, "Linear: inputs", 1) }
  return nn.wrap.Linear({
    weight = parameter(function()
      return (tensors.rand(shape, { seed = options.seed }) * 2 - 1) / math.sqrt(inputs)
    end, options.dtype),
    bias = options.bias ~= false and constant_parameter({ outputs }, 0, options.dtype) or nil,
  })
end

--- Looks up ids, which count from 0. The weight starts standard normal.
---@param count integer
---@param width integer
---@param options? { dtype: rille.Dtype?, seed: integer? }
---@return rille.Layer
function nn.Embedding(count, width, options)
  options = check.options(options, { "dtype", "seed" }, "Embedding")
  local shape = { check.integer(count, "Embedding: count", 1), check.integer(width, "Embedding: width", 1) }
  return nn.wrap.Embedding({
    weight = parameter(function()
      return tensors.randn(shape, { seed = options.seed })
    end, options.dtype),
  })
end

--- RMS norm over the last dimension. The weight starts at 1, and eps is 1e-6 by default.
---@param width integer
---@param options? { eps: number?, dtype: rille.Dtype? }
---@return rille.Layer
function nn.RMSNorm(width, options)
  options = check.options(options, { "eps", "dtype" }, "RMSNorm")
  local shape = { check.integer(width, "RMSNorm: width", 1) }
  return nn.wrap.RMSNorm({ weight = constant_parameter(shape, 1, options.dtype), eps = options.eps })
end

--- Layer norm over the last dimension. The weight starts at 1 and the bias at 0, and eps is 1e-5 by default.
---@param width integer
---@param options? { eps: number?, dtype: rille.Dtype? }
---@return rille.Layer
function nn.LayerNorm(width, options)
  options = check.options(options, { "eps", "dtype" }, "LayerNorm")
  local shape = { check.integer(width, "LayerNorm: width", 1) }
  local weight, bias = constant_parameter(shape, 1, options.dtype), constant_parameter(shape, 0, options.dtype)
  return nn.wrap.LayerNorm({ weight = weight, bias = bias, eps = options.eps })
end

--- down(silu(gate(x)) * up(x)), with no biases.
---@param width integer
---@param inner integer
---@param options? { dtype: rille.Dtype? }
---@return rille.Layer
function nn.GatedMLP(width, inner, options)
  local each = { bias = false, dtype = check.options(options, { "dtype" }, "GatedMLP").dtype }
  local gate, up = nn.Linear(width, inner, each), nn.Linear(width, inner, each)
  return nn.wrap.GatedMLP({ gate = gate, up = up, down = nn.Linear(inner, width, each) })
end

--- Applies each in turn: a layer, a function, or the name of a tensor method such as "tanh".
---@param layers (rille.Layer|function|string)[]
---@return rille.Layer
function nn.Sequential(layers)
  if type(layers) ~= "table" or getmetatable(layers) or #layers == 0 and next(layers) then
    errors.raise("Sequential: needs a list such as { first, second }, got %s", check.describe(layers))
  end
  for i, layer in ipairs(layers) do
    local metatable = getmetatable(layer)
    if not (type(layer) == "function" or handle.Tensor[layer] or metatable and metatable.__call) then
      errors.raise("Sequential: entry %d is %s, not a layer, a function or a tensor method", i, check.describe(layer))
    end
  end
  return nn.wrap.Sequential({ unpack(layers) })
end

--- Iterates over (name, tensor) for the tensors in a table, at any depth, that require a gradient. Names are the
--- keys joined by dots, and come sorted; a tensor that appears twice comes once, under its first name.
---@param network table
---@return fun(): string?, rille.Tensor?
function nn.parameters(network)
  local found, inside = {}, {}
  local function visit(value, name)
    if tensors.is_tensor(value) then
      if value:requires_grad() then
        table.insert(found, { name = name, tensor = value })
      end
    elseif type(value) == "table" and not inside[value] then
      inside[value] = true
      for key, item in pairs(value) do
        if type(key) == "string" or type(key) == "number" then
          visit(item, name and name .. "." .. key or tostring(key))
        end
      end
      inside[value] = nil
    end
  end
  if tensors.is_tensor(network) then
    errors.raise("parameters: needs a table of tensors, such as { w }, not a tensor")
  end
  visit(check.type(network, "table", "parameters: the network"))
  table.sort(found, function(a, b)
    return a.name < b.name
  end)
  local index, given = 0, {}
  return function()
    repeat
      index = index + 1
    until not (found[index] and given[found[index].tensor])
    if found[index] then
      given[found[index].tensor] = true
      return found[index].name, found[index].tensor
    end
  end
end

return nn
