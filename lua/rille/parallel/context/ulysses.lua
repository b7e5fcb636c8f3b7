--- Ulysses (Jacobs et al. 2023): an all-to-all trades some rows of all heads for all rows of some heads, and back.
--- Nothing here is recorded for autograd. A collective takes equal parts, so shorter shares are padded on the way.
local handle = require("rille.tensor.handle")
local kernels = require("rille.tensor.kernels")
local raw = require("rille.tensor.raw")
local scope = require("rille.tensor.scope")

local ulysses = {}

local copy = kernels.get("copy")

---@class rille.Ulysses
---@field group rille.ProcessGroup
---@field shares table<integer, integer> the rows of each rank, from 0

--- How often each key head must be repeated for the ranks to get equally many. The count of heads that this gives is
--- the least common multiple, which divides the query heads if both numbers do.
---@param ranks integer
---@param kv_heads integer
---@return integer
function ulysses.repeats(ranks, kv_heads)
  local repeats = 1
  while kv_heads * repeats % ranks ~= 0 do
    repeats = repeats + 1
  end
  return repeats
end

--- Room for what goes to each rank.
---@param trade rille.Ulysses
---@param like rille.Tensor
---@param heads integer for one rank
---@return rille.Tensor parcels [U, B, the most rows, heads, D]
---@return integer rows of all ranks
local function new_parcels(trade, like, heads)
  local ranks = trade.group.size
  local most, rows = 0, 0
  for rank = 0, ranks - 1 do
    most = math.max(most, trade.shares[rank])
    rows = rows + trade.shares[rank]
  end
  local shape = { ranks, like._shape[1], most, heads, like._shape[4] }
  if most * ranks > rows then -- some are padded
    return raw.full(0, shape, like._dtype, like._device), rows
  end
  return handle.empty(shape, like._dtype, like._device), rows
end

--- A tensor [B, rows, U heads, D] seen as [U, B, rows, heads, D].
---@param x rille.Tensor
---@param ranks integer
---@return rille.Tensor
local function by_heads(x, ranks)
  local shape, strides = x._shape, x._strides
  local heads = shape[3] / ranks
  return handle.view(x, { ranks, shape[1], shape[2], heads, shape[4] }, { heads * strides[3], unpack(strides) })
end

--- Calls `visit` with the views of the parcels and of a tensor [B, all rows, heads, D] that hold each rank's rows.
---@param trade rille.Ulysses
---@param parcels rille.Tensor
---@param x rille.Tensor
---@param visit fun(in_parcel: rille.Tensor, in_x: rille.Tensor)
local function each_share(trade, parcels, x, visit)
  local first = 1
  for rank = 0, trade.group.size - 1 do
    local count = trade.shares[rank]
    visit(raw.narrowed(parcels:select(1, rank + 1), 2, 1, count), raw.narrowed(x, 2, first, count))
    first = first + count
  end
end

---@param x rille.Tensor
---@param trade rille.Ulysses
---@return rille.Tensor
local function to_heads(x, trade)
  local group, heads = trade.group, x._shape[3] / trade.group.size
  local parcels, rows = new_parcels(trade, x, heads)
  copy(raw.narrowed(parcels, 3, 1, x._shape[2]), by_heads(x, group.size))
  local result = handle.empty({ x._shape[1], rows, heads, x._shape[4] }, x._dtype, x._device)
  each_share(trade, group:all_to_all(parcels), result, function(in_parcel, in_result)
    copy(in_result, in_parcel)
  end)
  return result
end

---@param x rille.Tensor
---@param trade rille.Ulysses
---@return rille.Tensor
local function to_rows(x, trade)
  local group, rows = trade.group, trade.shares[trade.group.rank]
  local parcels = new_parcels(trade, x, x._shape[3])
  each_share(trade, parcels, x, function(in_parcel, in_x)
    copy(in_parcel, in_x)
  end)
  local result = handle.empty({ x._shape[1], rows, x._shape[3] * group.size, x._shape[4] }, x._dtype, x._device)
  copy(by_heads(result, group.size), raw.narrowed(group:all_to_all(parcels), 3, 1, rows))
  return result
end

--- From [B, this rank's rows, heads, D] to [B, all rows, this rank's heads, D].
---@param x rille.Tensor
---@param trade rille.Ulysses
---@return rille.Tensor
function ulysses.to_heads(x, trade)
  return trade.group.size == 1 and handle.view(x) or scope(to_heads, x, trade)
end

--- The other way.
---@param x rille.Tensor
---@param trade rille.Ulysses
---@return rille.Tensor
function ulysses.to_rows(x, trade)
  return trade.group.size == 1 and handle.view(x) or scope(to_rows, x, trade)
end

return ulysses
