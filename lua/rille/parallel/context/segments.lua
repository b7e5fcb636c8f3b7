--- What attends to what. Dense, packed and prefix-sharing sequences all become segments: rows that have the same
--- keys. The public option of `plan` calls them runs.
local attention = require("rille.nn.ops.attention")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local spans = require("rille.parallel.context.spans")

local segments = {}

--- The rows from `first` to `stop`, or some of them. A causal row sees only the keys up to itself.
---@class rille.Segment
---@field first integer
---@field stop integer
---@field position integer of its first row, in its sequence
---@field keys rille.Span[]

---@param length integer
---@param cu_seqlens? rille.Tensor|integer[] one sequence by default
---@return rille.Segment[]
function segments.of_sequences(length, cu_seqlens)
  local list = {}
  for i, segment in ipairs(attention.packed_segments(cu_seqlens or { 0, length }, length, "plan")) do
    local first, stop = segment[1], segment[1] + segment[2]
    list[i] = { first = first, stop = stop, position = 0, keys = { { first = first, stop = stop } } }
  end
  return list
end

---@param given any
---@param first integer the row at which it must start
---@param what string
---@return rille.Segment
local function checked_segment(given, first, what)
  if check.type(given, "table", what).first ~= first then
    errors.raise("%s must start at row %d, got %s", what, first, check.describe(given.first))
  end
  local count = check.integer(given.count, what .. ": count", 1)
  local keys, previous = {}, -1
  for _, row in ipairs(check.type(given.keys, "table", what .. ": keys")) do
    if type(row) ~= "number" or row % 1 ~= 0 or row <= previous then
      errors.raise("%s: keys must be ascending rows from 0, got %s", what, check.describe(row))
    end
    spans.append(keys, row, row + 1)
    previous = row
  end
  local last = keys[#keys]
  if not last or last.first > first or last.stop ~= first + count then
    errors.raise("%s: keys must end with its own rows, %d to %d", what, first, first + count - 1)
  end
  return { first = first, stop = first + count, position = spans.count(keys) - count, keys = keys }
end

--- From the segments of a `rille.Batch`.
---@param length integer
---@param given any
---@return rille.Segment[]
function segments.of_batch(length, given)
  local list, covered = {}, 0
  for i, segment in ipairs(check.list(given, "plan: runs")) do
    list[i] = checked_segment(segment, covered, "plan: run " .. i)
    covered = list[i].stop
  end
  if covered ~= length then
    errors.raise("plan: the runs cover %d rows, but the length is %d", covered, length)
  end
  return list
end

--- The segments cut down to some rows, in order.
---@param list rille.Segment[]
---@param rows rille.Span[]
---@return rille.Segment[]
function segments.within(list, rows)
  local pieces = {}
  for _, span in ipairs(rows) do
    for _, segment in ipairs(list) do
      local first, stop = math.max(segment.first, span.first), math.min(segment.stop, span.stop)
      if first < stop then
        local position = segment.position + first - segment.first
        pieces[#pieces + 1] = { first = first, stop = stop, position = position, keys = segment.keys }
      end
    end
  end
  return pieces
end

return segments
