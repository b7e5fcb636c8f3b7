-- Rows for the kernels that treat each element by itself.
local inputs = require("support.op_table.inputs")
local numbers = require("support.numbers")
local rille = require("rille")

local randn, values, laid_out, each = inputs.randn, inputs.values, inputs.laid_out, inputs.each
local joined, words, DTYPES, SHAPES = inputs.joined, inputs.words, inputs.DTYPES, inputs.SHAPES

local rows = {}

local INF, NAN = math.huge, 0 / 0
local SPECIAL = { 0, -0.0, 1, -1, 0.5, 2.5, -1.5, 1e-20, 80, -80, 200, -200, 1e10, INF, -INF, NAN, 3 }

rows.copy = {
  cases = joined(
    each("from", DTYPES, each("to", DTYPES, { { shape = { 3, 19 } } })),
    joined(SHAPES, {
      { shape = { 17, 1031 }, x = "transposed", out = "padded", to = "bf16" },
      { shape = { 2, 3, 21 }, x = "same_rows", out = "transposed" },
      { shape = { 5, 21 }, x = "same_columns", out = "padded" },
      { shape = { #SPECIAL }, special = true, to = "bf16" },
      { shape = { #SPECIAL }, special = true, to = "i32" },
    })
  ),
  gpu_cases = each("to", { "f32", "bf16" }, {
    { shape = { 3, 40 } },
    { shape = { 2, 3, 5, 16 }, x = "heads_first" },
    { shape = { 2, 1, 3, 1, 9 }, x = "padded", out = "padded" },
  }),
  run = function(k, T, case)
    local out, whole = laid_out(case.out, case.shape, case.to or T)
    k.copy(out, case.special and rille.tensor(SPECIAL):to(T) or (laid_out(case.x, case.shape, case.from or T)))
    return whole
  end,
}

local UNARY =
  words("exp log log1p expm1 sqrt sin cos tanh erf floor ceil round sigmoid logsigmoid softplus silu gelu gelu_slope")
rows.unary = {
  -- exp is good to 4 units, and gelu magnifies the rounding of its argument, which reaches 14 at x = -4.5.
  -- gelu_slope crosses 0, hence the floor.
  units = 32,
  pointwise = true,
  floor = { gelu_slope = 1 },
  cases = joined(
    each("op", UNARY, { { shape = { 5, 21 } }, { shape = { 5, 21 }, x = "transposed" }, { special = true } }),
    each("op", { "exp", "tanh" }, SHAPES)
  ),
  run = function(k, T, case)
    return k.unary(case.special and rille.tensor(SPECIAL):to(T) or laid_out(case.x, case.shape, T), case.op)
  end,
}

rows.binary = {
  gpu_units = { pow = 10 }, -- CUDA's powf is within 4 ulp, and the reference's within 1
  pointwise = true,
  cases = joined(
    each("op", words("add sub mul div pow maximum minimum eq ne lt le"), {
      { shape = { 3, 21 } },
      { shape = { 3, 21 }, a = "transposed", b = "same_rows", out = "padded" },
      { shape = { 3, 21 }, a = "same_columns", out = "transposed", b_type = "i64", out_type = "f32" },
      { shape = { 3, 21 }, out_type = "bool" },
      { shape = { 21, 3 }, b = "same_rows" },
      { shape = { 3, 37 }, a = "same_columns" },
      { shape = { #SPECIAL, #SPECIAL }, special = true },
    }),
    joined(
      each("op", words("add sub mul maximum minimum eq ne lt le"), {
        { shape = { 3, 21 }, b = "transposed", a_type = "i32", b_type = "u8", out_type = "i64" },
      }),
      each("op", { "mul" }, SHAPES)
    )
  ),
  run = function(k, T, case)
    local a, b = laid_out(case.a, case.shape, case.a_type or T), laid_out(case.b, case.shape, case.b_type or T)
    if case.special then
      a = rille.tensor(SPECIAL):to(T):expand(case.shape)
      b = a:transpose(1, 2)
    end
    local out, whole = laid_out(case.out, case.shape, case.out_type or T)
    k.binary(out, a, b, case.op)
    return whole
  end,
}

rows.gelu_backward = {
  units = 16, -- as swiglu_backward
  cases = SHAPES,
  run = function(k, T, case)
    return k.gelu_backward(randn(case.shape, T), (randn(case.shape) * 2):to(T))
  end,
}

rows.where = {
  cases = joined(SHAPES, each("dtype", DTYPES, { { shape = { 3, 21 }, mask = "same_rows", a = "transposed" } })),
  run = function(k, T, case)
    local a, b = laid_out(case.a, case.shape, case.dtype or T), values(case.shape, case.dtype or T)
    return k.where(laid_out(case.mask, case.shape, "bool"), a, b)
  end,
}

rows.random = {
  cases = each("distribution", { "uniform", "normal" }, { { shape = { 0 } }, { shape = { 3, 201 } } }),
  run = function(k, T, case)
    local out = rille.zeros(case.shape, { dtype = T })
    k.random(out, 2 ^ 40 + 5, 2 ^ 33 + 1, case.distribution)
    return out
  end,
}

local GATED = {
  { shape = { 1, 1 } },
  { shape = { 0, 3 } },
  { shape = { 3, 0 } },
  { shape = { 3, 7 }, layout = "padded" },
  { shape = { 1, 2 ^ 14 + 3 } },
  { shape = { 31, 531 }, layout = "padded" },
}

-- The gate, with that deviation, and the other factor.
local function gated(T, case, deviation)
  return laid_out(case.layout, case.shape, T):mul_(deviation), randn(case.shape, T)
end

rows.swiglu = {
  units = 8, -- exp, a sum, a quotient and two products
  pointwise = true,
  cases = GATED,
  run = function(k, T, case)
    return k.swiglu(gated(T, case, 4))
  end,
}

rows.swiglu_backward = {
  units = 16, -- as above, and 1 - sigmoid(gate) is multiplied by a gate of up to 16
  cases = GATED,
  run = function(k, T, case)
    return k.swiglu_backward(randn(case.shape, T), gated(T, case, 4))
  end,
}

rows.geglu = {
  units = 8, -- as swiglu, but of the largest element: far below 0, exp multiplies the error of a cubic
  cases = GATED,
  run = function(k, T, case)
    return k.geglu(randn(case.shape, T):mul_(4), (laid_out(case.layout, case.shape, T)))
  end,
}

rows.geglu_backward = {
  units = 16, -- as gelu_backward
  cases = GATED,
  run = function(k, T, case)
    return k.geglu_backward(randn(case.shape, T), randn(case.shape, T):mul_(2), (laid_out(case.layout, case.shape, T)))
  end,
}

-- Runs that are shorter than a vector, and longer than a thread's block; counters that pass 2^32.
local KEYED = {
  { shape = { 3, 201 }, keys = { 7, 0, 1, 2 } },
  { shape = { 3, 201 }, keys = { 2 ^ 32 - 99, 5, 21, 63 } },
  { shape = { 2 ^ 14 + 3 }, keys = { 12345, 2 ^ 33 + 1, 1500, 4500 } },
}

-- The weight and the remainder.
local function split(k, master, keys)
  local weight, remainder = randn(master:shape(), "bf16"), randn(master:shape(), "bf16")
  local key, skipped, run, gap = unpack(keys or {})
  k.stochastic_round(weight, master, key, skipped, run, gap, remainder)
  return weight, remainder
end

local ROUNDED = joined(joined(SHAPES, KEYED), { { shape = { #SPECIAL + 2 }, special = true } })

local function to_round(case)
  return case.special and rille.tensor(joined(SPECIAL, { 3.4e38, -3.4e38 })) or randn(case.shape)
end

rows.stochastic_round = {
  dtypes = { "bf16" },
  cases = ROUNDED,
  run = function(k, T, case)
    local out = rille.zeros(case.shape, { dtype = T })
    k.stochastic_round(out, to_round(case), unpack(case.keys or {}))
    return out
  end,
}

rows.join_master = {
  dtypes = { "bf16" },
  cases = ROUNDED,
  run = function(k, _, case)
    local master = to_round(case)
    local weight, remainder = split(k, master, case.keys)
    local again = k.join_master(weight, remainder, unpack(case.keys or {}))
    local largest = (2 - 2 ^ -7) * 2 ^ 127
    numbers.close(master, again, function(value)
      return math.max(0, math.abs(value) - largest)
    end)
    return again
  end,
}

rows.adamw = {
  units = 8, -- a handful of operations, and coefficients that are rounded to f32
  cases = joined(SHAPES, KEYED),
  run = function(k, T, case)
    local master, mean, variance = randn(case.shape), randn(case.shape), rille.rand(case.shape) + 0.1
    local weight, remainder = master, nil
    if T == "bf16" then
      weight, remainder = split(k, master, case.keys)
    end
    local settings = joined({ 0.5, 0.1, 0.9, 0.99, 1e-3, 0.2, 3 }, case.keys or {})
    k.adamw(weight, remainder, mean, variance, randn(case.shape), unpack(settings))
    if remainder then -- the allowance of a whole bf16 step would let any rounding pass
      master = k.join_master(weight, remainder, unpack(case.keys or {}))
      numbers.close(split(k, master, case.keys), weight, 0, "the weight as the master's rounding")
    end
    return weight, master, mean, variance
  end,
}

return rows
