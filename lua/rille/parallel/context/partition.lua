--- Which rank holds which rows of a sequence, and moving between the whole and the parts.
local differentiable = require("rille.parallel.differentiable")
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local raw = require("rille.tensor.raw")
local scope = require("rille.tensor.scope")
local shapes = require("rille.tensor.shapes")
local spans = require("rille.parallel.context.spans")

local partition = {}

local copy = kernels.get("copy")

--- Its tables go by rank, from 0.
---@class rille.Partition
---@field length integer
---@field group rille.ProcessGroup
---@field of_rank table<integer, rille.Span[]> the rows of each rank of the group
---@field of_ring table<integer, rille.Span[]> the rows of each place in the ring, over all its Ulysses ranks
---@field shares table<integer, integer> how many rows each rank of this one's Ulysses group has
---@field most integer rows on any rank

--- Where part `index`, from 0, starts and stops, among `parts` whose sizes differ by at most 1.
---@param count integer
---@param parts integer
---@param index integer
---@return integer first
---@return integer stop
local function even_part(count, parts, index)
  return math.floor(count * index / parts), math.floor(count * (index + 1) / parts)
end

--- Each place in the ring gets an early and a late chunk, so that all have as much causal work.
---@param context rille.ContextParallel
---@param length integer
---@return rille.Partition
function partition.new(context, length)
  local ring, ulysses = context.ring, context.ulysses
  local parts = { length = length, group = context.group, of_rank = {}, of_ring = {}, shares = {}, most = 0 }
  for place = 0, ring.size - 1 do
    local rows = {}
    spans.append(rows, even_part(length, 2 * ring.size, place))
    spans.append(rows, even_part(length, 2 * ring.size, 2 * ring.size - 1 - place))
    parts.of_ring[place] = rows
    for share = 0, ulysses.size - 1 do
      local first, stop = even_part(spans.count(rows), ulysses.size, share)
      parts.of_rank[share * ring.size + place] = spans.at_places(rows, first, stop)
      parts.most = math.max(parts.most, stop - first)
      if place == ring.rank then
        parts.shares[share] = stop - first
      end
    end
  end
  return parts
end

--- Calls `visit` with the views of a rank's part and of the whole that hold the same rows.
---@param rows rille.Span[]
---@param part rille.Tensor
---@param whole rille.Tensor
---@param visit fun(in_part: rille.Tensor, in_whole: rille.Tensor)
local function each_span(rows, part, whole, visit)
  local place = 0
  for _, span in ipairs(rows) do
    local count = span.stop - span.first
    visit(raw.narrowed(part, 2, place + 1, count), raw.narrowed(whole, 2, span.first + 1, count))
    place = place + count
  end
end

---@param whole rille.Tensor [B, S, ...]
---@param parts rille.Partition
---@return rille.Tensor
local function own_part(whole, parts)
  local rows = parts.of_rank[parts.group.rank]
  local part = handle.empty(shapes.with(whole._shape, 2, spans.count(rows)), whole._dtype, whole._device)
  each_span(rows, part, whole, function(in_part, in_whole)
    copy(in_part, in_whole)
  end)
  return part
end

--- The ranks' parts along dimension 1, each padded to the longest, since a collective takes equal parts.
---@param part rille.Tensor
---@param parts rille.Partition
---@return rille.Tensor
local function all_parts(part, parts)
  if part._shape[2] == parts.most then
    return parts.group:all_gather(part)
  end
  local padded = raw.full(0, shapes.with(part._shape, 2, parts.most), part._dtype, part._device)
  copy(raw.narrowed(padded, 2, 1, part._shape[2]), part)
  return parts.group:all_gather(padded)
end

---@param part rille.Tensor [B, this rank's rows, ...]
---@param parts rille.Partition
---@return rille.Tensor
local function joined(part, parts)
  local all = scope(all_parts, part, parts)
  local batch = part._shape[1]
  local whole = handle.empty(shapes.with(part._shape, 2, parts.length), part._dtype, part._device)
  for rank = 0, parts.group.size - 1 do
    each_span(parts.of_rank[rank], raw.narrowed(all, 1, rank * batch + 1, batch), whole, function(in_part, in_whole)
      copy(in_whole, in_part)
    end)
  end
  return whole
end

--- Every rank computes the same loss from the whole, so neither direction sums: each is the other's backward.
partition.split = differentiable.exchange("plan:split", own_part, joined)
partition.gather = differentiable.exchange("plan:gather", joined, own_part)

return partition
