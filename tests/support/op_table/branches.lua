-- Rows for the layers that carry a state through a trie. A branch here is its rows, source, target and `follows`.
local inputs = require("support.op_table.inputs")
local rille = require("rille")

local randn, i32, each, joined, reference = inputs.randn, inputs.i32, inputs.each, inputs.joined, inputs.reference

local rows = {}

local SLOTS = 6
local TRIES = {
  none = {},
  one = { { 1, 0, -1, 0 } },
  long = { { 70, -1, 0, 0 }, { 67, 0, -1, 1 } },
  -- Three trees. The first has branches that are empty or shorter than a tail, and the second starts from a slot.
  forks = {
    { 5, -1, 0, 0 },
    { 1, 0, 1, 1 },
    { 19, 0, -1, 1 },
    { 0, 1, 2, 1 },
    { 2, 2, -1, 1 },
    { 9, 1, -1, 1 },
    { 3, 3, 4, 0 },
    { 11, 4, -1, 1 },
    { 4, -1, -1, 0 },
  },
  -- As in decode and prefill, which have no backward.
  in_place = {
    { 1, 2, 2, 0 },
    { 1, 0, 0, 0 },
    { 2, 1, 1, 0 },
    { 9, 1, 1, 1 },
    { 0, 3, 3, 0 },
    { 1, -1, 4, 0 },
    { 0, -1, 5, 0 },
  },
}

-- The last branch gets the first rows, so that no body can take the row before a branch for its parent.
local function branches_of(case)
  local trie, count = TRIES[case.trie], 0
  local branches = rille.zeros({ #trie, 5 }, { dtype = "i32" })
  for i = #trie, 1, -1 do
    branches[i]:copy_(i32({ count, unpack(trie[i]) }))
    count = count + trie[i][1]
  end
  return branches, count
end

-- Sizes are the channels and the taps.
local CONVOLUTIONS = {
  { trie = "none", sizes = { 3, 2 } },
  { trie = "one", sizes = { 0, 2 } },
  { trie = "one", sizes = { 1, 3 } },
  { trie = "forks", sizes = { 19, 1 } },
  { trie = "forks", sizes = { 307, 4 } },
  { trie = "long", sizes = { 16, 3 } },
}

local function conv_inputs(T, case)
  local channels, taps = unpack(case.sizes)
  local branches, count = branches_of(case)
  return randn({ SLOTS, taps - 1, channels }, T), randn({ count, channels }, T), randn(case.sizes, T), branches
end

rows.short_conv = {
  units = 4, -- a sum of four products
  cases = each("bias", { false, true }, joined(CONVOLUTIONS, { { trie = "in_place", sizes = { 24, 4 } } })),
  run = function(k, T, case)
    local tails, x, weight, branches = conv_inputs(T, case)
    return k.short_conv(tails, x, weight, branches, case.bias and randn({ case.sizes[1] }, T) or nil), tails
  end,
}

rows.short_conv_backward = {
  units = 16, -- the weight's gradient is a running sum over up to 137 rows
  cases = each("frozen", { false, true }, CONVOLUTIONS),
  run = function(k, T, case)
    local tails, x, weight, branches = conv_inputs(T, case)
    reference("short_conv", tails, x, weight, branches)
    local dy, dweight = randn(x:shape(), T), randn(case.sizes)
    return k.short_conv_backward(tails, x, weight, branches, dy, not case.frozen and dweight or nil), dweight
  end,
}

-- Sizes are H, G, K and D. Decays reach `decay` times a normal number.
local DELTAS = {
  { trie = "none", sizes = { 2, 1, 4, 4 }, decay = 1 },
  { trie = "one", sizes = { 1, 1, 1, 1 }, decay = 1 },
  { trie = "forks", sizes = { 4, 2, 19, 35 }, decay = 0.3 },
  { trie = "forks", sizes = { 1, 1, 35, 5 }, decay = 30 },
  { trie = "long", sizes = { 2, 2, 8, 8 }, decay = 0.01 },
}
local GPU_DELTAS = { { trie = "forks", sizes = { 1, 1, 128, 128 }, decay = 0.1, only = "bf16" } }

-- Keys have length 1 and beta is below 1, as in models. The state would otherwise grow without bound.
local function delta_inputs(T, case)
  local heads, key_heads, key_dim, value_dim = unpack(case.sizes)
  local branches, count = branches_of(case)
  local q, keys = randn({ count, key_heads, key_dim }, T), randn({ count, key_heads, key_dim })
  return {
    randn({ SLOTS, heads, key_dim, value_dim }),
    q,
    (keys / keys:square():sum(3):sqrt():unsqueeze(3)):to(T),
    randn({ count, heads, value_dim }, T),
    randn({ count, heads }):abs() * -case.decay,
    randn({ count, heads }):sigmoid(),
    branches,
  }
end

rows.delta_rule = {
  units = 16, -- each token rounds the state and its decay, and the state remembers some tens of tokens
  cases = joined(DELTAS, { { trie = "in_place", sizes = { 3, 1, 17, 33 }, decay = 0.3 } }),
  gpu_cases = GPU_DELTAS,
  run = function(k, T, case)
    local given = delta_inputs(T, case)
    return k.delta_rule(unpack(given)), given[1]
  end,
}

rows.delta_rule_backward = {
  -- As forward, twice. The decay's gradient also adds up a branch's differences of terms that are as large as itself.
  units = 64,
  cases = DELTAS,
  gpu_cases = GPU_DELTAS,
  run = function(k, T, case)
    local given = delta_inputs(T, case)
    given[8] = randn(reference("delta_rule", unpack(given)):shape(), T)
    return k.delta_rule_backward(unpack(given))
  end,
}

return rows
