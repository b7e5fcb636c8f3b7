-- Rows for routing, and for products with a matrix for each expert.
local inputs = require("support.op_table.inputs")
local rille = require("rille")

local randn, indices, laid_out = inputs.randn, inputs.indices, inputs.laid_out
local each, reference = inputs.each, inputs.reference

local rows = {}

-- Sizes are N, X and K.
local ROUTES = each("normalize", { false, true }, {
  { sizes = { 0, 4, 2 } },
  { sizes = { 3, 4, 0 } },
  { sizes = { 3, 1, 1 } },
  { sizes = { 5, 35, 35 }, ties = true },
  { sizes = { 9, 19, 4 }, ties = true },
  { sizes = { 9, 5, 4 }, possible = 2 },
  { sizes = { 127, 131, 2 } },
})

local function route_inputs(T, case)
  local tokens, count, picks = unpack(case.sizes)
  local logits = randn({ tokens, count })
  if case.possible then
    logits:narrow(2, 2, count - case.possible):fill_(-math.huge)
  end
  return rille.zeros({ tokens, picks }, { dtype = "i32" }), (case.ties and logits:round() or logits):to(T)
end

-- A difference of logits is off by a few units, which exp turns into a relative error; then a sum and a quotient.
local ROUTE_UNITS = 8

rows.route = {
  units = ROUTE_UNITS,
  cases = ROUTES,
  run = function(k, T, case)
    local experts, logits = route_inputs(T, case)
    return k.route(experts, logits, case.normalize), experts
  end,
}

rows.route_backward = {
  units = 2 * ROUTE_UNITS, -- as above, times a difference of gradients
  cases = ROUTES,
  run = function(k, T, case)
    local experts, logits = route_inputs(T, case)
    local weights = reference("route", experts, logits, case.normalize)
    return k.route_backward(experts, logits, case.normalize, weights, randn(weights:shape()))
  end,
}

-- Sizes are R, the picks for each row, X, K and N. Some experts get no pick, and some more than a block holds.
local GROUPS = {
  { sizes = { 0, 2, 3, 4, 5 } },
  { sizes = { 2, 0, 3, 4, 5 } },
  { sizes = { 2, 1, 3, 0, 5 } },
  { sizes = { 2, 1, 3, 4, 0 } },
  { sizes = { 1, 1, 1, 1, 1 } },
  { sizes = { 3, 2, 9, 33, 67 } },
  { sizes = { 7, 3, 2, 19, 259 } },
  { sizes = { 181, 3, 2, 35, 9 } },
}
-- Rows of whole 16 bytes, in tiles of both sizes.
local GPU_GROUPS = each("only", { "bf16" }, { { sizes = { 50, 3, 2, 136, 72 } }, { sizes = { 135, 2, 2, 40, 136 } } })
-- One running sum of K terms is off by about sqrt(K) / 2 units: 9 for the largest group here.
local GROUP_UNITS = 16

local function group_inputs(T, case)
  local tokens, picks, count, depth = unpack(case.sizes)
  return randn({ tokens, depth }, T), indices({ tokens * picks }, count)
end

rows.grouped_matmul = {
  units = GROUP_UNITS,
  cases = each("weights", { "plain", "transposed", "padded" }, GROUPS),
  gpu_cases = each("weights", { "plain", "transposed" }, GPU_GROUPS),
  run = function(k, T, case)
    local x, experts = group_inputs(T, case)
    return k.grouped_matmul(x, experts, (laid_out(case.weights, { unpack(case.sizes, 3) }, T)))
  end,
}

rows.grouped_outer = {
  units = GROUP_UNITS,
  cases = GROUPS,
  gpu_cases = GPU_GROUPS,
  run = function(k, T, case)
    local x, experts = group_inputs(T, case)
    local count, depth, columns = unpack(case.sizes, 3)
    local dweights = randn({ count, columns, depth })
    k.grouped_outer(x, experts, dweights, randn({ experts:numel(), columns }, T))
    return dweights
  end,
}

return rows
