--- A scheduler's plan as tensors, which reach a GPU in one upload. Passes of the same size find theirs at the same
--- addresses, so a graph that was recorded for one serves the others.
local Bundle = require("rille.tensor.bundle")
local KeyTable = require("rille.engine.key_table")
local branches = require("rille.models.branches")
local handle = require("rille.tensor.handle")
local raw = require("rille.tensor.raw")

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

--- What lasts on the device from pass to pass.
---@class rille.InputBuffers
---@field package device rille.Device
---@field package keys rille.KeyTable
---@field package memory? rille.Tensor
---@field package padding { [1]: integer?, window: integer? } the keys of a row that is only there to fill a graph
---@field package on_move fun() called when a tensor gets another address
local InputBuffers = {}
InputBuffers.__index = InputBuffers

---@param device rille.Device
---@param on_move fun()
---@return rille.InputBuffers
function InputBuffers.new(device, on_move)
  return setmetatable({ device = device, keys = KeyTable.new(device), padding = {}, on_move = on_move }, InputBuffers)
end

--- Rows beyond the plan's are lone tokens in the spare slots, with no state.
---@param self rille.InputBuffers
---@param plan rille.Plan
---@param rows integer
---@param spare_slots rille.ByPool
local function pad(self, plan, rows, spare_slots)
  if self.padding[1] ~= spare_slots.full or self.padding.window ~= spare_slots.window then
    self.padding = { spare_slots.full, window = spare_slots.window }
  end
  for row = #plan.slots, rows - 1 do
    plan.batch:add_continuation(0, self.padding, 1)
    table.insert(plan.slots, spare_slots.full)
    if plan.branches then
      table.insert(plan.branches, { row, 1, branches.NO_SLOT, branches.NO_SLOT, 0 })
    end
  end
end

--- The key table's changes come last, since their number differs between passes of one size.
---@param plan rille.Plan
---@param draws integer
---@param changes integer
---@return rille.Bundle
local function bundle_of(plan, draws, changes)
  local bundle, rows, segments = Bundle.new(), { #plan.slots }, { #plan.batch.segments, 4 }
  for _, name in ipairs({ "ids", "positions", "slots", "places" }) do
    bundle:add(name, "i32", rows)
  end
  bundle:add("segments", "i32", segments)
  if plan.windows then
    bundle:add("window_segments", "i32", segments)
    bundle:add("window_slots", "i32", rows)
  end
  if plan.branches then
    bundle:add("branches", "i32", { #plan.branches, 5 })
  end
  for _, name in ipairs({ "temperature", "scoring_temperature", "top_p", "min_p" }) do
    bundle:add(name, "f32", { draws })
  end
  bundle:add("sources", "i32", { draws })
  bundle:add("top_k", "i32", { draws })
  bundle:add("streams", "i64", { draws, 5 })
  bundle:add("key_places", "i32", { 1, changes, 1 })
  bundle:add("key_slots", "i32", { 1, changes, 1 })
  bundle:add("window_key_slots", "i32", { 1, plan.windows and changes or 0, 1 })
  return bundle
end

---@param elements any
---@param list integer[]
local function write(elements, list)
  for i, value in ipairs(list) do
    elements[i - 1] = value
  end
end

---@param entry any
---@param segment rille.BatchSegment
---@param first_key integer
---@param skipped integer of its keys
local function write_segment(entry, segment, first_key, skipped)
  entry[0], entry[1], entry[2], entry[3] = segment.first, segment.count, first_key + skipped, segment.length - skipped
end

---@param to table<string, any>
---@param plan rille.Plan
---@param keys rille.KeyTable
local function write_rows(to, plan, keys)
  write(to.ids, plan.batch.ids)
  write(to.positions, plan.batch.positions)
  write(to.slots, plan.slots)
  for i, segment in ipairs(plan.batch.segments) do
    write_segment(to.segments + 4 * (i - 1), segment, keys:first_of(segment), 0)
  end
  for i, branch in ipairs(plan.branches or {}) do
    write(to.branches + (i - 1) * #branch, branch)
  end
  keys:write_changes(to.key_places, to.key_slots)
end

--- The same for layers with a sliding window, from what `write_rows` has written.
---@param to table<string, any>
---@param plan rille.Plan
---@param changes integer
---@param spare_slot integer
local function write_windows(to, plan, changes, spare_slot)
  local windows = assert(plan.windows)
  for i, segment in ipairs(plan.batch.segments) do
    local at = 4 * (i - 1)
    write_segment(to.window_segments + at, segment, to.segments[at + 2], windows:passed_by(segment))
  end
  for row, slot in ipairs(plan.slots) do
    to.window_slots[row - 1] = windows:twin_of(slot) or spare_slot
  end
  for i = 0, changes - 1 do
    to.window_key_slots[i] = windows:twin_of(to.key_slots[i]) or spare_slot
  end
end

--- Draws beyond the plan's own repeat the last.
---@param to table<string, any>
---@param plan rille.Plan
---@param draws integer
local function write_draws(to, plan, draws)
  for i = 0, draws - 1 do
    local number = math.min(i + 1, #plan.sequences)
    local sequence = plan.sequences[number]
    local request, sampling = sequence.request, sequence.request.sampling
    to.sources[i] = plan.rows[number]
    to.top_p[i], to.top_k[i], to.min_p[i] = sampling.top_p, sampling.top_k, sampling.min_p
    to.temperature[i], to.scoring_temperature[i] = sampling.temperature, sampling.scoring_temperature
    local stream = to.streams + 5 * i -- what the draw's random numbers are keyed by
    stream[0], stream[1], stream[2] = request.seed, request.drawn + sequence.generated, sequence.member
    stream[3], stream[4] = request.key, request.step
  end
end

---@param self rille.InputBuffers
---@param bytes integer
---@return rille.Tensor
local function memory_for(self, bytes)
  if not self.memory or self.memory._count < bytes then
    self.on_move()
    if self.memory then
      self.memory:free()
      self.memory = nil
    end
    self.memory = handle.empty({ 4 * bytes }, "u8", self.device):keep()
  end
  return self.memory
end

--- Has the next pass send everything anew.
function InputBuffers:clear()
  self.keys:clear()
end

--- The result is valid until the next call.
---@param plan rille.Plan
---@param graph_rows? integer of the graph that is to run it, to which it is padded
---@param spare_slots rille.ByPool
---@param activations? rille.Activations
---@return rille.InputBatch
function InputBuffers:fill(plan, graph_rows, spare_slots, activations)
  local places = activations and activations:assign(plan.batch, graph_rows or #plan.slots) or {}
  pad(self, plan, graph_rows or 0, spare_slots)
  local keys, size, draws = self.keys, self.keys.size, graph_rows or #plan.sequences
  local changes = keys:place(plan.batch.segments)
  if keys.size ~= size then
    self.on_move()
  end
  local bundle = bundle_of(plan, draws, changes)
  local memory = memory_for(self, bundle.bytes)
  bundle:write(memory, function(to)
    write(to.places, places)
    write_rows(to, plan, keys)
    write_draws(to, plan, draws)
    if plan.windows then
      write_windows(to, plan, changes, spare_slots.window)
    end
  end)

  local inputs = bundle:tensors(memory) ---@type any
  -- A graph sees the table's later stretches too. Any other pass may be sent to another stage, with its tensors.
  local function key_rows(pool, slots)
    return raw.narrowed(keys:apply(pool, inputs.key_places, slots), 1, 1, graph_rows and keys.size or keys.used)
  end
  inputs.rows = { key_rows = key_rows("full", inputs.key_slots) }
  inputs.rows.window_key_rows = plan.windows and key_rows("window", inputs.window_key_slots)
  for _, name in ipairs({ "ids", "positions", "slots", "segments", "window_segments", "window_slots", "branches" }) do
    inputs.rows[name] = inputs[name]
  end
  return inputs
end

return InputBuffers
