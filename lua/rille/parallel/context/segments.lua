--- What attends to what. Dense, packed and prefix-sharing sequences all become runs: rows that have the same keys.
local attention = require("rille.nn.ops.attention")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local spans = require("rille.parallel.context.spans")

local runs = {}

--- The rows from `first` to `stop`, or some of them. A causal row sees only the keys up to itself.
---@class rille.ContextRun
---@field first integer
---@field stop integer
---@field position integer of its first row, in its sequence
---@field keys rille.Span[]

---@param length integer
---@param cu_seqlens? rille.Tensor|integer[] one sequence by default
---@return rille.ContextRun[]
function runs.of_sequences(length, cu_seqlens)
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
---@return rille.ContextRun
local function checked_run(given, first, what)
  if check.type(given, "table", what).first ~= first then
    errors.raise("%s must start at row %d, got %s", what, first, check.describe(given.first))
  end
  local count = check.integer(given.count, what .. ": count", 1)
  local rows, keys, previous = check.type(given.keys, "table", what .. ": keys"), {}, -1
  for _, row in ipairs(rows) do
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

--- From the runs of a `rille.Batch`.
---@param length integer
---@param given any
---@return rille.ContextRun[]
function runs.of_batch(length, given)
  local list, covered = {}, 0
  for i, run in ipairs(check.list(given, "plan: runs")) do
    list[i] = checked_run(run, covered, "plan: run " .. i)
    covered = list[i].stop
  end
  if covered ~= length then
    errors.raise("plan: the runs cover %d rows, but the length is %d", covered, length)
  end
  return list
end

--- The runs cut down to some rows, in order.
---@param list rille.ContextRun[]
---@param rows rille.Span[]
---@return rille.ContextRun[]
function runs.within(list, rows)
  local pieces = {}
  for _, span in ipairs(rows) do
    for _, run in ipairs(list) do
      local first, stop = math.max(run.first, span.first), math.min(run.stop, span.stop)
      if first < stop then
        local position = run.position + first - run.first
        pieces[#pieces + 1] = { first = first, stop = stop, position = position, keys = run.keys }
      end
    end
  end
  return pieces
end

return runs
