--- Graph capture: a function's kernel calls are recorded once, and then replayed from C with no Lua in between.
--- A replay reads and writes the tensors of the recording, so whatever varies must be the contents of tensors.
local async = require("rille.base.async")
local autograd = require("rille.tensor.autograd")
local device = require("rille.tensor.device")
local errors = require("rille.base.errors")
local ffi = require("ffi")
local native = require("rille.base.native")
local scope = require("rille.tensor.scope")
local task_local = require("rille.base.task_local")

local C = native.declare("graph")

---@class rille.Graph
---@field pool any
---@field package calls any
---@field package kernels table<rille.Kernel, boolean> C points at their names and tallies
local Graph = {}
Graph.__index = Graph

---@param pointer any
---@param finalizer function
---@return any
local function owned(pointer, finalizer)
  if pointer == nil then
    errors.raise("out of memory: cannot record a graph")
  end
  return ffi.gc(pointer, finalizer)
end

--- Memory for temporaries. Graphs may share it if each one's results are read before the next is replayed.
---@return any
function Graph.new_pool()
  return owned(C.rille_pool_create(), C.rille_pool_release)
end

--- Records `fn(...)` without running its kernels, so it may neither wait nor read a tensor.
---@param pool any
---@param fn function
---@param ... any
---@return rille.Graph
---@return any result of `fn`; each replay fills the tensors in it
function Graph.capture(pool, fn, ...)
  local calls = owned(C.rille_graph_create(pool), C.rille_graph_destroy)
  local graph = setmetatable({ pool = pool, calls = calls, kernels = {} }, Graph)
  return graph, task_local.with("graph", graph, autograd.no_grad, scope, fn, ...)
end

---@param kernel rille.Kernel
---@param call any
function Graph:record(kernel, call)
  self.kernels[kernel] = true
  native.check(C.rille_graph_record(native.host, self.calls, call))
end

function Graph:replay()
  async.check_interrupt()
  native.check(C.rille_graph_replay(native.host, self.calls, device.team_size()))
end

--- Lets go of the tensors that it uses, without waiting for the collector.
function Graph:free()
  C.rille_graph_destroy(ffi.gc(self.calls, nil --[[@as function]]))
  self.calls = nil
end

return Graph
