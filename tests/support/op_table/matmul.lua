-- Rows for matrix products, and for the windows that make a convolution one. A product's sizes are B, M, K, N.
local inputs = require("support.op_table.inputs")

local randn, laid_out, each, joined = inputs.randn, inputs.laid_out, inputs.each, inputs.joined

local rows = {}

local function product(k, T, case)
  local batch, height, depth, width = unpack(case.sizes)
  local a, b = laid_out(case.a, { batch, height, depth }, T), laid_out(case.b, { batch, depth, width }, T)
  local out, whole = laid_out(case.out, { batch, height, width }, case.out_type or T)
  local addend = case.addend == "out" and out or case.addend and laid_out(case.addend, out:shape(), T)
  local later = case.fused or {}
  local low = case.rank and randn({ batch, height, case.rank * (1 + #later) }, T)
  local up = low and laid_out(case.b, { batch, case.rank, width }, T)
  if case.is_whole then -- so that a GPU, which rounds LoRA's term by itself, loses nothing
    low, up = low:round(), up:copy_(up:round())
  end
  k.matmul(out, a, b, addend, low, up, later[1], later[2], case.scale, case.is_backward)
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
  { sizes = { 1, 7, 33, 16 } },
  { sizes = { 1, 129, 3, 2050 }, addend = "same_rows", rank = 3, out_type = "f32" },
  { sizes = { 1, 7, 2050, 49 }, addend = "out", rank = 16, out_type = "f32" },
  { sizes = { 1, 25, 64, 96 }, rank = 2, is_whole = true },
  { sizes = { 1, 7, 8, 200 }, addend = "same_rows", rank = 2, fused = { 64, 128 }, out_type = "f32" },
  { sizes = { 1, 260, 8, 72 }, rank = 8, fused = { 64 }, out_type = "f32" },
  { sizes = { 2, 9, 40, 19 }, scale = 0.3, out = "padded", out_type = "f32" },
  { sizes = { 1, 9, 40, 48 }, scale = -4 },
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
    { sizes = { 1, 70, 136, 24 }, addend = "out", rank = 8, out_type = "f32", is_backward = true },
    { sizes = { 1, 130, 8, 392 }, addend = "same_rows", rank = 16, fused = { 128, 256 }, out_type = "f32" },
    { sizes = { 2, 70, 8, 200 }, addend = "plain", rank = 36, fused = { 64, 192 }, out_type = "f32" },
  }),
  run = product,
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

return rows
