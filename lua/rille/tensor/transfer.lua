--- Moving elements between the CPU and the GPU, outside autograd. Uploads return at once, and downloads block.
local async = require("rille.base.async")
local dtypes = require("rille.tensor.dtypes")
local errors = require("rille.base.errors")
local gpu = require("rille.tensor.gpu")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local native = require("rille.base.native")

local C = native.declare("gpu")

local transfer = {}

--- Between contiguous tensors of one dtype on different devices.
---@param to rille.Tensor
---@param from rille.Tensor
local function move_bytes(to, from)
  local move = to._device == "cpu" and C.rille_gpu_download or C.rille_gpu_upload
  to._storage.version = to._storage.version + 1
  local bytes = from._count * dtypes.INFO[from._dtype].size
  gpu.show_notes()
  native.check(move(native.host, handle.address(to), handle.address(from), bytes))
end

---@param to rille.Tensor
---@param from rille.Tensor
local function move(to, from)
  if async.state().graph then
    errors.raise("a tensor's elements cannot be read while a graph is recorded, or moved to another device")
  end
  local source = from:is_contiguous() and handle.view(from) or kernels.copy_of(from)
  move_bytes(to, source)
  source:free()
end

--- The tensor on that device: a view if it is there already, and else a contiguous copy.
---@param tensor rille.Tensor
---@param device rille.Device
---@return rille.Tensor
function transfer.to(tensor, device)
  if tensor._device == device then
    return handle.view(tensor)
  end
  local moved = handle.empty(tensor._shape, tensor._dtype, device)
  move(moved, tensor)
  return moved
end

--- The copy kernel, between any two devices.
---@param to rille.Tensor
---@param from rille.Tensor of the same shape
function transfer.copy(to, from)
  if to._device ~= from._device and to._dtype == from._dtype and to:is_contiguous() then
    return move(to, from)
  end
  local near = transfer.to(from, to._device)
  kernels.get("copy")(to, near)
  near:free()
end

--- Takes over a tensor from `handle.to_fill`, and gives it on that device. To a graph it is still a constant.
---@param filled rille.Tensor
---@param device rille.Device
---@return rille.Tensor
function transfer.placed(filled, device)
  if device == "cpu" then
    return filled
  end
  local placed = handle.constant(filled._shape, filled._dtype, device)
  move_bytes(placed, filled)
  filled:free()
  return placed
end

return transfer
