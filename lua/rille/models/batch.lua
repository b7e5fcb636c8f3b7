--- Packs sequences into rows of tokens, with no padding. Sequences that start alike share the rows of their common
--- prefix: a group's prompt, a system prompt, or a whole repeated answer is computed once.
local handle = require("rille.tensor.handle")
local raw = require("rille.tensor.raw")
local transfer = require("rille.tensor.transfer")

--- New rows that follow each other in a sequence.
---@class rille.BatchSegment
---@field first integer
---@field count integer
---@field keys integer[] that they attend to, their own last
---@field parent? integer the row before them, if it is in this batch
---@field source? integer else the slot with the state before them, if the model has states and the sequence a past

---@class rille.Batch
---@field ids integer[] of each row
---@field positions integer[] of each row in its sequence, from 0
---@field segments rille.BatchSegment[]
---@field package children table<number, integer> the row that follows a row with a given id
local Batch = {}
Batch.__index = Batch

Batch.ID_LIMIT = 2 ^ 24

--- A row, or -1 for none, and the id that follows it, as one exact table key.
---@param row integer
---@param id integer
---@return number
function Batch.link(row, id)
  return (row + 1) * Batch.ID_LIMIT + id
end

---@return rille.Batch
function Batch.new()
  return setmetatable({ ids = {}, positions = {}, segments = {}, children = {} }, Batch)
end

--- Adds the ids that follow a cached start of a sequence, and appends their rows to its keys.
---@param ids integer[] the whole sequence
---@param count integer of them, at which to stop
---@param keys integer[] where the cache holds its start
---@param most_rows number of the batch, at which to stop too
---@return integer[] keys
function Batch:add_rest(ids, count, keys, most_rows)
  local first_new, parent = #self.ids, nil
  local previous = -2 - (keys[#keys] or -1) -- a cached start is known by its last slot, and is no row
  for i = #keys + 1, count do
    local key = Batch.link(previous, ids[i])
    previous = self.children[key]
    if previous then
      parent = previous
    elseif #self.ids < most_rows then
      previous = #self.ids
      self.children[key] = previous
      self.ids[previous + 1], self.positions[previous + 1] = ids[i], i - 1
    else
      break
    end
    keys[i] = previous
  end
  if #self.ids > first_new then
    table.insert(self.segments, { first = first_new, count = #self.ids - first_new, keys = keys, parent = parent })
  end
  return keys
end

--- Adds the first `count` ids of a sequence, and returns their rows, which count from 0.
---@param ids integer[]
---@param count integer
---@return integer[]
function Batch:add(ids, count)
  return self:add_rest(ids, count, {}, math.huge)
end

--- Adds one token that continues a cached sequence, and returns its row.
---@param id integer
---@param keys integer[] where the cache holds the sequence, this token last
---@return integer
function Batch:add_continuation(id, keys)
  local row = #self.ids
  self.ids[row + 1], self.positions[row + 1] = id, #keys - 1
  table.insert(self.segments, { first = row, count = 1, keys = keys })
  return row
end

--- Visits the rows in order, each with its own key and that of the token before it.
---@param visit fun(row: integer, key: integer, previous_key: integer?)
function Batch:each_row(visit)
  for _, segment in ipairs(self.segments) do
    for i = 1, segment.count do
      local position = #segment.keys - segment.count + i
      visit(segment.first + i - 1, segment.keys[position], segment.keys[position - 1])
    end
  end
end

---@class rille.BatchSize
---@field rows integer
---@field segments integer
---@field keys integer of all segments

---@param segments rille.BatchSegment[]
---@return integer
local function count_keys(segments)
  local keys = 0
  for _, segment in ipairs(segments) do
    keys = keys + #segment.keys
  end
  return keys
end

---@return rille.BatchSize
function Batch:size()
  return { rows = #self.ids, segments = #self.segments, keys = count_keys(self.segments) }
end

---@class rille.BatchTensors
---@field ids rille.Tensor
---@field positions rille.Tensor
---@field segments rille.Tensor for the attention kernel, as are the key rows
---@field key_rows rille.Tensor may have room to spare
---@field branches? rille.Tensor for the layers with a state
---@field forks? integer the slots that those name, where there is no cache
---@field slots? rille.Tensor where in the cache each row's keys and values go
---@field window_segments? rille.Tensor the same three for the cache of sliding layers, which holds only the window
---@field window_key_rows? rille.Tensor
---@field window_slots? rille.Tensor

---@param size rille.BatchSize
---@param device rille.Device
---@return rille.BatchTensors
function Batch.new_tensors(size, device)
  return {
    ids = handle.empty({ size.rows }, "i32", device),
    positions = handle.empty({ size.rows }, "i32", device),
    segments = handle.empty({ size.segments, 4 }, "i32", device),
    key_rows = raw.full(0, { size.keys }, "i32", device),
  }
end

--- Fills the attention kernel's two tensors.
---@param writer any
---@param segments rille.BatchSegment[]
---@param segment_tensor rille.Tensor
---@param key_tensor rille.Tensor
function Batch.write_segments(writer, segments, segment_tensor, key_tensor)
  local entry, key_row = writer:open(segment_tensor), writer:open(key_tensor, count_keys(segments))
  local used = 0
  for _, segment in ipairs(segments) do
    entry[0], entry[1], entry[2], entry[3] = segment.first, segment.count, used, #segment.keys
    for i, key in ipairs(segment.keys) do
      key_row[used + i - 1] = key
    end
    entry = entry + 4
    used = used + #segment.keys
  end
end

--- Fills tensors of this batch's size. Keys are read now, so a caller may first map rows to cache slots.
---@param tensors rille.BatchTensors
---@return rille.BatchTensors tensors
function Batch:write(tensors)
  local writer = transfer.writer()
  local ids, positions = writer:open(tensors.ids), writer:open(tensors.positions)
  for i, id in ipairs(self.ids) do
    ids[i - 1], positions[i - 1] = id, self.positions[i]
  end
  Batch.write_segments(writer, self.segments, tensors.segments, tensors.key_rows)
  writer:close()
  return tensors
end

return Batch
