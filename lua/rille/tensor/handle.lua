--- A tensor is a Lua table that owns one reference to a storage in C. This file makes and frees them; the other files
--- in this folder add the methods. Nothing here is recorded for autograd.
local async = require("rille.base.async")
local check = require("rille.base.check")
local dtypes = require("rille.tensor.dtypes")
local errors = require("rille.base.errors")
local ffi = require("ffi")
local native = require("rille.base.native")
local shapes = require("rille.tensor.shapes")

local C = native.declare("tensor")

---@class rille.Tensor
---@field _storage any false once freed
---@field _offset integer in elements
---@field _shape integer[]
---@field _strides integer[]
---@field _count integer
---@field _dtype rille.Dtype
---@field _device rille.Device
---@field _edge rille.Edge|false where its gradient goes
---@field _kept boolean no scope frees it
---@operator add(rille.Tensor|number): rille.Tensor
---@operator sub(rille.Tensor|number): rille.Tensor
---@operator mul(rille.Tensor|number): rille.Tensor
---@operator div(rille.Tensor|number): rille.Tensor
---@operator pow(rille.Tensor|number): rille.Tensor
---@operator unm: rille.Tensor
local Tensor = {}

---@type table<string, any>
local metatable = { __name = "tensor", __index = Tensor }

local handle = { Tensor = Tensor, metatable = metatable }

-- The collector cannot see tensor bytes, so it runs whenever they have grown by a share since it last ran.
local MINIMUM_GROWTH = 32 * 2 ^ 20

--- By device: its number in C, its counts of bytes, and the count at which the collector runs next.
---@type table<rille.Device, { code: integer, memory: any, collect_above: number }>
handle.DEVICES = {}
for name, code in pairs({ cpu = C.RILLE_CPU, cuda = C.RILLE_GPU }) do
  handle.DEVICES[name] =
    { code = code, memory = C.rille_host_memory(native.host, code), collect_above = MINIMUM_GROWTH }
end

---@param bytes integer
---@param device rille.Device
---@param create function one of C's
---@param pool? any of the graph that is being recorded
---@return any storage
local function allocate(bytes, device, create, pool)
  local place = handle.DEVICES[device]
  local memory = place.memory
  if memory.live + bytes > place.collect_above then
    collectgarbage()
    place.collect_above = memory.live + bytes + math.max(MINIMUM_GROWTH, memory.live / 8)
  end
  local storage = bytes < 2 ^ 53 and create(native.host, place.code, bytes, pool) or nil
  if storage == nil and bytes < 2 ^ 53 then
    collectgarbage()
    storage = create(native.host, place.code, bytes, pool)
  end
  if storage == nil then
    place.collect_above = MINIMUM_GROWTH
    local text = "out of memory: cannot add a tensor of %.0f MB to the %.0f MB in use on %s (in a recipe, %s)"
    errors.raise(text, bytes / 1e6, memory.live / 1e6, device, async.state().memory_advice or "lower --micro-tokens")
  end
  return storage
end

---@param storage any a reference, which the tensor takes over
---@param offset integer
---@param shape integer[]
---@param strides integer[]
---@param dtype rille.Dtype
---@param device rille.Device
---@return rille.Tensor
local function wrap(storage, offset, shape, strides, dtype, device)
  ffi.gc(storage, C.rille_storage_release)
  if #shape > shapes.MAX_RANK then
    errors.raise("a tensor has at most %d dimensions, got %s", shapes.MAX_RANK, shapes.text(shape))
  end
  local tensor = setmetatable({
    _storage = storage,
    _offset = offset,
    _shape = shape,
    _strides = strides,
    _count = shapes.count(shape),
    _dtype = dtype,
    _device = device,
    _edge = false,
    _kept = false,
  }, metatable)
  local scope = async.state().scope
  if scope then
    scope.count = scope.count + 1
    scope[scope.count] = tensor
  end
  return tensor
end
handle.wrap = wrap

--- Whether the value is a tensor.
---@param value any
---@return boolean
function handle.is_tensor(value)
  return getmetatable(value) == metatable
end

--- Raises unless the value is a tensor that has not been freed.
---@param value any
---@param what string
---@return rille.Tensor
function handle.checked(value, what)
  if getmetatable(value) ~= metatable then
    errors.raise("%s must be a tensor, got %s", what, check.describe(value))
  elseif not value._storage then
    errors.raise("%s was freed, by free() or at the end of a scope (return it, or mark it with keep())", what)
  end
  return value
end

--- A contiguous tensor whose elements are undefined.
---@param shape integer[]
---@param dtype rille.Dtype
---@param device rille.Device
---@return rille.Tensor
function handle.empty(shape, dtype, device)
  local bytes, graph = shapes.count(shape) * dtypes.INFO[dtype].size, async.state().graph
  local storage = allocate(bytes, device, C.rille_storage_create, graph and graph.pool)
  return wrap(storage, 0, shape, shapes.strides(shape), dtype, device)
end

local function create_alone(host, code, bytes)
  return C.rille_storage_create_alone(host, code, bytes)
end

--- The same, for a large one that will be replaced by a larger. A GPU gets its memory back whole.
---@param shape integer[]
---@param dtype rille.Dtype
---@param device rille.Device
---@return rille.Tensor
function handle.alone(shape, dtype, device)
  local storage = allocate(shapes.count(shape) * dtypes.INFO[dtype].size, device, create_alone)
  return wrap(storage, 0, shape, shapes.strides(shape), dtype, device)
end

--- As `empty`, for elements that come from Lua. To a graph that is being recorded, it is a constant.
---@param shape integer[]
---@param dtype rille.Dtype
---@param device rille.Device
---@return rille.Tensor
function handle.constant(shape, dtype, device)
  local storage = allocate(shapes.count(shape) * dtypes.INFO[dtype].size, device, C.rille_storage_create)
  return wrap(storage, 0, shape, shapes.strides(shape), dtype, device)
end

--- A constant on the CPU, with a pointer through which Lua is to fill it.
---@param shape integer[]
---@param dtype rille.Dtype
---@return rille.Tensor
---@return any elements
function handle.to_fill(shape, dtype)
  local tensor = handle.constant(shape, dtype, "cpu")
  return tensor, handle.address(tensor)
end

--- Another handle on the same storage; by default, with the same layout.
---@param base rille.Tensor
---@param shape? integer[]
---@param strides? integer[] contiguous if left out while a shape is given
---@param offset? integer
---@return rille.Tensor
function handle.view(base, shape, strides, offset)
  local storage = C.rille_storage_retain(handle.checked(base, "the tensor")._storage)
  strides = strides or shape and shapes.strides(shape) or base._strides
  return wrap(storage, offset or base._offset, shape or base._shape, strides, base._dtype, base._device)
end

--- A view for one kernel call, which costs less since it owns nothing. Never free it, or let it outlive the tensor.
---@param base rille.Tensor
---@param shape integer[]
---@param strides integer[]
---@return rille.Tensor
function handle.borrow(base, shape, strides)
  return setmetatable({
    _storage = base._storage,
    _offset = base._offset,
    _shape = shape,
    _strides = strides,
    _count = shapes.count(shape),
    _dtype = base._dtype,
    _device = base._device,
  }, metatable)
end

--- A typed pointer to the first element, for a kernel. It keeps nothing alive.
---@param tensor rille.Tensor
---@return any
function handle.address(tensor)
  return ffi.cast(dtypes.INFO[tensor._dtype].pointer, tensor._storage.data) + tensor._offset
end

--- The same for Lua, to read or write the elements now.
---@param tensor rille.Tensor
---@return any
function handle.pointer(tensor)
  if async.state().graph then
    errors.raise("a tensor's elements cannot be read while a graph is recorded: its kernels have not run")
  elseif tensor._device ~= "cpu" then
    errors.raise('%s must be on the CPU here; use to("cpu")', handle.describe(tensor))
  end
  return handle.address(tensor)
end

--- Whether several of its elements are one in memory, so that it cannot be written to.
---@param tensor rille.Tensor
---@return boolean
function handle.is_broadcast(tensor)
  for d, size in ipairs(tensor._shape) do
    if size > 1 and tensor._strides[d] == 0 and tensor._count > 0 then
      return true
    end
  end
  return false
end

--- As messages show it: "f32[2, 3]".
---@param tensor rille.Tensor
---@return string
function handle.describe(tensor)
  return tensor._dtype .. shapes.text(tensor._shape)
end

--- Gives up this handle's share of the storage at once. Views stay valid, and freeing twice is harmless.
function Tensor:free()
  local storage = self._storage
  if storage then
    self._storage = false
    C.rille_storage_release(ffi.gc(storage, nil --[[@as function]]))
  end
end

---@param tensors rille.Tensor[]
function handle.free_all(tensors)
  for _, tensor in ipairs(tensors) do
    tensor:free()
  end
end

--- Marks the tensor so that no scope frees it.
---@return rille.Tensor self
function Tensor:keep()
  self._kept = true
  return self
end

--- The size along each dimension, as a new list.
---@return integer[]
function Tensor:shape()
  return shapes.copy(handle.checked(self, "shape: the tensor")._shape)
end

--- The size along one dimension.
---@param dim integer
---@return integer
function Tensor:size(dim)
  return self._shape[shapes.position(dim, #handle.checked(self, "size: the tensor")._shape, "size: dim")]
end

--- The number of elements.
---@return integer
function Tensor:numel()
  return handle.checked(self, "numel: the tensor")._count
end

--- The type of its elements.
---@return rille.Dtype
function Tensor:dtype()
  return handle.checked(self, "dtype: the tensor")._dtype
end

--- Where its elements are.
---@return rille.Device
function Tensor:device()
  return handle.checked(self, "device: the tensor")._device
end

--- Whether its elements lie in memory in order and without gaps.
---@return boolean
function Tensor:is_contiguous()
  local shape, strides, expected = self._shape, self._strides, 1
  for d = #shape, 1, -1 do
    if shape[d] ~= 1 and strides[d] ~= expected then
      return self._count == 0
    end
    expected = expected * shape[d]
  end
  return true
end

return handle
