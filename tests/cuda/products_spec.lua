-- The forward products of real models, at every number of rows from a decode step to a large micro-batch. cuBLASLt
-- picks its kernels by size, so small products say nothing of these. RILLE_TEST_TINY=1 shrinks them for the emulator.
local Int8 = require("rille.nn.ops.int8")
local Matrix = require("rille.nn.ops.matrix")
local gpu = require("rille.tensor.gpu")
local head = require("rille.nn.ops.head")
local numbers = require("support.numbers")
local rille = require("rille")
local tables = require("rille.base.tables")

assert(not gpu.obstacle(), gpu.obstacle())

local MODELS = {
  { name = "Qwen2.5-0.5B", hidden = 896, key_value = 128, intermediate = 4864, vocabulary = 151936 },
  { name = "Qwen2.5-7B", hidden = 3584, key_value = 512, intermediate = 18944, vocabulary = 152064 },
}
local MOST_ROWS = 16384
local ROWS = { 1, 2, 3, 7, 8, 33, 100, 129, 333, 777, 3001, 8191, 11528, MOST_ROWS - 1 }
for _, edge in ipairs({ 16, 64, 256, 512, 1024, 2048, 4096 }) do
  table.move({ edge - 1, edge, edge + 1 }, 1, 3, #ROWS + 1, ROWS)
end

if (os.getenv("RILLE_TEST_TINY") or "") ~= "" then
  MODELS = { { name = "a tiny model", hidden = 64, key_value = 64, intermediate = 128, vocabulary = 200 } }
  MOST_ROWS, ROWS = 131, { 1, 17, 65 }
end

local RANK, LORA_SCALE = 16, 2
local VARIANTS = {
  { name = "bf16" },
  { name = "bf16 with LoRA", has_lora = true },
  { name = "int8", is_int8 = true },
  { name = "int8 with LoRA", is_int8 = true, has_lora = true },
}

-- `widths` has the outputs of each layer that is fused into the product.
local function products_of(model)
  local hidden, key_value, intermediate = model.hidden, model.key_value, model.intermediate
  return {
    { name = "q, k and v", inputs = hidden, widths = { hidden, key_value, key_value }, has_bias = true },
    { name = "o", inputs = hidden, widths = { hidden }, has_residual = true },
    { name = "gate and up", inputs = hidden, widths = { intermediate, intermediate } },
    { name = "down", inputs = intermediate, widths = { hidden }, has_residual = true },
    { name = "the head", inputs = hidden, widths = { model.vocabulary }, is_head = true },
  }
end

local function random(shape, deviation)
  return rille.randn(shape, { dtype = "bf16", device = "cuda" }):mul_(deviation)
end

-- Each term of the result has a standard deviation of about 1.
local function operands_of(product, variant)
  local inputs, outputs = product.inputs, tables.sum(product.widths)
  local all = { widths = product.widths, dtype = product.is_head and "f32" or "bf16" }
  all.weight = random({ outputs, inputs }, inputs ^ -0.5)
  all.rows = product.is_head and math.min(MOST_ROWS, head.chunk_rows(all.weight)) or MOST_ROWS
  all.x = random({ all.rows, inputs }, 1)
  all.bias = product.has_bias and random({ outputs }, 1) or nil
  all.residual = product.has_residual and random({ all.rows, outputs }, 1) or nil
  if variant.has_lora then
    all.a = random({ RANK * #product.widths, inputs }, inputs ^ -0.5)
    all.b = random({ outputs, RANK }, RANK ^ -0.5 / LORA_SCALE)
  end
  if variant.is_int8 then
    all.matrix = Int8.empty(1, outputs, inputs, "cuda")
    all.matrix:set(1, 1, all.weight)
  else
    all.matrix = Matrix.of(all.weight)
  end
  return all
end

-- The product of some of the rows, made as rille.nn.ops.linear makes it.
local function project(all, first, count)
  local x, widths = all.x:narrow(1, first, count), all.widths
  local terms = { bias = all.bias, residual = all.residual and all.residual:narrow(1, first, count), up = all.b }
  terms.low = all.a and Matrix.of(all.a):project(x, "bf16"):mul_(LORA_SCALE)
  terms.second = widths[2] and widths[1]
  terms.third = widths[3] and widths[1] + widths[2]
  return all.matrix:project(x, all.dtype, terms)
end

local function row_of(tensor, row)
  return tensor:select(1, row):totable()
end

local function dot(left, right)
  local sum = 0
  for i = 1, #left do
    sum = sum + left[i] * right[i]
  end
  return sum
end

local BF16_ROUNDING = 2 ^ -8
-- Tensor cores may drop a unit of f32 from a sum, which stays below 8, after each 8 terms.
local SUM_ERROR_PER_TERM = 2 ^ -21 / 8
-- Codes of up to 127 for peaks of about 4 deviations, on both sides, make an error with a deviation of about 0.015.
local INT8_ERROR = 0.1

-- One element, summed in doubles on the host, and how far the GPU's roundings may take it from that.
local function expected_element(all, row, column, layer)
  local x = row_of(all.x, row)
  local addend, rounded = 0, 0
  if all.bias then
    addend = all.bias:select(1, column):item()
  elseif all.residual then
    addend = all.residual:select(1, row):select(1, column):item()
  end
  if all.a then
    for i, b in ipairs(row_of(all.b, column)) do
      local term = b * LORA_SCALE * dot(x, row_of(all.a, (layer - 1) * RANK + i))
      addend, rounded = addend + term, rounded + math.abs(term)
    end
    rounded = rounded + math.abs(addend)
  end
  local value = addend + dot(x, row_of(all.weight, column))
  if all.dtype == "bf16" then
    rounded = rounded + math.abs(value)
  end
  return value, BF16_ROUNDING * rounded + SUM_ERROR_PER_TERM * #x
end

-- The corners and the middle of each fused layer's result.
local function check_values(all, whole, variant)
  local before = 0
  for layer, width in ipairs(all.widths) do
    for _, row in ipairs({ 1, math.ceil(all.rows / 2), all.rows }) do
      for _, column in ipairs({ before + 1, before + math.ceil(width / 2), before + width }) do
        local value, allowed = expected_element(all, row, column, layer)
        local label = ("row %d, column %d"):format(row, column)
        allowed = allowed + (variant.is_int8 and INT8_ERROR or 0)
        numbers.close({ value }, { whole:select(1, row):select(1, column):item() }, allowed, label)
      end
    end
    before = before + width
  end
end

-- A NaN differs from itself, so none passes.
local function differs(all, whole, first, count)
  return project(all, first, count):ne(whole:narrow(1, first, count)):any(2):any():item() ~= 0
end

-- Batches from the start, the middle and the end, so that a row also changes its place in a tile.
local function batches_that_differ(all, whole)
  local found = {}
  for _, count in ipairs(ROWS) do
    local last = all.rows - count + 1
    for _, first in ipairs({ 1, math.ceil(last / 3), last }) do
      if count <= all.rows and rille.scope(differs, all, whole, first, count) then
        table.insert(found, ("%d rows from %d"):format(count, first))
      end
    end
  end
  return found
end

local function check(product, variant)
  local declined = gpu.declined_products()
  local all = operands_of(product, variant)
  local whole = project(all, 1, all.rows)
  check_values(all, whole, variant)
  local differing = batches_that_differ(all, whole)
  assert.same(
    { differing = {}, declined = 0 },
    { differing = differing, declined = gpu.declined_products() - declined }
  )
end

for _, model in ipairs(MODELS) do
  describe("in " .. model.name .. ",", function()
    for _, product in ipairs(products_of(model)) do
      for _, variant in ipairs(VARIANTS) do
        if not (product.is_head and variant.has_lora) then
          it(("%s in %s is right, batch-invariant and never declined"):format(product.name, variant.name), function()
            rille.seed(1)
            rille.scope(check, product, variant)
          end)
        end
      end
    end
  end)
end
