--- The tensors in which the engine keeps its sequences' past, as each layer declares it. They lie in three pools of
--- slots: `full` and `window` have keys and values by token, and `state` has what a sequence needs once. The engine
--- gives out the slots.
local device = require("rille.tensor.device")
local dtypes = require("rille.tensor.dtypes")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local raw = require("rille.tensor.raw")
local shapes = require("rille.tensor.shapes")
local task_local = require("rille.base.task_local")

local copy = kernels.get("copy")

--- A number for each pool.
---@alias rille.ByPool { full: integer, window: integer, state: integer }

---@class rille.KvCache
---@field number integer among this process's caches
---@field capacity rille.ByPool slots. A pool of keys has a spare one more at its end, for padding
---@field layers table<string, rille.Tensor>[] each layer's `keys` and `values`, `tail` or `matrix`
---@field package model rille.Model
local Cache = {}
Cache.__index = Cache

local DEFAULT_BYTES = 2 ^ 31

local caches_made = 0

--- The tensors that a layer needs, by name, with the shape of one slot.
---@param state rille.LayerState
---@param dtype rille.Dtype
---@param ranks integer of tensor parallelism
---@return table<string, { pool: string, shape: integer[], dtype: rille.Dtype }>
local function parts_of(state, dtype, ranks)
  local parts, attention = {}, state.attention
  if attention and not attention.keys_from then
    local heads = attention.is_split and math.ceil(attention.kv_heads / ranks) or attention.kv_heads
    parts.keys =
      { pool = attention.window and "window" or "full", shape = { heads, attention.head_dim }, dtype = dtype }
    parts.values = parts.keys
  end
  parts.tail = state.tail and { pool = "state", shape = state.tail, dtype = dtype }
  parts.matrix = state.matrix and { pool = "state", shape = state.matrix, dtype = "f32" }
  return parts
end

--- The bytes of one slot.
---@param network rille.Network
---@param dtype rille.Dtype
---@return rille.ByPool
function Cache.slot_bytes(network, dtype)
  local bytes = { full = 0, window = 0, state = 0 }
  for _, state in ipairs(network.states) do
    for _, part in pairs(parts_of(state, dtype, 1)) do
      bytes[part.pool] = bytes[part.pool] + shapes.count(part.shape) * dtypes.INFO[part.dtype].size
    end
  end
  return bytes
end

--- The unit of the option `cache_tokens`: one token's keys and values in every layer.
---@param network rille.Network
---@param dtype rille.Dtype
---@return integer
function Cache.bytes_per_token(network, dtype)
  local bytes = Cache.slot_bytes(network, dtype)
  return math.max(1, bytes.full + bytes.window)
end

--- How many of `cache_tokens` a slot counts as.
---@param network rille.Network
---@param dtype rille.Dtype
---@return rille.ByPool
function Cache.slot_tokens(network, dtype)
  local tokens = Cache.slot_bytes(network, dtype)
  for pool, bytes in pairs(tokens) do
    tokens[pool] = bytes / Cache.bytes_per_token(network, dtype)
  end
  return tokens
end

--- How far a cache may grow, unless the user says.
---@param network rille.Network
---@param dtype rille.Dtype
---@param place rille.Device
---@return integer
function Cache.default_tokens(network, dtype, place)
  return math.floor(math.max(DEFAULT_BYTES, device.dedicated_bytes(place) / 8) / Cache.bytes_per_token(network, dtype))
end

---@param model rille.Model
---@return rille.KvCache
function Cache.new(model)
  caches_made = caches_made + 1
  local fields = { number = caches_made, capacity = { full = 0, window = 0, state = 0 }, model = model, layers = {} }
  for layer = 1, #model._network.states do
    fields.layers[layer] = {}
  end
  return setmetatable(fields, Cache)
end

--- Heads come first in memory, so that attention reads a page of one head as one stretch.
---@param old? rille.Tensor
---@param part { pool: string, shape: integer[], dtype: rille.Dtype }
---@param capacity integer
---@param place rille.Device
---@return rille.Tensor
local function enlarged(old, part, capacity, place)
  local shape, dim = { part.shape[1], capacity + 1, part.shape[2] }, 2
  if part.pool == "state" then
    shape, dim = { capacity, unpack(part.shape) }, 1
  end
  local new = task_local.with("memory_advice", "lower --cache-tokens", handle.alone, shape, part.dtype, place)
  if old then
    copy(raw.narrowed(new, dim, 1, old._shape[dim]), old)
    old:free()
  end
  return new:keep()
end

--- Frees all that it holds.
function Cache:clear()
  for layer, tensors in ipairs(self.layers) do
    for _, tensor in pairs(tensors) do
      tensor:free()
    end
    self.layers[layer] = {}
  end
  self.capacity = { full = 0, window = 0, state = 0 }
end

--- Does nothing if the pool has this many slots already. A stage of a split model has its own layers and heads alone.
---@param pool string
---@param capacity integer
function Cache:grow(pool, capacity)
  if capacity <= self.capacity[pool] then
    return
  end
  local model = self.model
  for layer, state in ipairs(model._network.states) do
    local ranks, tensors = model._pass:sampling_ranks(layer), self.layers[layer]
    for name, part in pairs(parts_of(state, model.dtype, ranks or 1)) do
      if ranks and part.pool == pool then
        tensors[name] = enlarged(tensors[name], part, capacity, model.device)
      end
    end
  end
  self.capacity[pool] = capacity
end

--- All that a layer holds, as [slots, kv_heads, head_dim].
---@param layer integer
---@return rille.Tensor keys
---@return rille.Tensor values
function Cache:keys_and_values(layer)
  return self.layers[layer].keys:transpose(1, 2), self.layers[layer].values:transpose(1, 2)
end

return Cache
