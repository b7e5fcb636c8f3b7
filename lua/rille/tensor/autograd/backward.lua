--- The backward pass, and the tensor methods that deal with gradients. Ops run latest first, so gradients always add
--- up in the same order.
local async = require("rille.base.async")
local autograd = require("rille.tensor.autograd")
local check = require("rille.base.check")
local device = require("rille.tensor.device")
local dtypes = require("rille.tensor.dtypes")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local raw = require("rille.tensor.raw")
local scope = require("rille.tensor.scope")
local shapes = require("rille.tensor.shapes")

---@class rille.Tensor
local Tensor = handle.Tensor

---@class rille.BackwardPass
---@field waiting rille.OpContext[] the calls that have a gradient, in the order in which they were recorded
---@field grads table<rille.OpContext, table<integer, rille.Tensor>>
local Pass = {}
Pass.__index = Pass

---@param context rille.OpContext
function Pass:enqueue(context)
  context:_check_unreleased()
  local place = #self.waiting + 1
  while place > 1 and self.waiting[place - 1]._order > context._order do
    place = place - 1
  end
  table.insert(self.waiting, place, context)
  self.grads[context] = {}
end

---@param edge rille.Edge
---@param grad rille.Tensor
function Pass:add(edge, grad)
  if grad._device ~= edge.device then
    errors.raise("backward: a gradient is on %s, but its tensor is on %s", grad._device, edge.device)
  elseif not edge.context then
    edge.grad = edge.grad and raw.add(edge.grad, edge.grad, grad) or kernels.copy_of(grad, "f32"):keep()
    return
  end
  if not self.grads[edge.context] then
    self:enqueue(edge.context)
  end
  local grads = self.grads[edge.context]
  local earlier = grads[edge.slot]
  if earlier then
    grads[edge.slot] = raw.add(handle.empty(edge.shape, edge.dtype, edge.device), earlier, grad):keep()
    earlier:free()
  else
    grads[edge.slot] = (grad._dtype == edge.dtype and handle.view(grad) or kernels.copy_of(grad, edge.dtype)):keep()
  end
end

---@param values table? a list with holes
local function free_all(values)
  for _, value in pairs(values or {}) do
    if handle.is_tensor(value) and not rawget(value, "_is_meta") then
      value:free()
    end
  end
end

---@param context rille.OpContext
function Pass:run(context)
  local grads, name = self.grads[context], context._op.name
  context._pass = self
  local returned = { context._op.backward(context, unpack(grads, 1, table.maxn(context._results))) }
  for index = 1, table.maxn(context._inputs) do
    local edge, grad = context._inputs[index], returned[index]
    if edge and grad then
      if not shapes.equal(handle.checked(grad, name .. ": backward's result")._shape, edge.shape) then
        local got, wanted = shapes.text(grad._shape), shapes.text(edge.shape)
        errors.raise("%s: backward gave a gradient of %s for argument %d, which is %s", name, got, index, wanted)
      end
      self:add(edge, grad)
    end
    if context._buffers and context._buffers[index] then
      self:add(edge, context._buffers[index])
    end
  end
  free_all(grads)
  free_all(context._saved)
  free_all({ context._remade })
  self.grads[context] = nil
  context._released = true
  context._saved, context._inputs, context._pass = nil, nil, nil
end

--- Adds this tensor's gradient to every leaf that it came from, and frees what the tape saved.
---@param grad? rille.Tensor needed unless the tensor has one element
function Tensor:backward(grad)
  local edge = handle.checked(self, "backward: the tensor")._edge
  if not edge then
    return errors.raise("backward: nothing that this tensor came from requires a gradient")
  elseif grad == nil and self._count ~= 1 then
    errors.raise("backward: %s has more than one element; sum it, or pass its gradient", handle.describe(self))
  elseif grad ~= nil and not shapes.equal(handle.checked(grad, "backward: the gradient")._shape, self._shape) then
    errors.raise("backward: the gradient is %s, but the tensor is %s", handle.describe(grad), handle.describe(self))
  end
  local pass = setmetatable({ waiting = {}, grads = {} }, Pass)
  autograd.no_grad(function()
    scope(function()
      pass:add(edge, grad or raw.full(1, self._shape, self._dtype, self._device))
    end)
    while pass.waiting[1] do
      scope(pass.run, pass, table.remove(pass.waiting))
      async.breathe()
    end
  end)
  device.catch_up(edge.device)
end

--- With an argument, makes the tensor a leaf that collects gradients, or stops that, and returns the tensor.
--- With none, tells whether gradients flow to it.
---@param wanted? boolean
---@return any
function Tensor:requires_grad(wanted)
  handle.checked(self, "requires_grad: the tensor")
  if wanted == nil then
    return self._edge ~= false
  elseif not check.type(wanted, "boolean", "requires_grad: its argument") then
    self._edge = false
  elseif not dtypes.is_floating(self._dtype) then
    errors.raise("requires_grad: only f32 and bf16 tensors have gradients, got %s", handle.describe(self))
  else
    self._edge = self._edge or { shape = self._shape, dtype = self._dtype, device = self._device }
  end
  return self
end

--- A leaf's gradient so far, always f32; nil if it has none. Later backward passes add to it in place.
---@return rille.Tensor?
function Tensor:grad()
  local edge = handle.checked(self, "grad: the tensor")._edge
  return edge and edge.grad and handle.view(edge.grad) or nil
end

--- Drops the gradient.
function Tensor:zero_grad()
  local edge = handle.checked(self, "zero_grad: the tensor")._edge
  if edge and edge.grad then
    edge.grad:free()
    edge.grad = nil
  end
end

--- A view through which no gradient flows.
---@return rille.Tensor
function Tensor:detach()
  return handle.view(self)
end
