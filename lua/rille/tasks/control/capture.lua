--- Functions of tensors that are recorded once for each set of shapes, and then replayed from C. On small networks, an
--- op costs far more in Lua than in its kernel.
local Graph = require("rille.tensor.graph")
local async = require("rille.base.async")
local autograd = require("rille.tensor.autograd")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local scope = require("rille.tensor.scope")
local shapes = require("rille.tensor.shapes")
local task_local = require("rille.base.task_local")

local capture = {}

local copy = kernels.get("copy")

---@alias rille.NamedTensors table<string, rille.Tensor>

---@class rille.Recording
---@field inputs rille.NamedTensors what the graph reads
---@field graph rille.Graph
---@field results table
---@field grads table<rille.Edge, rille.Tensor> where the graph leaves each leaf's gradient

---@param recorded rille.NamedTensors
---@param inputs rille.NamedTensors
---@return boolean
local function fits(recorded, inputs)
  for name, tensor in pairs(inputs) do
    local own = recorded[name]
    if not (own and own._dtype == handle.checked(tensor, name)._dtype and shapes.equal(own._shape, tensor._shape)) then
      return false
    end
  end
  for name in pairs(recorded) do
    if not inputs[name] then
      return false
    end
  end
  return true
end

--- `record` gets the inputs and a table for gradients, and returns a list of results.
---@param record fun(inputs: rille.NamedTensors, grads: table): table
---@return fun(inputs: rille.NamedTensors): rille.Recording
local function replayer(record)
  local recordings = {}
  local function add_recording(inputs)
    local recording = { inputs = {}, grads = {} }
    for name, tensor in pairs(inputs) do
      recording.inputs[name] = kernels.copy_of(handle.checked(tensor, name))
    end
    recording.graph, recording.results = Graph.capture(Graph.new_pool(), record, recording.inputs, recording.grads)
    recordings[#recordings + 1] = recording
    return recording
  end
  return function(inputs)
    check.type(inputs, "table", "the inputs")
    local found = nil
    for _, recording in ipairs(recordings) do
      found = found or fits(recording.inputs, inputs) and recording
    end
    -- Outside the caller's scope, which would free the recording's tensors.
    found = found or task_local.with("scope", nil, add_recording, inputs)
    for name, tensor in pairs(inputs) do
      copy(found.inputs[name], tensor)
    end
    autograd.no_grad(scope, found.graph.replay, found.graph)
    return found
  end
end

--- `fn` without gradients. Its results hold until the next call.
---@param fn fun(inputs: rille.NamedTensors): ...
---@param is_on boolean
---@return fun(inputs: rille.NamedTensors): ...
function capture.forward(fn, is_on)
  local replay = replayer(function(inputs)
    return { fn(inputs) }
  end)
  return function(inputs)
    if not is_on then
      return autograd.no_grad(scope, fn, inputs)
    end
    return unpack(replay(inputs).results)
  end
end

--- The leaves that an edge's gradient reaches, as a set.
---@param edge rille.Edge
---@param leaves table<rille.Edge, boolean>
---@param seen table<rille.OpContext, boolean>
---@return table<rille.Edge, boolean> leaves
local function leaves_of(edge, leaves, seen)
  local context = edge.context
  if not context then
    leaves[edge] = true
  elseif context._op.name == "recompute" then
    errors.raise("backward_of: a recorded loss cannot use recompute (in a recipe, give --graph-capture off)")
  elseif not seen[context] then
    seen[context] = true
    for _, input in pairs(context._inputs or {}) do
      leaves_of(input, leaves, seen)
    end
  end
  return leaves
end

---@param leaves table<rille.Edge, any>
local function check_no_gradient(leaves)
  for edge in pairs(leaves) do
    if edge.grad then
      errors.raise("backward_of: a recorded loss cannot add to gradients; call optimizer:step() between calls")
    end
  end
end

--- A function that calls `loss_of(inputs)`, runs backward from its first result, and gives its results, which hold
--- until the next call. Lua values in `loss_of` are read once, so whatever changes must be in tensors.
---@param loss_of fun(inputs: rille.NamedTensors): rille.Tensor, ...
---@param options? { use_graph_capture: boolean? } unless that is false, the first call is recorded and then replayed
---@return fun(inputs: rille.NamedTensors): rille.Tensor, ...
function capture.backward_of(loss_of, options)
  check.type(loss_of, "function", "backward_of: its first argument")
  local function run(inputs, grads)
    local results = { task_local.with("no_grad", false, loss_of, inputs) }
    local edge = handle.checked(results[1], "backward_of: the loss")._edge
    local leaves = grads and edge and leaves_of(edge, {}, {}) or {}
    check_no_gradient(leaves)
    results[1]:backward()
    for leaf in pairs(leaves) do
      grads[leaf], leaf.grad = leaf.grad, nil
    end
    return results
  end
  if check.options(options, { "use_graph_capture" }, "backward_of").use_graph_capture == false then
    return function(inputs)
      return unpack(scope(run, inputs))
    end
  end
  local replay = replayer(run)
  return function(inputs)
    async.breathe() -- as backward would
    local recording = replay(inputs)
    check_no_gradient(recording.grads)
    for leaf, grad in pairs(recording.grads) do
      leaf.grad = handle.view(grad):keep()
    end
    return unpack(recording.results)
  end
end

return capture
