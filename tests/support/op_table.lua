-- One row per kernel. `run(k, T, case)` calls one kernel set's bodies, `k.NAME`, with T as the floating dtype, and
-- returns the tensors to compare with the reference's. Random inputs repeat from set to set.
--
-- `units` is the error allowed, in f32 roundings (2^-24) of a result's largest element, or with `pointwise`, of each
-- element. No `units` means the same values. `bf16_units` replaces it, by result, on an ISA that multiplies in bf16.
-- Sizes lie just past the vector widths (4, 8, 16), the size at which threads start (2^14), and each body's blocks.
--
-- `gpu_cases` add what only the GPU's bodies treat apart, some `only` in one dtype. `gpu_units` replaces `units` by op.
local rille = require("rille")
local shapes = require("rille.tensor.shapes")

local rows = {}

local INF, NAN = math.huge, 0 / 0

-- Drawing normal numbers costs more than most kernels do, so inputs are cut from one draw, at a random place.
local NOISE = rille.randn({ 300000 }, { seed = 1 })

local function randn(shape, dtype)
  local count = shapes.count(shape)
  local first = 1 + math.floor(rille.rand({}):item() * (NOISE:numel() - count))
  return rille.kernels.copy_of(NOISE:narrow(1, first, count):reshape(shape), dtype)
end

local function i32(values)
  return rille.tensor(values, { dtype = "i32" })
end

local function indices(shape, limit)
  return (rille.rand(shape) * limit):to("i32")
end

local function values(shape, dtype)
  return (dtype == "f32" or dtype == "bf16") and randn(shape, dtype) or (randn(shape) * 3):round():to(dtype)
end

local function changed(list, index, change)
  local copy = { unpack(list) }
  copy[index] = change
  return copy
end

-- Each gives a random tensor of that shape, and the whole of its storage, in which a stray write would show.
local LAYOUTS = {
  plain = function(shape, dtype)
    local whole = values(shape, dtype)
    return whole, whole
  end,
  padded = function(shape, dtype)
    local whole = values(changed(shape, #shape, shape[#shape] + 3), dtype)
    return whole:narrow(-1, 2, shape[#shape]), whole
  end,
  transposed = function(shape, dtype)
    local whole = values(changed(changed(shape, #shape, shape[#shape - 1]), #shape - 1, shape[#shape]), dtype)
    return whole:transpose(-1, -2), whole
  end,
  heads_first = function(shape, dtype)
    return values({ shape[1], shape[3], shape[2], shape[4] }, dtype):transpose(2, 3)
  end,
  same_rows = function(shape, dtype)
    return values({ shape[#shape] }, dtype):expand(shape)
  end,
  same_columns = function(shape, dtype)
    return values(changed(shape, #shape, 1), dtype):expand(shape)
  end,
}

local function laid_out(layout, shape, dtype)
  return LAYOUTS[layout or "plain"](shape, dtype)
end

-- Each case once per value of `key`.
local function each(key, choices, cases)
  local all = {}
  for _, case in ipairs(cases) do
    for _, choice in ipairs(choices) do
      local copy = { [key] = choice }
      for name, value in pairs(case) do
        copy[name] = value
      end
      all[#all + 1] = copy
    end
  end
  return all
end

local function joined(first, second)
  return table.move(second, 1, #second, #first + 1, { unpack(first) })
end

local function words(text)
  local list = {}
  for word in text:gmatch("%S+") do
    list[#list + 1] = word
  end
  return list
end

local DTYPES = words("f32 bf16 i32 i64 u8 bool")
local SPECIAL = { 0, -0.0, 1, -1, 0.5, 2.5, -1.5, 1e-20, 80, -80, 200, -200, 1e10, INF, -INF, NAN, 3 }
local SHAPES = { { shape = {} }, { shape = { 0, 3 } }, { shape = { 3, 7 } }, { shape = { 2 ^ 14 + 3 } } }

-- Element-wise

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

local UNARY = words("exp log log1p expm1 sqrt sin cos tanh erf floor ceil round sigmoid silu gelu gelu_slope")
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

-- Along one dimension

rows.reduce = {
  -- 32 terms at most add up in f32, but a lone sum of random terms may cancel to a tenth of its usual size.
  units = 32,
  cases = joined(
    each("op", words("sum sum_squares max min argmax argmin"), {
      { shape = { 3, 531, 1 } },
      { shape = { 2, 35, 19 } },
      { shape = { 2, 0, 1 } },
      { shape = { 2, 0, 3 } },
      { shape = { 0, 3, 2 } },
      { shape = { 3, 5, 2 }, dtype = "i32", out_type = "i64" },
      { shape = { 3, 21, 1 }, nan = true },
      { shape = { 9, 3, 1 } },
      { shape = { 3, 8, 1 }, nan = true },
      { shape = { 3, 21, 2 }, nan = true },
    }),
    each("op", { "sum", "argmax" }, {
      { shape = { 2, 2 ^ 16 + 9, 1 } },
      { shape = { 3, 167, 33 }, out_type = "bf16" },
    })
  ),
  gpu_cases = each("op", words("sum sum_squares min argmin"), {
    { shape = { 2, 601, 3 } },
    { shape = { 5, 3, 24 }, out_type = "bf16" },
    { shape = { 2, 1, 8 } },
    { shape = { 3, 2 ^ 15 + 8, 1 }, nan = true },
    { shape = { 2, 2 ^ 15 + 8, 1 }, dtype = "i32", out_type = "i64", only = "f32" },
    { shape = { 2, 300, 2 }, dtype = "u8", out_type = "f32", only = "f32" },
  }),
  run = function(k, T, case)
    local x = values(case.shape, case.dtype or T)
    if case.nan then
      x[1][2], x[2][-1], x[3][7] = NAN, NAN, -INF
    end
    local dtype = case.op:match("^arg") and "i64" or case.out_type
    local out = rille.zeros({ case.shape[1], case.shape[3] }, { dtype = dtype })
    k.reduce(out, x, case.op)
    return out
  end,
}

-- The table is [A, 5, B], so indices repeat.
local PICKS = {
  { shape = { 2, 7, 3 } },
  { shape = { 2, 7, 3 }, dtype = "i64" },
  { shape = { 2, 0, 3 } },
  { shape = { 2, 3, 0 } },
  { shape = { 2, 3, 131 } },
  { shape = { 1, 113, 147 }, whole_rows = true },
}

local GPU_PICKS = {
  { shape = { 2, 41, 264 }, whole_rows = true },
  { shape = { 1, 9, 272 }, whole_rows = true, dtype = "u8", only = "f32" },
  { shape = { 1, 4099, 1 }, only = "f32" },
}

local function table_and_index(T, case)
  local shape = case.shape
  local index = indices(case.whole_rows and changed(shape, 3, 1) or shape, 5):expand(shape)
  return values(changed(shape, 2, 5), case.dtype or T), index
end

rows.gather = {
  cases = PICKS,
  gpu_cases = GPU_PICKS,
  run = function(k, T, case)
    return k.gather(table_and_index(T, case))
  end,
}

rows.scatter = {
  cases = each("mode", { "set", "add" }, joined(PICKS, { { shape = { 1, 9, 19 }, x_type = "bf16" } })),
  gpu_cases = each("mode", { "set", "add" }, GPU_PICKS),
  run = function(k, T, case)
    local out, index = table_and_index(T, case)
    local x = values(case.shape, case.x_type or case.dtype or T)
    k.scatter(out, index, case.mode == "set" and x:transpose(1, 2):contiguous():transpose(1, 2) or x, case.mode)
    return out
  end,
}

-- Matrices. Sizes are B, M, K, N.

local function product(k, T, case)
  local batch, height, depth, width = unpack(case.sizes)
  local a, b = laid_out(case.a, { batch, height, depth }, T), laid_out(case.b, { batch, depth, width }, T)
  local out, whole = laid_out(case.out, { batch, height, width }, case.out_type or T)
  local addend = case.addend == "out" and out or case.addend and laid_out(case.addend, out:shape(), T)
  local packed
  if case.packed then
    packed = rille.full({ math.ceil(depth / 2) * 2 * math.ceil(width / 64) * 64 }, NAN, { dtype = T })
    k.pack_matrix(packed, b[1])
    b = b[1]:expand(b:shape())
  end
  k.matmul(out, a, b, addend, packed)
  return whole
end

local PRODUCTS = each("b", { "plain", "transposed" }, {
  { sizes = { 1, 1, 1, 1 } },
  { sizes = { 1, 0, 3, 2 } },
  { sizes = { 1, 3, 2, 0 } },
  { sizes = { 1, 3, 0, 5 }, addend = "plain" },
  { sizes = { 2, 7, 33, 67 }, addend = "same_rows", out = "padded" },
  { sizes = { 1, 17, 67, 131 }, a = "transposed", addend = "out", out_type = "f32" },
  { sizes = { 1, 13, 18, 64 }, a = "padded", addend = "padded", out_type = "f32" },
  { sizes = { 1, 3, 4099, 65 }, addend = "out", out_type = "bf16" },
  { sizes = { 1, 115, 2049, 3 }, a = "transposed", out_type = "f32" },
  { sizes = { 1, 115, 2050, 2 }, out_type = "bf16" },
})
-- One running sum of K terms is off by about sqrt(K) / 2 units: 32 at the greatest depth here.
local PRODUCT_UNITS = 64

rows.matmul = {
  units = PRODUCT_UNITS,
  cases = joined(PRODUCTS, {
    { sizes = { 0, 2, 3, 4 } },
    { sizes = { 3, 2, 5, 9 }, a = "same_rows", b = "padded" },
    { sizes = { 1, 5, 9, 1 }, a = "transposed", addend = "same_columns" },
  }),
  -- Rows of whole 16 bytes, which cuBLASLt takes unless they are batched; and enough tiles for the larger size.
  gpu_cases = each("b", { "plain", "transposed" }, {
    { sizes = { 1, 1, 72, 24 }, addend = "same_rows" },
    { sizes = { 1, 67, 136, 72 }, addend = "plain" },
    { sizes = { 1, 5, 40, 8 }, addend = "same_rows", out_type = "f32" },
    { sizes = { 1, 5, 40, 8 }, addend = "out", out_type = "f32" },
    { sizes = { 1, 33, 576, 192 }, out_type = "f32" },
    { sizes = { 1, 64, 512, 72 }, a = "transposed", out_type = "f32" },
    { sizes = { 1, 16, 1027, 24 }, a = "transposed", addend = "out", out_type = "f32" },
    { sizes = { 2, 72, 168, 40 }, a = "transposed", out_type = "f32" },
    { sizes = { 3, 136, 168, 136 }, out_type = "f32", only = "bf16" },
    { sizes = { 5, 72, 40, 8 }, a = "transposed", addend = "plain", only = "bf16" },
  }),
  run = product,
}

-- Each set packs in its own way, so the product is what is compared.
rows.pack_matrix = { units = PRODUCT_UNITS, cases = each("packed", { true }, PRODUCTS), run = product }

-- Layers

local GPU_TOKENS =
  { { shape = { 19, 576 } }, { shape = { 150, 40 } }, { shape = { 3, 2056 } }, { shape = { 2, 12300 } } }
local TOKENS = { { shape = { 5 } }, { shape = { 0, 8 } }, { shape = { 2, 3, 19 } }, { shape = { 67, 259 } } }
-- Sums of up to 65 terms a lane, and a few operations on top.
local NORM_UNITS = 8
-- The weight's gradient is a running sum over 32 rows, and each term carries the error of its normalisation.
local NORM_BACKWARD_UNITS = 16

local function norm_inputs(T, case)
  local width = { case.shape[#case.shape] }
  return (randn(case.shape) + 0.5):to(T), randn(width, T), randn(width, T)
end

local function reference(name, ...)
  return rille.kernels.get(name).bodies.reference(...)
end

rows.rms_norm = {
  units = NORM_UNITS,
  cases = TOKENS,
  gpu_cases = GPU_TOKENS,
  run = function(k, T, case)
    local x, weight = norm_inputs(T, case)
    return k.rms_norm(x, weight, 0.01)
  end,
}

rows.layer_norm = {
  units = NORM_UNITS,
  cases = TOKENS,
  gpu_cases = GPU_TOKENS,
  run = function(k, T, case)
    local x, weight, bias = norm_inputs(T, case)
    return k.layer_norm(x, weight, bias, 0.01)
  end,
}

rows.rms_norm_backward = {
  units = NORM_BACKWARD_UNITS,
  cases = each("frozen", { false, true }, TOKENS),
  gpu_cases = GPU_TOKENS,
  run = function(k, T, case)
    local x, weight = norm_inputs(T, case)
    local dweight, _, rstd = randn(weight:shape()), reference("rms_norm", x, weight, 0.01)
    return k.rms_norm_backward(not case.frozen and dweight or nil, randn(case.shape, T), x, weight, rstd), dweight
  end,
}

rows.layer_norm_backward = {
  units = NORM_BACKWARD_UNITS,
  cases = each("frozen", { false, true }, TOKENS),
  gpu_cases = GPU_TOKENS,
  run = function(k, T, case)
    local x, weight, bias = norm_inputs(T, case)
    local dy, dweight = randn(case.shape, T), randn(weight:shape())
    local _, mean, rstd = reference("layer_norm", x, weight, bias, 0.01)
    return k.layer_norm_backward(not case.frozen and dweight or nil, dy, x, weight, mean, rstd), dweight
  end,
}

rows.rope = {
  units = 3, -- two products and their sum
  cases = each("inverse", { false, true }, {
    { shape = { 0, 2, 4 } },
    { shape = { 3, 1, 2 } },
    { shape = { 145, 3, 38 } },
  }),
  gpu_cases = { { shape = { 23, 3, 64 }, inverse = false } },
  run = function(k, T, case)
    local angles = randn({ case.shape[1], case.shape[3] / 2 })
    return k.rope(randn(case.shape, T), angles:cos(), angles:sin(), case.inverse)
  end,
}

rows.swiglu = {
  units = 8, -- exp, a sum, a quotient and two products
  pointwise = true,
  cases = SHAPES,
  run = function(k, T, case)
    return k.swiglu((randn(case.shape) * 4):to(T), randn(case.shape, T))
  end,
}

rows.swiglu_backward = {
  units = 16, -- as above, and 1 - sigmoid(gate) is multiplied by a gate of up to 16
  cases = SHAPES,
  run = function(k, T, case)
    return k.swiglu_backward(randn(case.shape, T), (randn(case.shape) * 4):to(T), randn(case.shape, T))
  end,
}

-- Diffusion transformers

local SAMPLES =
  { { shape = { 0, 3, 8 } }, { shape = { 2, 0, 8 } }, { shape = { 2, 3, 19 } }, { shape = { 3, 35, 259 } } }
local GPU_SAMPLES = { { shape = { 2, 70, 72 } } }

-- Tokens, and two tensors with a row for each sample.
local function sample_inputs(T, case)
  local each_sample = { case.shape[1], case.shape[3] }
  return (randn(case.shape) + 0.5):to(T), randn(each_sample, T), randn(each_sample, T)
end

rows.adaptive_norm = {
  units = NORM_UNITS,
  cases = SAMPLES,
  gpu_cases = GPU_SAMPLES,
  run = function(k, T, case)
    local x, weight, bias = sample_inputs(T, case)
    return k.adaptive_norm(x, weight, bias, 0.01)
  end,
}

rows.adaptive_norm_backward = {
  units = NORM_BACKWARD_UNITS,
  cases = each("frozen", { false, true }, SAMPLES),
  gpu_cases = GPU_SAMPLES,
  run = function(k, T, case)
    local x, weight, bias = sample_inputs(T, case)
    local dy, dweight = randn(case.shape, T), randn(weight:shape())
    local _, mean, rstd = reference("adaptive_norm", x, weight, bias, 0.01)
    return k.adaptive_norm_backward(not case.frozen and dweight or nil, dy, x, weight, mean, rstd), dweight
  end,
}

rows.gated_add = {
  units = 2, -- a product and a sum
  cases = SAMPLES,
  gpu_cases = GPU_SAMPLES,
  run = function(k, T, case)
    local x, gate = sample_inputs(T, case)
    return k.gated_add(randn(case.shape, T), gate, x)
  end,
}

rows.gated_add_backward = {
  units = 8, -- running sums over 32 tokens
  cases = SAMPLES,
  gpu_cases = GPU_SAMPLES,
  run = function(k, T, case)
    local x, gate = sample_inputs(T, case)
    return k.gated_add_backward(randn(case.shape, T), gate, x)
  end,
}

local HEADS =
  { { shape = { 0, 3, 2, 4 } }, { shape = { 2, 0, 2, 4 } }, { shape = { 1, 3, 1, 2 } }, { shape = { 3, 49, 3, 38 } } }
local GPU_HEADS = { { shape = { 2, 5, 3, 128 } }, { shape = { 1, 3, 1, 136 } } }

local function head_inputs(T, case)
  local tables = { case.shape[2], case.shape[4] }
  return randn(case.shape, T), randn({ case.shape[4] }, T), randn(tables):cos(), randn(tables):sin()
end

rows.norm_rope = {
  units = NORM_UNITS,
  cases = HEADS,
  gpu_cases = GPU_HEADS,
  run = function(k, T, case)
    local x, weight, cos, sin = head_inputs(T, case)
    return k.norm_rope(x, weight, cos, sin, 0.01)
  end,
}

rows.norm_rope_backward = {
  units = NORM_BACKWARD_UNITS,
  cases = HEADS,
  gpu_cases = GPU_HEADS,
  run = function(k, T, case)
    local x, weight, cos, sin = head_inputs(T, case)
    local _, rstd = reference("norm_rope", x, weight, cos, sin, 0.01)
    return k.norm_rope_backward(randn(case.shape, T), x, weight, cos, sin, rstd)
  end,
}

local WINDOWS = {
  { pictures = { 0, 4, 4, 2 }, windows = { 0, 3, 3, 2 }, first = 0, stride = 1, padding = 1 },
  { pictures = { 2, 5, 7, 3 }, windows = { 24, 3, 2, 3 }, first = 0, stride = 2, padding = 1 },
  { pictures = { 1, 4, 6, 1 }, windows = { 3, 1, 1, 1 }, first = 1, stride = 3, padding = 0 },
  { pictures = { 3, 9, 8, 19 }, windows = { 101, 3, 3, 19 }, first = 50, stride = 1, padding = 1 },
}

rows.unfold = {
  cases = WINDOWS,
  run = function(k, T, case)
    local windows = randn(case.windows, T)
    k.unfold(windows, randn(case.pictures, T), case.first, case.stride, case.padding)
    return windows
  end,
}

rows.fold = { -- each pixel's terms add up in the same order everywhere
  cases = WINDOWS,
  run = function(k, T, case)
    local pictures = randn(case.pictures)
    k.fold(randn(case.windows, T), pictures, case.first, case.stride, case.padding)
    return pictures
  end,
}

-- Attention. Sizes are B, H, G, D, and each of `parts` is a segment's queries and keys.

--- Enough of them to go into blocks together, and some that end inside the keys that they share.
local SIBLINGS = {}
for i = 1, 20 do
  SIBLINGS[i] = { 1 + i % 2, 20 + i * 53 % 170 }
end

local ATTENTION = each("causal", { true, false }, {
  { sizes = { 1, 1, 1, 1 }, parts = { { 1, 1 } } },
  { sizes = { 1, 2, 1, 4 }, parts = { { 0, 3 } } },
  { sizes = { 0, 2, 1, 4 }, parts = { { 2, 2 } } },
  { sizes = { 2, 4, 2, 7 }, parts = { { 5, 5 }, { 0, 0 }, { 1, 9 }, { 13, 14 } }, layout = "heads_first" },
  { sizes = { 1, 3, 1, 5 }, parts = { { 99, 131 } }, layout = "padded" },
  { sizes = { 1, 2, 2, 67 }, parts = { { 1, 259 }, { 7, 130 }, { 3, 3 } }, key_rows = 40 },
  { sizes = { 1, 6, 2, 18 }, parts = SIBLINGS, key_rows = 300, shared_keys = 150 },
})
--- More queries than a block holds.
table.insert(ATTENTION, { sizes = { 1, 1, 1, 3 }, parts = { { 779, 781 } }, causal = true })

-- Tensor cores take bf16 heads of 64 and 128. Tiles are twice as tall once there are enough to fill the GPU.
local FLASH = each("only", { "bf16" }, {
  { sizes = { 2, 2, 1, 64 }, parts = { { 5, 5 }, { 0, 0 }, { 1, 65 }, { 35, 64 } }, causal = true },
  { sizes = { 1, 3, 3, 128 }, parts = { { 17, 70 }, { 2, 1 } }, causal = false, layout = "heads_first" },
  { sizes = { 1, 3, 1, 64 }, parts = { { 131, 131 } }, causal = true },
  { sizes = { 2, 1, 1, 128 }, parts = { { 141, 200 } }, causal = true },
  { sizes = { 1, 2, 2, 128 }, parts = { { 1, 259 }, { 7, 130 }, { 3, 3 } }, key_rows = 70, causal = true },
  { sizes = { 1, 6, 2, 64 }, parts = SIBLINGS, key_rows = 300, shared_keys = 150, causal = true },
  { sizes = { 1, 2, 1, 64 }, parts = { { 9, 20 } }, causal = true, layout = "padded" },
  { sizes = { 1, 2, 1, 64 }, parts = { { 0, 3 } }, causal = true },
})

local function attention_inputs(T, case)
  local batch, heads, kv_heads, width = unpack(case.sizes)
  local segments, queries, keys = {}, 0, 0
  for i, part in ipairs(case.parts) do
    segments[i], queries, keys = { queries, part[1], keys, part[2] }, queries + part[1], keys + part[2]
  end
  local kv_shape = { batch, case.key_rows or keys, kv_heads, width }
  local q = laid_out(case.layout, { batch, queries, heads, width }, T)
  local k, v = laid_out(case.layout, kv_shape, T), laid_out(case.layout, kv_shape, T)
  local key_rows = case.key_rows and indices({ keys }, case.key_rows)
  for i = 1, case.shared_keys and #segments or 0 do
    local count = math.min(case.shared_keys, segments[i][4])
    key_rows:narrow(1, segments[i][3] + 1, count):copy_(rille.arange(count, { dtype = "i32" }))
  end
  return { q, k, v, i32(segments), key_rows, 1.5 / math.sqrt(width), case.causal }
end

-- Scores reach 6 and are off by a few units, which exp turns into a relative error of the weights.
local ATTENTION_UNITS = 32
-- To be multiplied in bf16, the weights, and in backward the scores' gradients, are rounded to 8 bits.
local ONE_BF16_ROUNDING = 2 ^ 16

rows.attention = {
  units = ATTENTION_UNITS,
  bf16_units = { ONE_BF16_ROUNDING, ATTENTION_UNITS },
  cases = ATTENTION,
  gpu_cases = FLASH,
  run = function(k, T, case)
    return k.attention(unpack(attention_inputs(T, case), 1, 7))
  end,
}

rows.attention_backward = {
  units = ATTENTION_UNITS,
  bf16_units = { ONE_BF16_ROUNDING, ONE_BF16_ROUNDING, ONE_BF16_ROUNDING },
  cases = ATTENTION,
  gpu_cases = FLASH,
  run = function(k, T, case)
    local inputs = attention_inputs(T, case)
    inputs[8], inputs[9] = reference("attention", unpack(inputs, 1, 7))
    inputs[10] = randn(inputs[1]:shape(), T)
    return k.attention_backward(unpack(inputs, 1, 10))
  end,
}

-- Logits, which are always f32

local LOGITS = {
  { shape = { 0, 5 } },
  { shape = { 2, 1 } },
  { shape = { 5, 19 }, masked = true },
  { shape = { 16, 1031 } },
}

local GPU_LOGITS = { { shape = { 3, 49152 } }, { shape = { 3, 50257 }, masked = true } }

local function logits_of(case)
  local logits = randn(case.shape) * 3
  if case.masked then
    logits:narrow(2, 2, 3):fill_(-INF)
  end
  return logits
end

local function scoring_inputs(case)
  local count = { case.shape[1] }
  return logits_of(case), indices(count, case.shape[2]), rille.rand(count) + 0.5
end

-- Logits of up to 20 after the temperature are rounded three times on their way into exp.
local LOGPROB_UNITS = 16

rows.token_logprobs = {
  dtypes = { "f32" },
  units = LOGPROB_UNITS,
  cases = LOGITS,
  gpu_cases = GPU_LOGITS,
  run = function(k, _, case)
    return k.token_logprobs(scoring_inputs(case))
  end,
}

rows.token_logprobs_backward = {
  units = LOGPROB_UNITS,
  cases = each("entropy", { true, false }, LOGITS),
  run = function(k, T, case)
    local logits, targets, temperature = scoring_inputs(case)
    local _, entropy, scale = reference("token_logprobs", logits, targets, temperature)
    local dlogprobs, dentropy = randn(targets:shape()), case.entropy and randn(targets:shape()) or nil
    local first_id = case.entropy and math.floor(case.shape[2] / 3) or 0
    local some = logits:narrow(2, first_id + 1, case.shape[2] - first_id)
    local dlogits = randn(some:shape(), T)
    k.token_logprobs_backward(dlogits, some, first_id, targets, temperature, entropy, scale, dlogprobs, dentropy)
    return dlogits
  end,
}

rows.sample = {
  dtypes = { "f32" },
  cases = each(
    "settings", -- temperature, top_p, top_k
    { { 0, 1, 0 }, { 1, 1, 0 }, { 0.7, 0.6, 0 }, { 2, 1, 4 }, { 2, 0.8, 600 } },
    joined(LOGITS, { { shape = { 32, 37 }, ties = true } })
  ),
  gpu_cases = each(
    "settings",
    { { 0, 1, 0 }, { 1, 0.5, 0 }, { 2, 0.9, 300 } },
    joined(GPU_LOGITS, { { shape = { 4, 5003 }, ties = true } })
  ),
  run = function(k, _, case)
    local count, logits = { case.shape[1] }, logits_of(case)
    local temperature, top_p, top_k = unpack(case.settings)
    local streams = indices({ count[1], 5 }, 2 ^ 30):to("i64")
    temperature, top_p, top_k = rille.full(count, temperature), rille.full(count, top_p), i32(top_k):expand(count)
    return k.sample(case.ties and (logits / 3):round() or logits, temperature, top_p, top_k, streams)
  end,
}

rows.gae = {
  dtypes = { "f32" },
  units = 1, -- both sum in double
  cases = {
    { lengths = {} },
    { lengths = { 0, 1, 0, 7 } },
    { lengths = { 2, 3, 4, 5, 8, 9 } },
    { lengths = { 512, 3, 128, unpack(rille.full({ 60 }, 300):totable()) } },
  },
  run = function(k, _, case)
    local offsets, count = { 0 }, #case.lengths
    for i, length in ipairs(case.lengths) do
      offsets[i + 1] = offsets[i] + length
    end
    local total, bootstrap = offsets[count + 1], rille.rand({ count }):lt(0.5)
    return k.gae(randn({ total }), randn({ total + count }), i32(offsets), bootstrap, 0.9, 0.5)
  end,
}

local PATHS = { { shape = { 0, 4 } }, { shape = { 3, 1 } }, { shape = { 3, 19 } }, { shape = { 2, 8300 } } }

local function step_inputs(T, case)
  return randn(case.shape), randn(case.shape, T), rille.rand({ case.shape[1], 4 }) * 0.5 + 0.5, randn(case.shape)
end

rows.flow_step = {
  units = 16, -- the mean's rounding is in each gap, and the squares are summed 32 at a time
  cases = each("given", { false, true }, PATHS),
  run = function(k, T, case)
    local latents, velocity, terms, draw = step_inputs(T, case)
    return k.flow_step(latents, velocity, terms, draw, case.given)
  end,
}

rows.flow_step_backward = {
  units = 8, -- the mean, the gap and three factors
  cases = PATHS,
  run = function(k, T, case)
    local latents, velocity, terms, following = step_inputs(T, case)
    return k.flow_step_backward(latents, velocity, terms, following, randn({ case.shape[1] }))
  end,
}

rows.adamw = {
  units = 8, -- a handful of operations, and coefficients that are rounded to f32
  cases = each("master", { true, false }, SHAPES),
  run = function(k, T, case)
    local master, mean, variance = randn(case.shape), randn(case.shape), rille.rand(case.shape) + 0.1
    local weight = master:to(T):clone()
    k.adamw(weight, case.master and master or nil, mean, variance, randn(case.shape), 0.5, 0.1, 0.9, 0.99, 1e-3, 0.2, 3)
    return weight, master, mean, variance
  end,
}

return rows
