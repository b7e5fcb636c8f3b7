-- Rows for attention. Sizes are B, H, G, D, and each of `parts` is a segment's queries and keys.
local inputs = require("support.op_table.inputs")
local rille = require("rille")

local randn, i32, indices, laid_out = inputs.randn, inputs.i32, inputs.indices, inputs.laid_out
local each, joined, reference = inputs.each, inputs.joined, inputs.reference

local rows = {}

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

-- Windows of two keys, inside a tile, across tiles, and past all the keys. The first `unread` keys
-- are NaN, which shows if their tile is not skipped.
local WINDOWS = each("causal", { true }, {
  { sizes = { 2, 2, 1, 3 }, parts = { { 5, 5 }, { 0, 0 }, { 2, 140 } }, window = 2 },
  { sizes = { 1, 2, 1, 5 }, parts = { { 141, 290 } }, window = 19, unread = 128 },
  { sizes = { 1, 2, 2, 18 }, parts = { { 1, 400 }, { 35, 290 }, { 3, 3 } }, key_rows = 90, window = 131 },
  { sizes = { 1, 4, 2, 7 }, parts = SIBLINGS, key_rows = 300, shared_keys = 150, window = 40 },
  { sizes = { 1, 1, 1, 4 }, parts = { { 9, 20 } }, window = 2 ^ 40 },
  { sizes = { 1, 2, 1, 512 }, parts = { { 3, 9 } }, window = 5 },
})

-- Tensor cores take bf16 heads of 64, 96, 128 and 256. Tiles are twice as tall once there are enough to fill the GPU.
local FLASH = each("only", { "bf16" }, {
  { sizes = { 2, 2, 1, 64 }, parts = { { 5, 5 }, { 0, 0 }, { 1, 65 }, { 35, 64 } }, causal = true },
  { sizes = { 1, 3, 3, 128 }, parts = { { 17, 70 }, { 2, 1 } }, causal = false, layout = "heads_first" },
  { sizes = { 1, 3, 1, 64 }, parts = { { 131, 131 } }, causal = true },
  { sizes = { 2, 1, 1, 128 }, parts = { { 141, 200 } }, causal = true },
  { sizes = { 1, 2, 2, 128 }, parts = { { 1, 259 }, { 7, 130 }, { 3, 3 } }, key_rows = 70, causal = true },
  { sizes = { 1, 6, 2, 64 }, parts = SIBLINGS, key_rows = 300, shared_keys = 150, causal = true },
  { sizes = { 1, 2, 1, 64 }, parts = { { 9, 20 } }, causal = true, layout = "padded" },
  { sizes = { 1, 2, 1, 64 }, parts = { { 0, 3 } }, causal = true },
  { sizes = { 1, 2, 1, 96 }, parts = { { 17, 70 }, { 2, 1 } }, causal = false },
  { sizes = { 2, 1, 1, 96 }, parts = { { 141, 200 } }, causal = true, window = 21 },
  { sizes = { 1, 2, 1, 256 }, parts = { { 35, 70 }, { 1, 33 } }, causal = true },
  { sizes = { 1, 1, 1, 256 }, parts = { { 67, 140 }, { 1, 131 } }, key_rows = 100, causal = true, window = 35 },
  { sizes = { 1, 1, 1, 128 }, parts = { { 70, 200 } }, causal = true, window = 2, unread = 128 },
  { sizes = { 1, 4, 2, 64 }, parts = SIBLINGS, key_rows = 300, shared_keys = 150, causal = true, window = 67 },
})

-- Segments with at most 16 rows on average take the kernel for decoding, even if one of them has many more.
local DECODE = each("only", { "bf16" }, {
  { sizes = { 1, 7, 1, 64 }, parts = { { 1, 577 }, { 0, 0 }, { 1, 1 }, { 1, 64 } }, key_rows = 500, causal = true },
  { sizes = { 2, 9, 1, 96 }, parts = { { 1, 321 }, { 2, 129 } }, causal = true, layout = "heads_first" },
  { sizes = { 1, 32, 2, 128 }, parts = { { 1, 400 }, { 1, 63 } }, key_rows = 300, causal = true, window = 200 },
  { sizes = { 1, 2, 1, 128 }, parts = { { 1, 9 }, { 0, 5 }, { 21, 140 }, { 1, 65 } }, causal = true, window = 70 },
  { sizes = { 1, 4, 1, 256 }, parts = { { 3, 290 }, { 1, 32 } }, causal = true, window = 150, unread = 128 },
})

--- What key_rows holds before and after each segment's entries. No kernel may read it or complain of it.
local UNLISTED = { 2 ^ 31 - 1, -1, -2 ^ 31 }

local function key_table(case, segments, length)
  local key_rows = indices({ length }, case.key_rows)
  key_rows:narrow(1, 1, #UNLISTED):copy_(i32(UNLISTED))
  for _, segment in ipairs(segments) do
    local first, keys = segment[3] + 1, segment[4]
    local shared = math.min(case.shared_keys or 0, keys)
    key_rows:narrow(1, first, shared):copy_(rille.arange(shared, { dtype = "i32" }))
    key_rows:narrow(1, first + keys, #UNLISTED):copy_(i32(UNLISTED))
  end
  return key_rows
end

local function attention_inputs(T, case)
  local batch, heads, kv_heads, width = unpack(case.sizes)
  local gap = case.key_rows and #UNLISTED or 0
  local segments, queries, keys = {}, 0, gap
  for i, part in ipairs(case.parts) do
    segments[i] = { queries, part[1], keys, part[2] }
    queries = queries + part[1]
    keys = keys + part[2] + gap
  end
  local kv_shape = { batch, case.key_rows or keys, kv_heads, width }
  local q = laid_out(case.layout, { batch, queries, heads, width }, T)
  local k, v = laid_out(case.layout, kv_shape, T), laid_out(case.layout, kv_shape, T)
  k:narrow(2, 1, case.unread or 0):fill_(0 / 0)
  v:narrow(2, 1, case.unread or 0):fill_(0 / 0)
  local key_rows = case.key_rows and key_table(case, segments, keys)
  return { q, k, v, i32(segments), key_rows, 1.5 / math.sqrt(width), case.causal, case.window }
end

-- Scores reach 6 and are off by a few units, which exp turns into a relative error of the weights.
local ATTENTION_UNITS = 32
-- To be multiplied in bf16, the weights, and in backward the scores' gradients, are rounded to 8 bits.
local ONE_BF16_ROUNDING = 2 ^ 16

rows.attention = {
  units = ATTENTION_UNITS,
  bf16_units = { ONE_BF16_ROUNDING, ATTENTION_UNITS },
  cases = joined(ATTENTION, WINDOWS),
  gpu_cases = joined(FLASH, DECODE),
  run = function(k, T, case)
    return k.attention(unpack(attention_inputs(T, case), 1, 8))
  end,
}

rows.attention_backward = {
  units = ATTENTION_UNITS,
  bf16_units = { ONE_BF16_ROUNDING, ONE_BF16_ROUNDING, ONE_BF16_ROUNDING },
  cases = joined(ATTENTION, WINDOWS),
  gpu_cases = FLASH,
  run = function(k, T, case)
    local given = attention_inputs(T, case)
    given[9], given[10] = reference("attention", unpack(given, 1, 8))
    given[11] = randn(given[1]:shape(), T)
    return k.attention_backward(unpack(given, 1, 11))
  end,
}

return rows
