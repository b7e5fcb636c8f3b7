--- What a GGUF file will hold of a model: its hyperparameters, and for each tensor how it is made from a weight.
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local names = require("rille.models.gguf.names")
local shapes = require("rille.tensor.shapes")
local tables = require("rille.base.tables")

---@class rille.PlannedTensor
---@field name string within its layer
---@field layer? integer from 1
---@field shape integer[]
---@field parameter? string the weight that it is made from
---@field values? number[] or else its elements
---@field edits (fun(weight: rille.Tensor, layer: integer): rille.Tensor)[] one after another

---@class rille.GgufPlan
---@field model rille.Model whose weights are meta tensors
---@field network rille.Network
---@field config rille.ModelConfig of the text model
---@field architecture string llama.cpp's name
---@field metadata rille.GgufMetadata
---@field tensors rille.PlannedTensor[]
---@field context integer the most tokens for which llama.cpp computes what Rille does
---@field notes string[]
---@field ollama_obstacle? string what Ollama, which has its own code for some architectures, would compute otherwise
local Plan = {}
Plan.__index = Plan

---@param model rille.Model
---@param architecture rille.GgufArchitecture
---@return rille.GgufPlan
function Plan.new(model, architecture)
  local network = model._network
  local self = { model = model, network = network, config = network.config, architecture = architecture.name }
  self.metadata, self.tensors, self.notes = {}, {}, {}
  self.context = model.max_length
  setmetatable(self, Plan)
  local weights = tables.overlay(tables.overlay({}, model._weights), model._stored.constants)
  local prefix = model._stored.naming.prefix
  for _, parameter in ipairs(json.keys(weights)) do
    if not parameter:find("%.lora_[AB]%.weight$") then
      local short = parameter:sub(1, #prefix) == prefix and parameter:sub(#prefix + 1) or parameter
      local name, layer = names.of(short, architecture.names or {})
      local is_bias = parameter:find("%.bias$")
      self:need(name and not (is_bias and not name:find(architecture.biases or "^$")), "has no place for " .. parameter)
      local shape = shapes.copy(weights[parameter]._shape)
      table.insert(self.tensors, { name = name, layer = layer, shape = shape, parameter = parameter, edits = {} })
    end
  end
  return self
end

--- Refuses the model unless the condition holds.
---@param condition any
---@param lack string what llama.cpp's architecture does, or has not
function Plan:need(condition, lack)
  if not condition then
    errors.raise("%s cannot be exported: llama.cpp's %s %s", self.model._name, self.architecture, lack)
  end
end

--- Sets one of the architecture's keys, unless the value is nil.
---@param key string
---@param type rille.GgufValueType
---@param value any
function Plan:set(key, type, value)
  self.metadata[self.architecture .. "." .. key] = value ~= nil and { type, value } or nil
end

--- Sets a size that layers may differ in: one number, or else a list.
---@param key string
---@param sizes integer[]
function Plan:set_by_layer(key, sizes)
  if math.min(unpack(sizes)) == math.max(unpack(sizes)) then
    self:set(key, "u32", sizes[1])
  else
    self:set(key, "i32", sizes)
  end
end

--- The tensors whose names match.
---@param pattern string
---@return rille.PlannedTensor[]
function Plan:find(pattern)
  local found = {}
  for _, tensor in ipairs(self.tensors) do
    if tensor.name:find(pattern) then
      table.insert(found, tensor)
    end
  end
  return found
end

--- Has a function change each of those. It must keep the number of elements.
---@param pattern string
---@param edit fun(weight: rille.Tensor, layer: integer): rille.Tensor
function Plan:edit(pattern, edit)
  for _, tensor in ipairs(self:find(pattern)) do
    table.insert(tensor.edits, edit)
  end
end

--- Adds a vector that is no weight.
---@param name string
---@param values number[]
function Plan:add(name, values)
  table.insert(self.tensors, { name = name, shape = { #values }, values = values, edits = {} })
end

--- The attention of the first layer that has one, or of the first of that type.
---@param layer_type? string
---@return rille.AttentionState
function Plan:attention(layer_type)
  for layer, state in ipairs(self.network.states) do
    if state.attention and (not layer_type or self.network.layer_types[layer] == layer_type) then
      return state.attention
    end
  end
  self:need(false, ("needs a layer of %s"):format(layer_type or "attention"))
  return {}
end

--- For each layer, whether it is of that type.
---@param layer_type string
---@return boolean[]
function Plan:layers_of(layer_type)
  return tables.map(self.network.layer_types, function(own)
    return own == layer_type
  end)
end

--- The n for which every nth layer has full attention, and no other.
---@param usual integer the answer where no layer has it, if the model is shorter than that
---@return integer
function Plan:full_attention_period(usual)
  local are_full, period = self:layers_of("full_attention"), nil
  for layer, is_full in ipairs(are_full) do
    period = period or is_full and layer or nil
    self:need(
      is_full == (period ~= nil and layer % period == 0),
      "needs layer_types to repeat, with full_attention last"
    )
  end
  return period or math.max(usual, #are_full + 1)
end

return Plan
