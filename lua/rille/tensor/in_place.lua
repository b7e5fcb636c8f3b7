--- Writing into a tensor. These methods end in "_", return the tensor, and are never recorded.
local autograd = require("rille.tensor.autograd")
local create = require("rille.tensor.create")
local dtypes = require("rille.tensor.dtypes")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local raw = require("rille.tensor.raw")
local scope = require("rille.tensor.scope")
local transfer = require("rille.tensor.transfer")

---@class rille.Tensor
local Tensor = handle.Tensor

local binary = kernels.get("binary")

---@param target rille.Tensor
---@param source any
---@param what string
---@return rille.Tensor
local function source_for(target, source, what)
  local is_tensor = handle.is_tensor(source)
  if autograd.is_recording() and (target._edge or is_tensor and source._edge) then
    errors.raise("%s: a write is not differentiable; use rille.no_grad, or detach the tensor", what)
  elseif not is_tensor then
    return raw.constant(create.element(source, target._dtype, what), target._shape, target._dtype, target._device)
  end
  -- A source that overlaps the target would be read after it was written.
  local overlaps = handle.checked(source, what .. ": the source")._storage == target._storage
  return raw.expanded(overlaps and kernels.copy_of(source) or source, target._shape, what)
end

---@param what string
---@param op? string of the binary kernel
---@return fun(self: rille.Tensor, source: rille.Operand): rille.Tensor
local function writer(what, op)
  local function write(target, source)
    source = source_for(handle.checked(target, what .. ": the tensor"), source, what)
    if not op then
      transfer.copy(target, source)
    elseif not dtypes.is_floating(target._dtype) and (op == "div" or dtypes.is_floating(source._dtype)) then
      errors.raise("%s: %s cannot hold a floating result", what, handle.describe(target))
    else
      binary(target, target, source, op)
    end
  end
  return function(target, source)
    scope(write, target, source)
    return target
  end
end

--- Overwrites the elements with those of `source`, from any device, and returns the tensor. No write is recorded, so a
--- tensor that requires a gradient needs `rille.no_grad` or `detach`.
Tensor.copy_ = writer("copy_")
--- Sets every element, and returns the tensor.
Tensor.fill_ = writer("fill_")
--- Adds in place, and returns the tensor.
Tensor.add_ = writer("add_", "add")
--- Subtracts in place, and returns the tensor.
Tensor.sub_ = writer("sub_", "sub")
--- Multiplies in place, and returns the tensor.
Tensor.mul_ = writer("mul_", "mul")
--- Divides in place, and returns the tensor.
Tensor.div_ = writer("div_", "div")
