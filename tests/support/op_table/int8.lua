-- Rows for matrices that are held as int8. Every body rounds to the same codes, so only sums of floats may differ.
local inputs = require("support.op_table.inputs")
local rille = require("rille")

local randn, indices, laid_out = inputs.randn, inputs.indices, inputs.laid_out
local each, joined, reference = inputs.each, inputs.joined, inputs.reference

local rows = {}

local function padded(size)
  return math.ceil(size / 64) * 64
end

local function empty(count, outputs, width)
  return rille.zeros({ count, padded(outputs), padded(width) }, { dtype = "u8" }),
    rille.zeros({ count, padded(outputs) })
end

local function quantized(count, outputs, width)
  local codes, scales = empty(count, outputs, width)
  for matrix = 1, count do
    local own_codes, own_scales = empty(1, outputs, width)
    reference("int8_quantize", own_codes[1], own_scales[1], randn({ outputs, width }))
    codes[matrix]:copy_(own_codes[1])
    scales[matrix]:copy_(own_scales[1])
  end
  return codes, scales
end

-- Sizes are the outputs and the inputs.
local MATRICES = { { sizes = { 1, 1 } }, { sizes = { 3, 64 } }, { sizes = { 131, 137 } } }

-- On the GPU a warp takes 512 of a row at a time, and a block 16,384.
local LONG_ROWS = { { sizes = { 2, 1100 } }, { sizes = { 1, 16500 }, only = "bf16" } }

rows.int8_quantize = {
  cases = each("layout", { "plain", "padded" }, MATRICES),
  gpu_cases = LONG_ROWS,
  run = function(k, T, case)
    local codes, scales = empty(1, unpack(case.sizes))
    k.int8_quantize(codes[1], scales[1], (laid_out(case.layout, case.sizes, T)))
    return codes, scales
  end,
}

rows.int8_rows = {
  cases = each("count", { 0, 125 }, MATRICES),
  gpu_cases = each("count", { 3 }, LONG_ROWS),
  run = function(k, T, case)
    local codes, scales = quantized(1, unpack(case.sizes))
    local out = randn({ case.count, case.sizes[2] }, T)
    k.int8_rows(out, codes[1], scales[1], indices({ case.count }, case.sizes[1]))
    return out
  end,
}

-- Sizes are the rows of x, its depth, and the result's columns.
local PRODUCTS = each("backward", { false, true }, {
  { sizes = { 0, 5, 3 } },
  { sizes = { 1, 1, 1 } },
  { sizes = { 7, 64, 64 }, addend = "plain", rank = 16 },
  { sizes = { 13, 67, 131 }, addend = "same_rows", rank = 3, layout = "padded" },
  { sizes = { 5, 1100, 9 }, addend = "plain", out = "f32" },
  { sizes = { 151, 33, 70 }, rank = 2 },
  { sizes = { 7, 33, 200 }, rank = 2, fused = { 64, 192 } },
  { sizes = { 9, 70, 67 }, experts = 5, picks = 2 },
  { sizes = { 101, 19, 9 }, experts = 2, picks = 3 },
  -- The same sign and size everywhere is what would saturate 16-bit sums.
  { sizes = { 2, 128, 64 }, spike = true },
})

-- The GPU's tiles are 64 × 128 and 128 × 256, in bands of 16 down. A result in f32 shows what bf16 would hide.
local TILED_PRODUCTS = each("backward", { false, true }, {
  { sizes = { 2, 0, 3 }, addend = "plain" },
  { sizes = { 130, 330, 264 }, addend = "out", rank = 40, only = "bf16" },
  { sizes = { 1100, 8, 130 }, only = "f32" },
  { sizes = { 33, 64, 72 }, rank = 256, out = "f32", only = "bf16" },
  { sizes = { 3, 64, 330 }, rank = 8, fused = { 128, 192 }, addend = "same_rows", out = "f32", only = "bf16" },
  { sizes = { 3, 64, 70 }, rank = 1, out = "f32", only = "bf16" },
  { sizes = { 140, 70, 130 }, experts = 2, picks = 2, addend = "plain", only = "bf16" },
  { sizes = { 3, 70, 9 }, experts = 20, picks = 2, only = "f32" },
})

-- Forward splits the depth when tiles are few, and when a sum could outgrow 32 bits.
local SPLIT_PRODUCTS = each("backward", { false }, {
  { sizes = { 35, 3100, 70 }, addend = "plain", rank = 16, out = "f32", only = "bf16" },
  { sizes = { 2, 2100, 130 }, only = "f32" },
  { sizes = { 2, 2100, 9 }, experts = 2, picks = 2, only = "f32" },
  { sizes = { 1, 16500, 3 }, only = "f32" },
  { sizes = { 1, 136000, 1 }, overflow = true, only = "f32" },
})

-- Rotated, x is 127 and -127 by turns, and so are the codes.
local function overflowing_operands(depth, T)
  local codes, scales = empty(1, 1, depth)
  local x = rille.zeros({ 1, depth }, { dtype = T })
  codes:reshape({ -1, 2 }):narrow(2, 1, 1):fill_(255)
  x:reshape({ -1, 64 }):narrow(2, 2, 1):fill_(1)
  return codes, scales:fill_(1), x
end

local function operands(case, T)
  local count, depth, columns = unpack(case.sizes)
  if case.overflow then
    return overflowing_operands(depth, T)
  end
  local codes, scales = quantized(case.experts or 1, unpack(case.backward and { depth, columns } or { columns, depth }))
  local x = laid_out(case.layout, { count, depth }, T)
  if case.spike then
    codes:fill_(255)
    scales:fill_(1)
    x:fill_(case.backward and 1 or 0):narrow(2, 1, 1):fill_(1)
  end
  return codes, scales, x
end

rows.int8_matmul = {
  units = 16, -- a sum of up to 18 blocks, the six steps of the rotation, and LoRA's terms
  cases = PRODUCTS,
  gpu_cases = joined(TILED_PRODUCTS, SPLIT_PRODUCTS),
  run = function(k, T, case)
    local count, _, columns = unpack(case.sizes)
    local codes, scales, x = operands(case, T)
    local experts = case.experts and indices({ count * case.picks }, case.experts)
    local out, whole = laid_out(case.layout, { count * (case.picks or 1), columns }, case.out or T)
    local addend = case.addend == "out" and out or case.addend and laid_out(case.addend, out:shape(), T)
    local later = case.fused or {}
    local low = case.rank and randn({ count, case.rank * (1 + #later) }, T)
    local up = case.rank and laid_out(case.backward and "plain" or "transposed", { case.rank, columns }, T)
    k.int8_matmul(out, x, codes, scales, case.backward, experts, addend, low, up, unpack(later))
    return whole
  end,
}

return rows
