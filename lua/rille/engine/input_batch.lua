--- A scheduler's plan as tensors. They may be larger than the plan, and be filled again with the next one.
local Batch = require("rille.models.batch")
local handle = require("rille.tensor.handle")
local transfer = require("rille.tensor.transfer")

---@class rille.InputBatch
---@field rows rille.BatchTensors
---@field slots rille.Tensor where each row's keys and values go
---@field places rille.Tensor where each row's activations go, if they are kept
---@field sources rille.Tensor the row that each draw is made from
---@field temperature rille.Tensor of each draw, as are the rest
---@field scoring_temperature rille.Tensor
---@field top_p rille.Tensor
---@field top_k rille.Tensor
---@field streams rille.Tensor
local InputBatch = {}
InputBatch.__index = InputBatch

---@param size rille.BatchSize
---@param draws integer
---@param device rille.Device
---@return rille.InputBatch
function InputBatch.new(size, draws, device)
  return setmetatable({
    rows = Batch.new_tensors(size, device),
    slots = handle.empty({ size.rows }, "i32", device),
    places = handle.empty({ size.rows }, "i32", device),
    sources = handle.empty({ draws }, "i32", device),
    temperature = handle.empty({ draws }, "f32", device),
    scoring_temperature = handle.empty({ draws }, "f32", device),
    top_p = handle.empty({ draws }, "f32", device),
    top_k = handle.empty({ draws }, "i32", device),
    streams = handle.empty({ draws, 5 }, "i64", device),
  }, InputBatch)
end

--- Rows beyond the plan's are lone tokens in the spare slot, and draws beyond its own repeat the last.
---@param plan rille.Plan
---@param spare_slot integer
---@param activations? rille.Activations
function InputBatch:fill(plan, spare_slot, activations)
  if activations then
    activations:assign(plan.batch, self.places)
  end
  for row = #plan.slots + 1, self.slots._count do
    plan.batch:add_continuation(0, { spare_slot })
    plan.slots[row] = spare_slot
  end
  plan.batch:write(self.rows)
  local writer = transfer.writer()
  local slots, sources, streams = writer:open(self.slots), writer:open(self.sources), writer:open(self.streams)
  local temperature, scoring_temperature = writer:open(self.temperature), writer:open(self.scoring_temperature)
  local top_p, top_k = writer:open(self.top_p), writer:open(self.top_k)
  for row, slot in ipairs(plan.slots) do
    slots[row - 1] = slot
  end
  for i = 0, self.sources._count - 1 do
    local number = math.min(i + 1, #plan.sequences)
    local sequence = plan.sequences[number]
    local request = sequence.request
    sources[i] = plan.rows[number]
    top_p[i], top_k[i] = request.sampling.top_p, request.sampling.top_k
    temperature[i], scoring_temperature[i] = request.sampling.temperature, request.sampling.scoring_temperature
    local stream = streams + 5 * i -- what the draw's random numbers are keyed by
    stream[0], stream[1], stream[2] = request.seed, request.drawn + #sequence.tokens, sequence.member
    stream[3], stream[4] = request.key, request.step
  end
  writer:close()
end

return InputBatch
