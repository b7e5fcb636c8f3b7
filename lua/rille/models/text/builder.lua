--- What most families share outside their blocks: the usual sizes, the embedding, the last norm and the head.
local Head = require("rille.models.head")
local Parts = require("rille.models.text.parts")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local linear = require("rille.nn.ops.linear")
local ops = require("rille.nn.ops")
local rotary = require("rille.models.rotary")
local tensors = require("rille.tensor")

---@class rille.Builder: rille.NetworkSource
---@field hidden_size integer
---@field layers integer
---@field heads integer
---@field kv_heads integer
---@field head_dim integer
---@field eps number of its RMS norms
---@field norm_offset? number they scale by this plus their weight
---@field max_length integer
---@field fused rille.Layer[][] as the network has it
---@field package config_keys? table
---@field package types? string[] of its layers
local Builder = {}
Builder.__index = Builder

---@param source rille.NetworkSource
---@param options? { eps_key: string?, norm_offset: number? }
---@return rille.Builder
function Builder.new(source, options)
  options = options or {}
  local self = setmetatable(source, Builder) --[[@as rille.Builder]]
  local config = source.config
  self.hidden_size = config:size("hidden_size")
  self.layers = config:size("num_hidden_layers")
  self.heads = config:size("num_attention_heads")
  self.kv_heads = config:size("num_key_value_heads", self.heads)
  self.head_dim = config:size("head_dim", math.floor(self.hidden_size / self.heads))
  self.eps = config:number(options.eps_key or "rms_norm_eps")
  self.norm_offset = options.norm_offset
  self.fused = {}
  self.max_length = config:size("max_position_embeddings")
  config:require_multiple("num_attention_heads", self.heads, "num_key_value_heads", self.kv_heads)
  return self
end

--- Each layer's type, as `layer_types` lists them or else by the family's rule.
---@param known string[]
---@param by_default fun(layer: integer): string
---@return string[]
function Builder:layer_types(known, by_default)
  local listed = self.config:list("layer_types", self.layers, function(name, what)
    return check.one_of(name, known, what)
  end)
  local types = {}
  for layer = 1, self.layers do
    types[layer] = listed and listed[layer] or by_default(layer)
  end
  self.types = types
  return types
end

--- The sliding window of a family whose layers all have the same, if there is one.
---@param is_on? boolean
---@return integer?
function Builder:common_window(is_on)
  local window = is_on ~= false and self.config:get("sliding_window") and self.config:size("sliding_window") or nil
  local only = window and "sliding_attention" or "full_attention"
  self:layer_types({ only }, function()
    return only
  end)
  return window
end

--- The rope of one section of the config.
---@param section rille.ModelConfig
---@param options? { head_dim: integer?, may_be_partial: boolean? }
---@return rille.Rope
---@return rille.ModelConfig parameters
function Builder:rope_of(section, options)
  options = options or {}
  local parameters = rotary.parameters(section, self.config, options.may_be_partial)
  local head_dim, positions = options.head_dim or self.head_dim, self.config:size("max_position_embeddings")
  local rope, max_length = rotary.new(parameters, head_dim, positions, self.longest, self.weights.device)
  self.max_length = math.min(self.max_length, max_length)
  return rope, parameters
end

--- The rope of a family that has one for each type of layer.
---@param layer_type string
---@param head_dim? integer
---@return rille.Rope
function Builder:rope_of_type(layer_type, head_dim)
  local all = rotary.section(self.config)
  local section = all:section(layer_type) or errors.raise("%s has no rope parameters for %s", all.place, layer_type)
  ---@cast section -nil
  return (self:rope_of(section, { head_dim = head_dim }))
end

--- The rope of a family that has only one.
---@param options? { may_be_partial: boolean?, head_dim: integer? }
---@return rille.Rope
---@return rille.ModelConfig parameters
function Builder:rope(options)
  local rope, parameters = self:rope_of(rotary.section(self.config), options)
  if not self.is_wrapped then
    self.config_keys = rotary.in_both_spellings(parameters, self.config)
  end
  return rope, parameters
end

--- A constant in the model's dtype. A scale is rounded to that, as in transformers.
---@param value number
---@param size? integer
---@return rille.Tensor
function Builder:constant(value, size)
  return tensors.full({ size or 1 }, value, { dtype = self.weights.dtype, device = self.weights.device }):keep()
end

--- An RMS norm.
---@param name string
---@param size integer
---@param options? { is_per_head: boolean?, offset: number? }
---@return fun(x: rille.Tensor): rille.Tensor
function Builder:norm(name, size, options)
  options = options or {}
  local offset, eps = options.offset or self.norm_offset, self.eps
  local settings = { is_per_head = options.is_per_head, fill = 1 - (offset or 0) }
  local weight = self.weights:take(self.prefix .. name .. ".weight", { size }, settings)
  return function(x)
    return ops.rms_norm(x, weight, eps, offset)
  end
end

--- An RMS norm with a fixed scale in place of a weight.
---@param size integer
---@param scale number
---@param eps? number
---@return fun(x: rille.Tensor): rille.Tensor
function Builder:plain_norm(size, scale, eps)
  local zeros = self:constant(0, size)
  return function(x)
    return ops.rms_norm(x, zeros, eps or self.eps, scale)
  end
end

---@class rille.NetworkOptions
---@field norm? string the name of the last one
---@field embedding_scale? number
---@field soft_cap? number of the logits
---@field layer_inputs? fun(ids: rille.Tensor, x: rille.Tensor): ... one tensor for each layer

---@param block_of fun(layer: rille.Parts): fun(x: rille.Tensor, mixer: rille.Mixer): rille.Tensor
---@param options? rille.NetworkOptions
---@return rille.Network
function Builder:network(block_of, options)
  options = options or {}
  local shape = { self.config:size("vocab_size"), self.hidden_size }
  local embedding = self.weights:take(self.prefix .. "embed_tokens.weight", shape)
  local scale = options.embedding_scale and self:constant(options.embedding_scale)
  local network = { blocks = {}, states = {}, saved_per_token = 0, heads = self.heads, hidden_size = self.hidden_size }
  network.embedding, network.fused = embedding, self.fused
  network.links_blocks = options.layer_inputs ~= nil
  function network.embed(ids)
    local x = linear.rows(embedding, ids)
    x = scale and x * scale or x
    if options.layer_inputs then
      return x, options.layer_inputs(ids, x)
    end
    return x
  end
  for number = 1, self.layers do
    local layer = Parts.new(self, number)
    network.blocks[number], network.states[number] = block_of(layer), layer.state
    network.saved_per_token = network.saved_per_token + layer.saved / self.layers
    network.has_fixed_states = network.has_fixed_states or layer.state.tail ~= nil or layer.state.matrix ~= nil
    local attention = layer.state.attention
    if attention and attention.window then
      network.window = math.max(network.window or 0, attention.window)
    end
    if attention and attention.keys_from then
      network.states[attention.keys_from].attention.is_shared = true
      network.links_blocks = true
    end
  end
  network.norm = self:norm(options.norm or "norm", self.hidden_size)
  network.head = Head.of(self, embedding, options.soft_cap)
  network.max_length, network.config_keys = self.max_length, self.config_keys
  network.layer_types, network.eps = self.types, self.eps
  return network
end

return Builder
