--- `rille.autograd`: your own differentiable ops, and gradient checkpointing. Ops are recorded on a tape, which
--- `Tensor:backward` plays back.
local async = require("rille.base.async")
local check = require("rille.base.check")
local dtypes = require("rille.tensor.dtypes")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local new_table = require("table.new")
local raw = require("rille.tensor.raw")
local scope = require("rille.tensor.scope")
local shapes = require("rille.tensor.shapes")
local task_local = require("rille.base.task_local")

local autograd = {}

--- Where a tensor's gradient goes: into one result of an op, or, for a leaf, into `grad`. The tape holds edges and
--- never the user's handles, so those can be freed.
---@class rille.Edge
---@field shape integer[]
---@field dtype rille.Dtype
---@field device rille.Device
---@field context? rille.OpContext
---@field slot? integer
---@field grad? rille.Tensor
---@field remakes? number the version of the result's storage that its op can make again

--- One call of an op. Forward may leave any plain value in it for backward; tensors go through `save`.
---@class rille.OpContext
---@field _op rille.Op
---@field _inputs? table<integer, rille.Edge> nil when the call is not recorded
---@field _results table<integer, rille.Edge>
---@field _order integer
---@field _saved? table
---@field _versions table<integer, number>
---@field _makers table<integer, rille.OpContext> in place of the saved tensors that can be made again
---@field _remade? rille.Tensor its result, made again for the ops that saved it
---@field _buffers? table<integer, rille.Tensor>
---@field _released? boolean
---@field [string] any what forward leaves for backward
local Context = {}
Context.__index = Context

--- What `rille.autograd.op` makes a function of.
---@class rille.Op
---@field name string for messages
---@field forward fun(context: rille.OpContext, ...): ... gets the arguments, and returns the results
---@field backward fun(context: rille.OpContext, ...): ... gets a gradient per result, and returns one per argument
---@field remake? fun(context: rille.OpContext): rille.Tensor its first result from what it saved, if that is cheap

local recorded = 0

--- Keeps tensors for backward. Other values, nil included, pass through as they are.
---@param ... any
function Context:save(...)
  if self._inputs then
    self._saved = { n = select("#", ...), ... }
    self._versions, self._makers = new_table(self._saved.n, 0), {}
    for i = 1, self._saved.n do
      local value = self._saved[i]
      if handle.is_tensor(value) then
        local edge, version = value._edge, handle.checked(value, "save: a tensor")._storage.version
        if edge and edge.remakes == version then
          self._saved[i], self._makers[i] = nil, edge.context
        elseif not rawget(value, "_is_meta") then
          self._saved[i], self._versions[i] = handle.view(value):keep(), version
        end
      end
    end
  end
end

--- Raises if backward has run this call.
function Context:_check_unreleased()
  if self._released then
    errors.raise("backward has already gone through %s and freed what it saved; compute it again", self._op.name)
  end
end

---@param context rille.OpContext
---@return rille.Tensor
local function remake(context)
  local name, edge = context._op.name, context._results[1]
  local result = handle.checked(context._op.remake(context), name .. ": remake's result")
  if result._dtype ~= edge.dtype or not shapes.equal(result._shape, edge.shape) then
    errors.raise("%s: remake gave %s for %s%s", name, handle.describe(result), edge.dtype, shapes.text(edge.shape))
  end
  return handle.view(result):keep()
end

--- What forward saved.
---@return any ...
function Context:saved()
  local saved, values = self._saved or { n = 0 }, {}
  for i = 1, saved.n do
    local maker = self._makers[i]
    if maker then
      maker:_check_unreleased()
      maker._remade = maker._remade or remake(maker)
    elseif self._versions[i] and saved[i]._storage.version ~= self._versions[i] then
      errors.raise("backward: the %s that %s saved was changed in place", handle.describe(saved[i]), self._op.name)
    end
    values[i] = maker and handle.view(maker._remade) or saved[i]
  end
  return unpack(values, 1, saved.n)
end

--- Whether argument number `index` wants a gradient.
---@param index integer
---@return boolean
function Context:needs(index)
  return self._inputs ~= nil and self._inputs[index] ~= nil
end

--- In backward: the gradient that later ops have left for an argument so far, if any. The caller must add it to the one
--- that it returns, which saves a pass over both.
---@param index integer
---@return rille.Tensor?
function Context:_take_grad(index)
  local edge = self._inputs[index]
  local grads = edge and self._pass.grads[edge.context]
  local earlier = grads and grads[edge.slot]
  if not earlier then
    return nil
  end
  local view = handle.view(earlier)
  earlier:free()
  grads[edge.slot] = nil
  return view
end

--- Whether the argument is a leaf with no gradient so far. Backward may then hand one over with `_set_grad`, which
--- saves filling a buffer with zeros and reading them.
---@param index integer
---@return boolean
function Context:_lacks_grad(index)
  local edge = self._inputs[index]
  return edge ~= nil and not edge.context and not edge.grad
end

---@param index integer
---@param grad rille.Tensor f32 and contiguous
function Context:_set_grad(index, grad)
  self._inputs[index].grad = grad:keep()
end

--- An f32 tensor that backward adds the argument's gradient to, instead of returning it; nil if none is wanted.
--- For a weight this is its gradient itself, which saves a temporary of that size.
---@param index integer
---@return rille.Tensor?
function Context:grad_buffer(index)
  local edge = self._inputs and self._inputs[index]
  if not edge then
    return nil
  elseif not edge.context then
    edge.grad = edge.grad or raw.full(0, edge.shape, "f32", edge.device):keep()
    return edge.grad
  end
  self._buffers = self._buffers or {}
  self._buffers[index] = self._buffers[index] or raw.full(0, edge.shape, "f32", edge.device)
  return self._buffers[index]
end

---@param no_grad boolean
---@param fn function
---@param ... any
---@return any ...
local function with_mode(no_grad, fn, ...)
  return task_local.with("no_grad", no_grad, fn, ...)
end

--- Calls `fn(...)` without recording gradients. Other tasks go on recording.
---@param fn function
---@param ... any
---@return any ...
function autograd.no_grad(fn, ...)
  return with_mode(true, check.type(fn, "function", "no_grad: its argument"), ...)
end

---@return boolean
function autograd.is_recording()
  return not async.state().no_grad
end

--- The edges of the arguments that want gradients, by position; nil if there are none.
---@param ... any
---@return table<integer, rille.Edge>?
local function edges_of(...)
  local edges
  for i = 1, select("#", ...) do
    local value = select(i, ...)
    if handle.is_tensor(value) and value._edge then
      edges = edges or new_table(select("#", ...), 0)
      edges[i] = value._edge
    end
  end
  return edges
end

---@param value any
---@return boolean
local function holds_tensor(value)
  if type(value) ~= "table" or handle.is_tensor(value) then
    return false
  end
  for _, item in pairs(value) do
    if handle.is_tensor(item) then
      return true
    end
  end
  return false
end

--- Gives each floating result a handle of its own, with an edge into the call.
---@param context rille.OpContext
---@param ... any
---@return any ...
local function attach(context, ...)
  local results = { ... }
  -- Not from what must itself be made again: a long chain would then be recomputed all at once.
  local can_remake = context._op.remake and not next(context._makers or {})
  recorded = recorded + 1
  context._order, context._results = recorded, {}
  for slot = 1, select("#", ...) do
    local result = results[slot]
    if handle.is_tensor(result) and dtypes.is_floating(result._dtype) then
      local edge =
        { shape = result._shape, dtype = result._dtype, device = result._device, context = context, slot = slot }
      edge.remakes = slot == 1 and can_remake and result._storage.version or nil
      results[slot] = handle.view(result)
      results[slot]._edge = edge
      context._results[slot] = edge
    elseif holds_tensor(result) then
      errors.raise("%s: no gradient would reach tensors in a table; return them as separate values", context._op.name)
    end
  end
  return unpack(results, 1, select("#", ...))
end

---@param context rille.OpContext
---@param ... any
---@return any ...
local function record(context, ...)
  return attach(context, with_mode(true, context._op.forward, context, ...))
end

--- Makes a differentiable function from a forward and a backward. Neither is itself recorded, and their temporaries
--- are freed when they return.
---@param op rille.Op
---@return fun(...): ...
function autograd.op(op)
  check.type(op, "table", "autograd.op: its argument")
  check.options(op, { "name", "forward", "backward", "remake" }, "autograd.op")
  check.type(op.name, "string", "autograd.op: name")
  check.type(op.forward, "function", "autograd.op: forward")
  check.type(op.backward, "function", "autograd.op: backward")
  if op.remake ~= nil then
    check.type(op.remake, "function", "autograd.op: remake")
  end
  return function(...)
    local context = setmetatable({ _op = op, _inputs = autograd.is_recording() and edges_of(...) or nil }, Context)
    if context._inputs then
      return scope(record, context, ...)
    elseif autograd.is_recording() then
      return scope(with_mode, true, op.forward, context, ...)
    end
    return scope(op.forward, context, ...)
  end
end

--- Its backward records `fn` anew, on the arguments' own edges, and hands the gradients to the new results. The pass
--- that is under way then runs those ops like any others.
---@type rille.Op
local recomputation = {
  name = "recompute",
  forward = function(context, fn, ...)
    context.fn = fn
    context:save(...)
    return fn(...)
  end,
  backward = function(context, ...)
    local inputs, grads = { context:saved() }, { ... }
    for index, edge in pairs(context._inputs) do
      inputs[index - 1]._edge = edge
    end
    local results = { with_mode(false, context.fn, unpack(inputs, 1, context._saved.n)) }
    for slot = 1, select("#", ...) do
      if grads[slot] and results[slot]._edge then
        context._pass:add(results[slot]._edge, grads[slot])
      end
    end
  end,
}

--- Gradient checkpointing: calls `fn(...)` without keeping its activations, and backward calls it again. It must give
--- the same results then. Tensors that it reaches through upvalues get their gradients too, and must not be freed
--- before backward.
---@param fn function
---@param ... any
---@return any ...
function autograd.recompute(fn, ...)
  check.type(fn, "function", "recompute: its first argument")
  if not autograd.is_recording() then
    return scope(fn, ...)
  end
  return scope(record, setmetatable({ _op = recomputation, _inputs = edges_of(fn, ...) or {} }, Context), fn, ...)
end

return autograd
