--- Fused projections: linear layers on one input, such as q, k and v, make one product if their weights are adjacent in
--- memory. They stay separate parameters, and on the CPU their results have the same bits either way.
local Int8 = require("rille.nn.ops.int8")
local Matrix = require("rille.nn.ops.matrix")
local adjacent = require("rille.tensor.adjacent")
local linear = require("rille.nn.ops.linear")
local scope = require("rille.tensor.scope")
local tables = require("rille.base.tables")

local fusion = {}

--- As FUSION_STEP in kernels/fusion.h.
local STEP = 64

--- That field of each item; nil if one lacks it.
---@param items? table[]
---@param key string
---@return any[]?
local function all_of(items, key)
  local values = {}
  for i, item in ipairs(items or {}) do
    values[i] = item[key]
    if not values[i] then
      return nil
    end
  end
  return items and values
end

---@param adapters rille.Layer[]
---@return boolean
local function are_alike(adapters)
  for _, adapter in ipairs(adapters) do
    -- Products in bf16 take two ranks at a time.
    if adapter.rank ~= adapters[1].rank or adapter.scale ~= adapters[1].scale or adapter.rank % 2 ~= 0 then
      return false
    end
  end
  return true
end

--- Makes the weights of two or three layers adjacent, and their adapters', if their sizes allow a fused product.
---@param layers rille.Layer[]
function fusion.prepare(layers)
  for i = 1, #layers - 1 do
    if layers[i].weight._shape[1] % STEP ~= 0 then
      return
    end
  end
  local function place(items, ...)
    for _, key in ipairs({ ... }) do
      local tensors = all_of(items, key)
      if tensors then
        adjacent.make(tensors)
      end
    end
  end
  local int8, adapters = all_of(all_of(layers, "weight"), "_int8"), all_of(layers, "adapter")
  place(int8, "codes", "scales")
  place(layers, "bias", not int8 and "weight" or nil)
  if adapters and are_alike(adapters) then
    place(adapters, "a", "b")
    place(all_of(adapters, "initial"), "a", "b")
  end
end

---@param weights rille.Tensor[]
---@return rille.Matrix?
local function joined_matrix(weights)
  local int8 = all_of(weights, "_int8")
  if int8 then
    return Int8.joined(int8)
  end
  local whole = adjacent.whole(weights, 1)
  return whole and Matrix.of(whole)
end

--- The layers as one, and the parameters that are in force in each; nil unless all of those are adjacent.
---@param layers rille.Layer[]
---@return rille.Projection?
---@return any[]? parameters
local function joined(layers)
  local weights = all_of(layers, "weight")
  local all = weights and { matrix = joined_matrix(weights), widths = {} } ---@type any
  if not (all and all.matrix) then
    return nil
  end
  local parameters, terms, present = {}, {}, {}
  for i, layer in ipairs(layers) do
    local a, b
    if layer.adapter then
      a, b, all.scale = layer.adapter()
    end
    all.widths[i], terms[i] = layer.weight._shape[1], { bias = layer.bias, a = a, b = b }
    tables.overlay(present, terms[i])
    table.move({ layer.weight, layer.bias, a, b }, 1, 4, 4 * i - 3, parameters)
  end
  for key in pairs(present) do
    local tensors = all_of(terms, key)
    all[key] = tensors and adjacent.whole(tensors, 1)
    if not all[key] then
      return nil
    end
  end
  all.outputs = tables.sum(all.widths)
  return all, parameters
end

---@param layers rille.Layer[]
---@param x rille.Tensor
---@return rille.Tensor[]?
local function project_joined(layers, x)
  local all, parameters = joined(layers)
  return parameters and { linear.project(x, nil, all, unpack(parameters, 1, 4 * #layers)) }
end

--- Each layer's result. Those of a fused product are views of its columns.
---@param layers rille.Layer[]
---@param x rille.Tensor
---@return rille.Tensor ...
function fusion.project(layers, x)
  return unpack(scope(project_joined, layers, x) or tables.map(layers, function(layer)
    return layer(x)
  end))
end

return fusion
