local probe = require("cuda_emulator.probe")
local rille = require("rille")

local fragments = rille.json.read("tests/fixtures/fragments.json")

-- Each matrix is a function of row and column. CUTLASS's layouts deal them out, and say where D's elements land.
local function check_mma(matrices, expected)
  local input, wanted = {}, {}
  for lane = 1, 32 do
    for _, name in ipairs({ "a", "b", "c" }) do
      for _, place in ipairs(fragments[name][lane]) do
        input[#input + 1] = ("%.17g"):format(matrices[name](unpack(place)))
      end
    end
    for _, place in ipairs(fragments.c[lane]) do
      wanted[#wanted + 1] = expected(unpack(place))
    end
  end
  assert.same(wanted, probe.numbers("mma", { input = table.concat(input, " ") }))
end

describe("the emulator's mma", function()
  it("takes and leaves elements where CUTLASS's traits say", function()
    -- Whole numbers that bf16 holds exactly, and no two alike in a matrix.
    local matrices = {
      a = function(row, column)
        return (16 * row + column) * 77 % 257 - 128
      end,
      b = function(row, column)
        return (8 * row + column) * 45 % 131 - 65
      end,
      c = function(row, column)
        return 8 * row + column
      end,
    }
    check_mma(matrices, function(row, column)
      local sum = matrices.c(row, column)
      for k = 0, 15 do
        sum = sum + matrices.a(row, k) * matrices.b(k, column)
      end
      return sum
    end)
  end)

  it("adds exact products and rounds towards zero", function()
    local function sign(row)
      return row % 2 == 0 and 1 or -1
    end
    -- Seven quarters of an ulp are added to 1. To nearest, that is two ulps at once, and none one by one.
    check_mma({
      a = function(row, column)
        return column < 7 and sign(row) * 2 ^ -25 or 0
      end,
      b = function()
        return 1
      end,
      c = sign,
    }, function(row)
      return sign(row) * (1 + 2 ^ -23)
    end)
  end)
end)

-- The layouts of MMA_Traits<SM80_16x8x32_S32S8S8S32_TN> in CUTLASS 4.2. Each takes lane + 32 * element to an offset,
-- which is column-major in (M, K), (N, K) or (M, N).
local INT8_LAYOUTS = {
  a = { elements = 16, shape = { 4, 8, 4, 2, 2 }, strides = { 64, 1, 16, 8, 256 } },
  b = { elements = 8, shape = { 4, 8, 4, 2 }, strides = { 32, 1, 8, 128 } },
  c = { elements = 4, shape = { 4, 8, 2, 2 }, strides = { 32, 1, 16, 8 } },
}

-- Lists the lanes' elements of these matrices, each of which is a function of the offset.
local function dealt_int8(names, matrices)
  local elements = {}
  for lane = 0, 31 do
    for _, name in ipairs(names) do
      local layout = INT8_LAYOUTS[name]
      for element = 0, layout.elements - 1 do
        local index, offset = lane + 32 * element, 0
        for mode, size in ipairs(layout.shape) do
          offset = offset + index % size * layout.strides[mode]
          index = math.floor(index / size)
        end
        elements[#elements + 1] = matrices[name](offset)
      end
    end
  end
  return elements
end

describe("the emulator's mma of bytes", function()
  local function input_of(matrices)
    return { input = table.concat(dealt_int8({ "a", "b", "c" }, matrices), " ") }
  end

  it("takes and leaves elements where CUTLASS's traits say", function()
    local function a(offset)
      return offset * offset * 77 % 1021 % 256 - 128
    end
    local function b(offset)
      return offset * 45 % 256 - 128
    end
    local function c(offset)
      return 1000 * offset - 50000
    end
    local function d(offset)
      local row, column, sum = offset % 16, math.floor(offset / 16), c(offset)
      for k = 0, 31 do
        sum = sum + a(row + 16 * k) * b(column + 8 * k)
      end
      return sum
    end
    assert.same(dealt_int8({ "c" }, { c = d }), probe.numbers("mma_int8", input_of({ a = a, b = b, c = c })))
  end)

  it("stops at a sum that hardware would wrap", function()
    local function all(value)
      return function()
        return value
      end
    end
    probe.dies("mma_int8", "overflows 32 bits", input_of({ a = all(2), b = all(2), c = all(2 ^ 31 - 128) }))
  end)
end)

describe("the emulator's ldmatrix", function()
  for name, command in pairs({ load = "ldmatrix", load_transposed = "ldmatrix transposed=1" }) do
    it("moves elements as CUTLASS's traits say: " .. name, function()
      local expected = {}
      for _, lane in ipairs(fragments[name]) do
        for _, origin in ipairs(lane) do
          expected[#expected + 1] = 8 * origin[1] + origin[2]
        end
      end
      assert.same(expected, probe.numbers(command))
    end)
  end

  it("takes only aligned rows of shared memory", function()
    probe.dies("ldmatrix fault=1", "is not aligned to 16 bytes")
    probe.dies("ldmatrix fault=2", "outside the 512 bytes of shared memory")
    probe.dies("ldmatrix fault=3", "outside the 512 bytes of shared memory")
  end)
end)

describe("the emulator's functions", function()
  it("pack bf16 to nearest, ties to even, with the first argument low", function()
    assert.equal("bf823f80 3f817fff", probe.output("pack"))
  end)

  it("permute bytes by the digits of a selector", function()
    assert.equal("a1b7a2b5", probe.output("byte_perm"))
  end)

  it("err in a kernel by as many ulps as CUDA allows, and not on the host", function()
    local bounds = "fast_exp2 2 expf 2 exp 2 logf 1 log1pf 1 expm1f 1 sinf 2 cosf 2 tanhf 2 erff 2 powf 4"
    assert.equal(bounds, probe.output("ulps"))
    assert.is_true(probe.numbers("host_ulps")[1] <= 1)
  end)

  it("keep exact results", function()
    assert.equal("1 0 0 8 1 0 1 1 9 inf", probe.output("exact_values"))
  end)
end)
