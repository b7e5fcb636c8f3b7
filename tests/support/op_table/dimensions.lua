-- Rows for the kernels that work along one dimension.
local inputs = require("support.op_table.inputs")
local rille = require("rille")

local indices, values, changed, each = inputs.indices, inputs.values, inputs.changed, inputs.each
local joined, words = inputs.joined, inputs.words

local rows = {}

local INF, NAN = math.huge, 0 / 0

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

return rows
