--- The arguments of the attention kernel for each step of the ring: this rank's queries on one rank's keys.
local create = require("rille.tensor.create")
local segments = require("rille.parallel.context.segments")
local spans = require("rille.parallel.context.spans")
local tables = require("rille.base.tables")

local blocks = {}

--- Its tensors are kept, since backward uses them after the scope in which they were made.
---@class rille.RingBlock
---@field keys integer how many rows of keys it has
---@field segments? rille.Tensor nil if no query here sees any of them
---@field key_rows? rille.Tensor nil if each segment's keys are adjacent
---@field queries? rille.Tensor the places of the queries that see some of them; nil if all do
---@field causal boolean

---@param list table
---@param device rille.Device
---@return rille.Tensor
local function kept_indices(list, device)
  return create.indices(list, device, "plan"):keep()
end

---@param seen { queries: integer, keys: rille.Span[] }[]
---@param device rille.Device
---@return rille.Tensor segments
---@return rille.Tensor? key_rows
local function kernel_arguments(seen, device)
  local has_gaps = tables.any(seen, function(piece)
    return #piece.keys > 1
  end)
  local rows = { { 0, 0, 0, 0 } }
  local key_rows, first_query = {}, 0
  for i, piece in ipairs(seen) do
    rows[i] = { first_query, piece.queries, has_gaps and #key_rows or piece.keys[1].first, spans.count(piece.keys) }
    first_query = first_query + piece.queries
    if has_gaps then
      spans.rows(piece.keys, key_rows)
    end
  end
  return kept_indices(rows, device), has_gaps and kept_indices(key_rows, device) or nil
end

--- Keys of another rank lie wholly before or after a piece, so only a rank's own block needs the causal mask. The
--- kernel takes no query without a key, so such queries are left out.
---@param pieces rille.Segment[] this rank's queries
---@param held rille.Span[] the rows of the keys
---@param is_own boolean
---@param causal boolean
---@param device rille.Device
---@return rille.RingBlock
local function new_block(pieces, held, is_own, causal, device)
  local seen, queries = {}, {}
  local place = 0
  for _, piece in ipairs(pieces) do
    local count = piece.stop - piece.first
    local keys = spans.places_of(held, piece.keys, causal and piece.stop or math.huge)
    if keys[1] then
      seen[#seen + 1] = { queries = count, keys = keys }
      spans.append(queries, place, place + count)
    end
    place = place + count
  end
  local block = { keys = spans.count(held), causal = causal and is_own }
  if is_own or seen[1] then
    block.segments, block.key_rows = kernel_arguments(seen, device)
    block.queries = #seen < #pieces and kept_indices(spans.rows(queries), device) or nil
  end
  return block
end

--- In the order in which they come by: this rank's own, then that of the rank before it, and so on.
---@param ring rille.ProcessGroup
---@param parts rille.Partition
---@param all_segments rille.Segment[]
---@param causal boolean
---@param device rille.Device
---@return rille.RingBlock[]
function blocks.list(ring, parts, all_segments, causal, device)
  local pieces = segments.within(all_segments, parts.of_ring[ring.rank])
  local list = {}
  for step = 1, ring.size do
    list[step] = new_block(pieces, parts.of_ring[(ring.rank - step + 1) % ring.size], step == 1, causal, device)
  end
  return list
end

return blocks
