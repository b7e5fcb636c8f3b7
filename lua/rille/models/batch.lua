--- Packs sequences into rows of tokens, with no padding. Sequences that start alike share the rows of their common
--- prefix: a group's prompt, a system prompt, or a whole repeated answer is computed once.
local handle = require("rille.tensor.handle")
local tables = require("rille.base.tables")
local transfer = require("rille.tensor.transfer")

--- New rows that follow each other in a sequence.
---@class rille.BatchSegment
---@field first integer
---@field count integer
---@field keys integer[] that they attend to, their own last
---@field length integer of those. Lua's `#` searches a list, which would make decoding slower as contexts grow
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
    local segment = { first = first_new, count = #self.ids - first_new, keys = keys, length = #keys, parent = parent }
    table.insert(self.segments, segment)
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
---@param length integer of those
---@return integer
function Batch:add_continuation(id, keys, length)
  local row = #self.ids
  self.ids[row + 1], self.positions[row + 1] = id, length - 1
  table.insert(self.segments, { first = row, count = 1, keys = keys, length = length })
  return row
end

--- Visits the rows in order, each with its own key and that of the token before it.
---@param visit fun(row: integer, key: integer, previous_key: integer?)
function Batch:each_row(visit)
  for _, segment in ipairs(self.segments) do
    for i = 1, segment.count do
      local position = segment.length - segment.count + i
      visit(segment.first + i - 1, segment.keys[position], segment.keys[position - 1])
    end
  end
end

---@class rille.BatchTensors
---@field ids rille.Tensor
---@field positions rille.Tensor
---@field segments rille.Tensor for the attention kernel, as are the key rows
---@field key_rows rille.Tensor may have entries that no segment lists
---@field branches? rille.Tensor for the layers with a state
---@field forks? integer the slots that those name, where there is no cache
---@field slots? rille.Tensor where in the cache each row's keys and values go
---@field window_segments? rille.Tensor the same three for the cache of sliding layers, which holds only the window
---@field window_key_rows? rille.Tensor
---@field window_slots? rille.Tensor

---@param values integer[]
---@param shape integer[]
---@param device rille.Device
---@return rille.Tensor
local function tensor_of(values, shape, device)
  local tensor, elements = handle.to_fill(shape, "i32")
  for i, value in ipairs(values) do
    elements[i - 1] = value
  end
  return transfer.placed(tensor, device)
end

--- For a pass with no cache, in which keys are rows.
---@param device rille.Device
---@return rille.BatchTensors
function Batch:tensors(device)
  local entries, keys = {}, {}
  for _, segment in ipairs(self.segments) do
    tables.extend(entries, { segment.first, segment.count, #keys, segment.length })
    tables.extend(keys, segment.keys)
  end
  return {
    ids = tensor_of(self.ids, { #self.ids }, device),
    positions = tensor_of(self.positions, { #self.ids }, device),
    segments = tensor_of(entries, { #self.segments, 4 }, device),
    key_rows = tensor_of(keys, { #keys }, device),
  }
end

return Batch
