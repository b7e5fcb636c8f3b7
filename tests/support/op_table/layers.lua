-- Rows for norms, rotations and gates.
local inputs = require("support.op_table.inputs")

local randn, each, joined, reference = inputs.randn, inputs.each, inputs.joined, inputs.reference
local i32, laid_out = inputs.i32, inputs.laid_out

local rows = {}

local GPU_TOKENS =
  { { shape = { 19, 576 } }, { shape = { 150, 40 } }, { shape = { 3, 2056 } }, { shape = { 2, 12300 } } }
local TOKENS = { { shape = { 5 } }, { shape = { 0, 8 } }, { shape = { 2, 3, 19 } }, { shape = { 67, 259 } } }
local OFFSET_TOKENS = joined(TOKENS, { { shape = { 3, 19 }, offset = 1 } })
-- Sums of up to 65 terms a lane, and a few operations on top.
local NORM_UNITS = 8
-- The weight's gradient is a running sum over 32 rows, and each term carries the error of its normalisation.
local NORM_BACKWARD_UNITS = 16

local function norm_inputs(T, case)
  local width = { case.shape[#case.shape] }
  return (randn(case.shape) + 0.5):to(T), randn(width, T), randn(width, T)
end

rows.rms_norm = {
  units = NORM_UNITS,
  cases = OFFSET_TOKENS,
  gpu_cases = GPU_TOKENS,
  run = function(k, T, case)
    local x, weight = norm_inputs(T, case)
    return k.rms_norm(x, weight, 0.01, case.offset)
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
  cases = each("frozen", { false, true }, OFFSET_TOKENS),
  gpu_cases = GPU_TOKENS,
  run = function(k, T, case)
    local x, weight = norm_inputs(T, case)
    local dweight, _, rstd = randn(weight:shape()), reference("rms_norm", x, weight, 0.01)
    local dy = randn(case.shape, T)
    return k.rms_norm_backward(not case.frozen and dweight or nil, dy, x, weight, rstd, case.offset), dweight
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
    { shape = { 3, 2, 5 }, pairs = 0 },
    { shape = { 5, 3, 37 }, pairs = 9, layout = "padded" },
  }),
  gpu_cases = { { shape = { 23, 3, 64 }, inverse = false }, { shape = { 5, 3, 64 }, pairs = 8, inverse = false } },
  run = function(k, T, case)
    local angles = randn({ case.shape[1], case.pairs or case.shape[3] / 2 })
    return k.rope(laid_out(case.layout, case.shape, T), angles:cos(), angles:sin(), case.inverse)
  end,
}

-- Sizes are the tokens, the heads of the queries and of the keys, and their width.
rows.rope_store = {
  units = 3,
  cases = {
    { sizes = { 0, 2, 1, 4 }, pairs = 2 },
    { sizes = { 3, 1, 1, 2 }, pairs = 1 },
    { sizes = { 5, 2, 2, 7 } },
    { sizes = { 5, 4, 2, 37 }, pairs = 9 },
    { sizes = { 45, 6, 2, 64 }, pairs = 32 },
  },
  run = function(k, T, case)
    local tokens, heads, kv_heads, width = unpack(case.sizes)
    local keys, values = randn({ kv_heads, 101, width }, T), randn({ kv_heads, 101, width }, T)
    local slots = {}
    for token = 1, tokens do
      slots[token] = token * 37 % 101
    end
    local fused = randn({ tokens, heads + 2 * kv_heads, width }, T):split({ heads, kv_heads, kv_heads }, 2)
    local angles = case.pairs and randn({ tokens, case.pairs })
    local q = k.rope_store(
      keys,
      values,
      i32(slots),
      fused[1],
      fused[2],
      fused[3],
      angles and angles:cos(),
      angles and angles:sin()
    )
    return q, keys, values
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

return rows
