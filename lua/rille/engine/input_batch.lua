--- A scheduler's plan as tensors. They may be larger than the plan, and be filled again with the next one.
local Batch = require("rille.models.batch")
local branches = require("rille.models.branches")
local handle = require("rille.tensor.handle")
local raw = require("rille.tensor.raw")
local transfer = require("rille.tensor.transfer")

---@class rille.InputBatch
---@field rows rille.BatchTensors
---@field places rille.Tensor where each row's activations go, if they are kept
---@field sources rille.Tensor the row that each draw is made from
---@field temperature rille.Tensor of each draw, as are the rest
---@field scoring_temperature rille.Tensor
---@field top_p rille.Tensor
---@field top_k rille.Tensor
---@field min_p rille.Tensor
---@field streams rille.Tensor
local InputBatch = {}
InputBatch.__index = InputBatch

---@param plan rille.Plan
---@param size rille.BatchSize the plan's own, or with more rows
---@param draws integer
---@param device rille.Device
---@return rille.InputBatch
function InputBatch.new(plan, size, draws, device)
  local rows = Batch.new_tensors(size, device)
  rows.slots = handle.empty({ size.rows }, "i32", device)
  if plan.windows then
    rows.window_segments = handle.empty({ size.segments, 4 }, "i32", device)
    rows.window_key_rows = raw.full(0, { size.keys }, "i32", device)
    rows.window_slots = handle.empty({ size.rows }, "i32", device)
  end
  if plan.branches then
    rows.branches = handle.empty({ #plan.branches + size.rows - #plan.slots, 5 }, "i32", device)
  end
  return setmetatable({
    rows = rows,
    places = handle.empty({ size.rows }, "i32", device),
    sources = handle.empty({ draws }, "i32", device),
    temperature = handle.empty({ draws }, "f32", device),
    scoring_temperature = handle.empty({ draws }, "f32", device),
    top_p = handle.empty({ draws }, "f32", device),
    top_k = handle.empty({ draws }, "i32", device),
    min_p = handle.empty({ draws }, "f32", device),
    streams = handle.empty({ draws, 5 }, "i64", device),
  }, InputBatch)
end

---@param elements any of an open tensor
---@param list integer[]
local function write(elements, list)
  for i, value in ipairs(list) do
    elements[i - 1] = value
  end
end

--- Rows beyond the plan's are lone tokens in the spare slots, with no state.
---@param rows rille.BatchTensors
---@param plan rille.Plan
---@param spare_slots rille.ByPool
local function fill_rows(rows, plan, spare_slots)
  for row = #plan.slots, rows.ids._count - 1 do
    plan.batch:add_continuation(0, { spare_slots.full })
    table.insert(plan.slots, spare_slots.full)
    if plan.branches then
      table.insert(plan.branches, { row, 1, branches.NO_SLOT, branches.NO_SLOT, 0 })
    end
  end
  plan.batch:write(rows)
  local writer = transfer.writer()
  write(writer:open(rows.slots), plan.slots)
  if plan.windows then
    local segments = plan.windows:segments_of(plan.batch, spare_slots.window)
    Batch.write_segments(writer, segments, rows.window_segments, rows.window_key_rows)
    write(writer:open(rows.window_slots), plan.windows:slots_of(plan.slots, 0, spare_slots.window))
  end
  if plan.branches then
    local elements = writer:open(rows.branches)
    for i, branch in ipairs(plan.branches) do
      write(elements + (i - 1) * #branch, branch)
    end
  end
  writer:close()
end

--- Draws beyond the plan's own repeat the last.
---@param plan rille.Plan
---@param spare_slots rille.ByPool
---@param activations? rille.Activations
function InputBatch:fill(plan, spare_slots, activations)
  if activations then
    activations:assign(plan.batch, self.places)
  end
  fill_rows(self.rows, plan, spare_slots)
  local writer = transfer.writer()
  local sources, streams = writer:open(self.sources), writer:open(self.streams)
  local temperature, scoring_temperature = writer:open(self.temperature), writer:open(self.scoring_temperature)
  local top_p, top_k, min_p = writer:open(self.top_p), writer:open(self.top_k), writer:open(self.min_p)
  for i = 0, self.sources._count - 1 do
    local number = math.min(i + 1, #plan.sequences)
    local sequence = plan.sequences[number]
    local request = sequence.request
    sources[i] = plan.rows[number]
    top_p[i], top_k[i], min_p[i] = request.sampling.top_p, request.sampling.top_k, request.sampling.min_p
    temperature[i], scoring_temperature[i] = request.sampling.temperature, request.sampling.scoring_temperature
    local stream = streams + 5 * i -- what the draw's random numbers are keyed by
    stream[0], stream[1], stream[2] = request.seed, request.drawn + #sequence.tokens, sequence.member
    stream[3], stream[4] = request.key, request.step
  end
  writer:close()
end

return InputBatch
