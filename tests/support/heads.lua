-- For specs of the ops on a language model's head.
local Int8 = require("rille.nn.ops.int8")
local head = require("rille.nn.ops.head")
local meta = require("rille.tensor.meta")

local heads = {}

-- The weight as a quantized model holds it.
function heads.quantized(weight)
  local stored = meta.new(weight:shape(), weight:dtype(), weight:device())
  stored._int8 = Int8.empty(1, weight:size(1), weight:size(2), weight:device())
  stored._int8:set(1, 1, weight:detach())
  return stored
end

-- Calls `fn(...)` with chunks of at most 1000 logits, and slices of 64 ids.
function heads.in_pieces(fn, ...)
  local limits, small = head.LIMITS, { chunk = 1000, slice = 1, ids = 64 }
  head.LIMITS = { cpu = small, cuda = small }
  local results = { pcall(fn, ...) }
  head.LIMITS = limits
  if not results[1] then
    error(results[2], 0)
  end
  return unpack(results, 2, table.maxn(results))
end

return heads
