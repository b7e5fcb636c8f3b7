--- Decode steps as graphs (CUDA graphs on a GPU), one for each bucket of batch sizes, recorded when first needed.
local Graph = require("rille.tensor.graph")

---@class rille.DecodeGraph
---@field graph rille.Graph
---@field draws rille.Draws

---@class rille.DecodeGraphs
---@field replays integer
---@field package forward fun(inputs: rille.InputBatch): rille.Draws
---@field package pool any
---@field package by_rows table<integer, rille.DecodeGraph>
local Graphs = {}
Graphs.__index = Graphs

---@param forward fun(inputs: rille.InputBatch): rille.Draws
---@return rille.DecodeGraphs
function Graphs.new(forward)
  return setmetatable({ forward = forward, pool = Graph.new_pool(), by_rows = {}, replays = 0 }, Graphs)
end

--- Padding costs as much as real rows do, so there are eight buckets to each doubling.
---@param rows integer
---@return integer
function Graphs.bucket(rows)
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

--- Runs a pass with no prompts in it, whose rows fill a bucket. The result is valid until the next run.
---@param inputs rille.InputBatch
---@return rille.Draws
function Graphs:run(inputs)
  local rows = inputs.sources._count
  if not self.by_rows[rows] then
    local graph, draws = Graph.capture(self.pool, self.forward, inputs)
    draws.memory:keep() -- the collector frees it with its graph
    self.by_rows[rows] = { graph = graph, draws = draws }
  end
  local decode = self.by_rows[rows]
  decode.graph:replay()
  self.replays = self.replays + 1
  return decode.draws
end

return Graphs
