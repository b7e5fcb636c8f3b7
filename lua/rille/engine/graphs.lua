--- Decode steps as graphs (CUDA graphs on a GPU), one for each bucket of batch sizes, recorded when first needed.
local Graph = require("rille.tensor.graph")
local InputBatch = require("rille.engine.input_batch")
local handle = require("rille.tensor.handle")

---@class rille.DecodeGraph
---@field graph rille.Graph
---@field inputs rille.InputBatch
---@field draws rille.Draws

---@class rille.DecodeGraphs
---@field replays integer
---@field package forward fun(inputs: rille.InputBatch): rille.Draws
---@field package pool any
---@field package device rille.Device
---@field package by_rows table<integer, rille.DecodeGraph>
local Graphs = {}
Graphs.__index = Graphs

---@param forward fun(inputs: rille.InputBatch): rille.Draws
---@param device rille.Device
---@return rille.DecodeGraphs
function Graphs.new(forward, device)
  local fields = { forward = forward, device = device, pool = Graph.new_pool(), by_rows = {}, replays = 0 }
  return setmetatable(fields, Graphs)
end

--- Padding costs as much as real rows do, so there are eight buckets to each doubling.
---@param rows integer
---@return integer
local function bucket(rows)
  local step = 1
  while 16 * step < rows do
    step = 2 * step
  end
  return math.ceil(rows / step) * step
end

function Graphs:clear()
  for _, decode in pairs(self.by_rows) do
    decode.graph:free()
  end
  self.by_rows = {}
end

--- Takes tensors out of the reach of scopes. The collector frees them with their graph.
---@param tensors table
local function keep_all(tensors)
  for _, value in pairs(tensors) do
    if handle.is_tensor(value) then
      value:keep()
    else
      keep_all(value)
    end
  end
end

--- Runs a plan with no prompts in it. The result is valid until the next run.
---@param plan rille.Plan
---@param spare_slots rille.ByPool
---@param activations? rille.Activations
---@return rille.Draws
function Graphs:run(plan, spare_slots, activations)
  local rows = bucket(#plan.sequences)
  local keys = plan.batch:size().keys + rows
  local decode = self.by_rows[rows]
  if not decode or decode.inputs.rows.key_rows._count < keys then
    self.by_rows[rows] = nil
    if decode then
      decode.graph:free()
    end
    local inputs = InputBatch.new(plan, { rows = rows, segments = rows, keys = 2 * keys }, rows, self.device)
    local graph, draws = Graph.capture(self.pool, self.forward, inputs)
    keep_all({ inputs, draws })
    decode = { graph = graph, inputs = inputs, draws = draws }
    self.by_rows[rows] = decode
  end
  decode.inputs:fill(plan, spare_slots, activations)
  decode.graph:replay()
  self.replays = self.replays + 1
  return decode.draws
end

return Graphs
