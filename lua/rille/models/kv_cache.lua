--- The paged KV cache's tensors: the keys and values of a network's layers, by slot. engine/pages.lua gives out slots.
local device = require("rille.tensor.device")
local dtypes = require("rille.tensor.dtypes")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local raw = require("rille.tensor.raw")
local task_local = require("rille.base.task_local")

local copy, scatter = kernels.get("copy"), kernels.get("scatter")

---@class rille.KvCache
---@field number integer among this process's caches
---@field capacity integer slots, besides a spare one at its end for padding
---@field package model rille.Model
---@field package tensors table<integer, rille.Tensor> layer l's keys at 2l - 1, values at 2l; [kv_heads, slots, width]
local Cache = {}
Cache.__index = Cache

local DEFAULT_BYTES = 2 ^ 31

local caches_made = 0

---@param network rille.Network
---@param dtype rille.Dtype
---@return integer
function Cache.bytes_per_token(network, dtype)
  return 2 * #network.blocks * network.kv_heads * network.head_dim * dtypes.INFO[dtype].size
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
  return setmetatable({ number = caches_made, capacity = 0, model = model, tensors = {} }, Cache)
end

--- Does nothing if it has this many slots already. A stage of a split model caches its own layers and heads alone.
---@param capacity integer
function Cache:grow(capacity)
  if capacity <= self.capacity then
    return
  end
  local model = self.model
  for i = 1, 2 * #model._network.blocks do
    local kv_heads = model._pass:cached_kv_heads(math.ceil(i / 2))
    if kv_heads then
      local shape = { kv_heads, capacity + 1, model._network.head_dim }
      local old = self.tensors[i]
      local new =
        task_local.with("memory_advice", "lower --cache-tokens", handle.empty, shape, model.dtype, model.device)
      if old then
        copy(raw.narrowed(new, 2, 1, self.capacity), raw.narrowed(old, 2, 1, self.capacity))
        old:free()
      end
      self.tensors[i] = new:keep()
    end
  end
  self.capacity = capacity
end

--- Heads come first in memory, so that attention reads a page of one head as one stretch.
---@param tensor rille.Tensor
---@param rows rille.Tensor
---@param slots rille.Tensor
---@return rille.Tensor
local function write(tensor, rows, slots)
  rows = rows:transpose(1, 2)
  scatter(tensor, handle.view(slots, rows._shape, { 0, 1, 0 }), rows, "set")
  return tensor:transpose(1, 2)
end

--- Puts a layer's new keys and values into their slots, and returns all that it holds, as [slots, kv_heads, width].
---@param layer integer
---@param k rille.Tensor
---@param v rille.Tensor
---@param slots rille.Tensor
---@return rille.Tensor keys
---@return rille.Tensor values
function Cache:store(layer, k, v, slots)
  return write(self.tensors[2 * layer - 1], k, slots), write(self.tensors[2 * layer], v, slots)
end

return Cache
