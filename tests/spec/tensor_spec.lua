local numbers = require("support.numbers")
local refuses = require("support.refuses")
local rille = require("rille")

local tensor, close = rille.tensor, numbers.close
local INF, NAN = math.huge, 0 / 0

local function as(dtype, values)
  return tensor(values, { dtype = dtype })
end

local function is(dtype, values, actual)
  assert.same({ dtype, values }, { actual:dtype(), actual:totable() })
end

local function grid()
  return tensor({ { 1, 2, 3 }, { 4, 5, 6 } })
end

describe("a new tensor", function()
  it("has the values, shape and dtype that it was given, and is f32 unless told", function()
    local t = tensor({ { 1, 2 }, { 3, 4 } }, { dtype = "f32", device = "cpu", requires_grad = true })
    assert.same({ { 2, 2 }, 4, 2, "cpu" }, { t:shape(), t:numel(), t:size(-1), t:device() })
    is("f32", { { 1, 2 }, { 3, 4 } }, t)
    is("f32", 2.5, tensor(2.5))
    is("bool", { 1, 0 }, as("bool", { true, false }))
    is("i64", { 2 ^ 53, -1 }, as("i64", { 2 ^ 53, -1 }))
    is("f32", { { 0 }, { 0 } }, rille.zeros({ 2, 1 }))
    is("bf16", { 1, 1 }, rille.ones({ 2 }, { dtype = "bf16" }))
    is("u8", { 7 }, rille.full({ 1 }, 7, { dtype = "u8" }))
    is("i32", { 0, 1, 2 }, rille.arange(3, { dtype = "i32" }))
    assert.same({ 2, 0 }, tensor({ {}, {} }):shape())
    assert.equal("number", type(as("i64", { { 5 } }):item()))
  end)

  it("does not share its shape with the caller", function()
    local shape = { 2 }
    local t = rille.zeros(shape)
    shape[1], t:shape()[1] = 9, 9
    assert.same({ 2 }, t:shape())
  end)

  it("is random by its seed alone, and new on each call without one", function()
    local t = rille.randn({ 20000 }, { seed = 1 })
    close(t:narrow(1, 1, 6), rille.randn({ 2, 3 }, { seed = 1 }))
    assert.are_not.equal(t[1]:item(), rille.randn({}, { seed = 2 }):item())
    -- Four standard errors each.
    close({ 0, 1 }, { t:mean(), t:std() }, 0.028)
    close(0.6827, t:abs():lt(1):mean(), 0.013)
    close(0.5, rille.rand({ 20000 }, { seed = 1 }):mean(), 0.008)
    assert.is_true(rille.rand({ 20000 }, { dtype = "bf16" }):max():item() < 1)

    rille.seed(3)
    local first, second = rille.rand({}):item(), rille.rand({}):item()
    rille.seed(3)
    assert.are_not.equal(first, second)
    assert.equal(first, rille.rand({}):item())
  end)

  it("is refused when the values or options make no sense", function()
    refuses("tensor: each entry at depth 2 must be a list of 2, got a table", tensor, { { 1, 2 }, { 3 } })
    refuses('tensor: an element must be a number, got "1"', tensor, { "1" })
    refuses("use rille.stack", tensor, { grid(), grid() })
    refuses("tensor: i32 cannot hold 1.5", as, "i32", { 1.5 })
    refuses("tensor: u8 cannot hold 256", as, "u8", { 256 })
    refuses('dtype must be one of f32, bf16, i32, i64, u8, bool; got "float32"', as, "float32", 1)
    refuses('unknown option "dtpe"; did you mean "dtype"?', tensor, 1, { dtpe = "f32" })
    refuses('device must be one of cpu, cuda; got "gpu"', tensor, 1, { device = "gpu" })
    refuses("zeros: the shape must be a list such as { 2, 3 }, got 2", rille.zeros, 2, 3)
    refuses("randn: the shape must be a list such as { 2, 3 }, got 2", rille.randn, 2, 3)
    refuses("ones: a size must be an integer of at least 0, got -1", rille.ones, { -1 })
    refuses("arange: takes a count, not a range", rille.arange, 1, 5)
    refuses("at most 8 dimensions", rille.zeros, { 1, 1, 1, 1, 1, 1, 1, 1, 1 })
    refuses("out of memory", rille.zeros, { 2 ^ 30, 2 ^ 30 })
  end)
end)

describe("to", function()
  it("rounds to the nearest bf16, ties to even", function()
    local values = { 1 + 2 ^ -8, 1 + 3 * 2 ^ -8, 1 + 2 ^ -8 + 2 ^ -20, 3.4e38, NAN }
    close({ 1, 1 + 2 ^ -6, 1 + 2 ^ -7, INF, NAN }, tensor(values):to("bf16"))
  end)

  it("truncates and saturates into integers", function()
    is("i32", { 1, -1, 2 ^ 31 - 1, 0 }, tensor({ 1.9, -1.9, 1e20, NAN }):to("i32"))
    is("u8", { 0, 255 }, as("i32", { -1, 300 }):to("u8"))
    is("bool", { 0, 1, 1 }, tensor({ 0, 0.1, -2 }):to("bool"))
  end)

  it("knows the devices", function()
    is("f32", grid():totable(), grid():to("cpu"))
    refuses("to: its argument must be one of f32, bf16", grid().to, grid(), "half")
  end)
end)

describe("a view", function()
  it("shows the elements in another order", function()
    local t = grid()
    is("f32", { { 1, 2 }, { 3, 4 }, { 5, 6 } }, t:reshape({ -1, 2 }))
    is("f32", { 1, 4, 2, 5, 3, 6 }, t:transpose(1, 2):reshape({ 6 }))
    is("f32", { { 2, 3 }, { 5, 6 } }, t:narrow(2, 2, 2))
    is("f32", { { 3 }, { 6 } }, t:narrow(-1, -1, 1))
    is("f32", { {}, {} }, t:narrow(2, 4, 0))
    is("f32", { 2, 5 }, t:select(2, 2))
    is("f32", 6, t[-1][3])
    is("f32", { { { 1, 4 } }, { { 2, 5 } }, { { 3, 6 } } }, t:unsqueeze(1):permute({ 3, 1, 2 }))
    is("f32", { { 1, 1 }, { 4, 4 } }, t:narrow(2, 1, 1):expand({ 2, 2 }))
    is("f32", { 1, 4 }, t:narrow(2, 1, 1):squeeze(2))
    is("f32", { { 2, 3 }, { 5, 6 } }, t:split({ 1, 2 }, 2)[2])
    assert.is_false(t:transpose(1, 2):is_contiguous())
    assert.is_true(t:transpose(1, 2):contiguous():is_contiguous())
  end)

  it("shares its storage, and a clone does not", function()
    local t = grid()
    local copy = t:clone()
    t:transpose(1, 2)[1]:fill_(0)
    t[1][2], t[2] = 7, { 9, 8, 7 }
    is("f32", { { 0, 7, 3 }, { 9, 8, 7 } }, t)
    close(grid(), copy)
  end)

  it("is refused when it does not fit", function()
    local t = grid()
    refuses("reshape: f32[2, 3] does not fit the shape [4, -1]", t.reshape, t, { 4, -1 })
    refuses("reshape: only one size may be -1", t.reshape, t, { -1, -1, -1 })
    refuses("reshape: the shape must be a list", t.reshape, t, 3, 2)
    refuses("transpose: dim must be from 1 to 2, or from -2 to -1, got 0", t.transpose, t, 0, 1)
    refuses("narrow: count must be an integer from 0 to 2, got 3", t.narrow, t, 2, 2, 3)
    refuses("permute: [1, 1] does not name each dimension", t.permute, t, { 1, 1 })
    refuses("squeeze: dimension 1 of f32[2, 3] is not of size 1", t.squeeze, t, 1)
    refuses("expand: cannot broadcast [2, 3] to [2, 4]", t.expand, t, { 2, 4 })
    refuses("split: the sizes add up to 2", t.split, t, { 1, 1 }, 2)
    refuses("sum: dim is 1, but there are none", t.sum, tensor(1), 1)
  end)
end)

describe("element-wise functions", function()
  local function sigmoid(x)
    return 1 / (1 + math.exp(-x))
  end
  -- stylua: ignore
  local FUNCTIONS = {
    abs = math.abs, exp = math.exp, log = math.log, sqrt = math.sqrt, sin = math.sin, cos = math.cos,
    tanh = math.tanh, floor = math.floor, ceil = math.ceil, sigmoid = sigmoid,
    log1p = function(x) return math.log(1 + x) end,
    expm1 = function(x) return math.exp(x) - 1 end,
    rsqrt = function(x) return 1 / math.sqrt(x) end,
    square = function(x) return x * x end,
    neg = function(x) return -x end,
    sign = function(x) return x > 0 and 1 or x < 0 and -1 or 0 end,
    relu = function(x) return math.max(x, 0) end,
    silu = function(x) return x * sigmoid(x) end,
    gelu = function(x) return x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x ^ 3))) end,
  }
  for name, fn in pairs(FUNCTIONS) do
    it("include " .. name, function()
      local inputs, expected = { -2.25, -0.5, 0, 0.125, 1, 3.75 }, {}
      for i, x in ipairs(inputs) do
        expected[i] = fn(x)
      end
      close(expected, tensor(inputs)[name](tensor(inputs)), function(value)
        return 1e-6 * math.abs(value)
      end)
    end)
  end

  it("include softplus and logsigmoid, with PyTorch's values and slopes also far from 0", function()
    local inputs = { -1e30, -200, -80, -20, -1, 0, 0.5, 20, 80, 200, 1e30 }
    local expected = {
      softplus = {
        { 0, 0, 1.8048513e-35, 2.0611537e-09, 0.31326169, 0.69314718, 0.97407699, 20, 80, 200, 1e30 },
        { 0, 0, 1.8048513e-35, 2.0611537e-09, 0.26894143, 0.5, 0.62245935, 1, 1, 1, 1 },
      },
      logsigmoid = {
        { -1e30, -200, -80, -20, -1.3132616, -0.69314718, -0.47407699, -2.0611537e-09, -1.8048513e-35, 0, 0 },
        { 1, 1, 1, 1, 0.7310586, 0.5, 0.37754068, 2.0611537e-09, 1.8048513e-35, 0, 0 },
      },
    }
    for name, values_and_slopes in pairs(expected) do
      local x = tensor(inputs):requires_grad(true)
      local y = x[name](x)
      y:sum():backward()
      close(values_and_slopes, { y, x:grad() }, function(value)
        return 1e-6 * math.abs(value)
      end, name)
    end
    close({ 0, INF, NAN }, tensor({ -INF, INF, NAN }):softplus())
    close({ -INF, 0, NAN }, tensor({ -INF, INF, NAN }):logsigmoid())
  end)

  it("include erf, round, clamp and tests for special values", function()
    close({ -0.5204999, 0.8427008 }, tensor({ -0.5, 1 }):erf(), 1e-7)
    is("f32", { 0, 2, 2, -2 }, tensor({ 0.5, 1.5, 2.5, -1.6 }):round())
    is("f32", { { 2, 2, 3 }, { 4, 5, 5 } }, grid():clamp(2, 5))
    is("f32", { { 1, 2, 2 }, { 2, 2, 2 } }, grid():clamp(nil, 2))
    local odd = tensor({ 1, INF, NAN })
    is("bool", { 0, 0, 1 }, odd:isnan())
    is("bool", { 1, 0, 0 }, odd:isfinite())
    close({ 1, 2, NAN, 1, 2, NAN, 1, INF, NAN }, { odd:minimum(2), odd:clamp(0, 2), odd:relu() })
    assert.equal(INF, 1 / tensor(-0.0):abs():item())
  end)
end)

describe("arithmetic", function()
  it("takes a number on either side", function()
    local t = tensor({ 1, 4 })
    close({ 3, 6, 1, -2, 2, 8, 2, 0.5, 1, 16, 2, 16, -1, -4 }, { t + 2, 2 - t, t * 2, 2 / t, t ^ 2, 2 ^ t, -t })
  end)

  it("broadcasts as NumPy does", function()
    local a, b = rille.randn({ 2, 1, 3 }, { seed = 1 }), rille.randn({ 4, 1 }, { seed = 2 })
    local left, right, expected = a:totable(), b:totable(), {}
    for i = 1, 2 do
      for j = 1, 4 do
        for k = 1, 3 do
          expected[#expected + 1] = left[i][1][k] - right[j][1]
        end
      end
    end
    assert.same({ 2, 4, 3 }, (a - b):shape())
    close(tensor(expected), a - b)
    assert.same({ 0, 3 }, (rille.zeros({ 0, 1 }) + a[1]):shape())
    refuses("add: shapes [2, 3] and [2] do not broadcast", a.add, grid(), rille.ones({ 2 }))
    refuses("mul: an operand must be a tensor or a number, got a table", a.mul, a, { 1, 2, 3 })
  end)

  it("gives the wider dtype, which a number widens only if it must", function()
    is("bf16", { 3 }, as("bf16", { 2 }) * 1.5)
    is("f32", { 3 }, as("bf16", { 2 }) + tensor(1))
    is("i32", { 6 }, as("i32", { 2 }) * 3)
    is("f32", { 3 }, as("i32", { 2 }) * 1.5)
    is("f32", { 1.5 }, as("i32", { 3 }) / as("i32", { 2 }))
    is("i64", { 2 ^ 40 + 1 }, as("i32", { 1 }) + 2 ^ 40)
    is("i32", { -2 }, -as("u8", { 2 }))
    is("i32", { 2 }, as("bool", { true }) + as("bool", { true }))
    is("f32", { 2 }, as("i32", { 4 }):sqrt())
  end)

  it("compares by method, into masks", function()
    local t = tensor({ 1, 2, 3 })
    close({ 0, 1, 0, 1, 0, 1, 1, 0, 0 }, { t:eq(2), t:ne(2), t:lt(2) })
    close({ 1, 1, 0, 0, 0, 1, 0, 1, 1 }, { t:le(2), t:gt(2), t:ge(2) })
    is("bool", { 0, 1, 0 }, t:gt(1):logical_and(t:lt(3)))
    is("bool", { 0, 1, 0 }, t:lt(2):logical_or(t:gt(2)):logical_not())
    is("bool", { 0 }, as("i64", { 2 ^ 40 + 1 }):eq(2 ^ 40))
    is("f32", { { 1, 0, 0 }, { 4, 0, 0 } }, rille.where(t:lt(2), grid(), 0))
    is("f32", { 1, 2, -INF }, t:masked_fill(t:gt(2), -INF))
    refuses("where: condition must be bool", rille.where, t, t, t)
  end)

  it("writes in place, also from a source that overlaps", function()
    local t = tensor({ 1, 2, 3, 4 })
    t:narrow(1, 2, 3):add_(t:narrow(1, 1, 3))
    is("f32", { 0, 2, 4, 6 }, t:mul_(4):sub_(tensor(4)):div_(4))
    is("f32", { { 0, 2, 4 }, { 0, 2, 4 } }, grid():copy_(t:narrow(1, 1, 3)))
    refuses("mul_: i32[1] cannot hold a floating result", t.mul_, as("i32", { 1 }), tensor(0.5))
    refuses("cannot be a broadcast view", t.fill_, t:expand({ 2, 4 }), 0)
  end)
end)

describe("a reduction", function()
  it("runs over all elements or along a dimension", function()
    local t = grid()
    close({ 21, 3.5, 6, 1, 3.5, math.sqrt(3.5) }, { t:sum(), t:mean(), t:max(), t:min(), t:var(), t:std() }, 1e-7)
    assert.same({}, t:sum():shape())
    is("f32", { 5, 7, 9 }, t:sum(1))
    is("f32", { { 2 }, { 5 } }, t:mean(-1, { keepdim = true }))
    is("f32", { 3, 6 }, t:transpose(1, 2):max(1))
    is("bool", { 0, 1 }, t:gt(4):any(2))
    is("bool", 0, t:gt(1):all())
  end)

  it("gives indices from 0, the first of equals, and lets NaN win", function()
    is("i64", { 1, 0 }, tensor({ { 1, 5, 5 }, { 2, 2, 0 } }):argmax(2))
    is("i64", 5, tensor({ { 1, 5, 5 }, { 2, 2, 0 } }):argmin())
    close({ NAN, 1 }, { tensor({ 1, NAN, 2 }):max(), tensor({ 1, NAN, 2 }):argmax() })
  end)

  it("loses nothing in a long sum", function()
    is("i64", 2 ^ 32 - 2, rille.full({ 2 }, 2 ^ 31 - 1, { dtype = "i32" }):sum())
    is("bf16", 4096, rille.ones({ 4096 }, { dtype = "bf16" }):sum())
    close(1e5, rille.full({ 1e6 }, 0.1):sum(), 0.05)
  end)

  it("of nothing is 0 for a sum and an error for max", function()
    local empty = rille.zeros({ 2, 0 })
    is("f32", { 0, 0 }, empty:sum(2))
    refuses("max: f32[2, 0] has no elements", empty.max, empty)
  end)

  it("keeps softmax finite for large and masked inputs", function()
    local t = tensor({ { 1000, 1000, -INF }, { 0, 2, 1 } })
    local total = math.log(1 + math.exp(2) + math.exp(1))
    close({ 0.5, 0.5, 0, math.exp(-total), math.exp(2 - total), math.exp(1 - total) }, t:softmax(), 1e-7)
    close({ -math.log(2), -math.log(2), -INF, -total, 2 - total, 1 - total }, t:log_softmax(2), 3e-7)
    close(tensor({ 1000 + math.log(2), total }), t:logsumexp(2), 3e-7)
  end)
end)

describe("matmul", function()
  it("equals a plain loop for batches that broadcast and operands that are views", function()
    local a = rille.randn({ 2, 1, 5, 4 }, { seed = 1 }):transpose(3, 4)
    local b = rille.randn({ 3, 5, 2, 2 }, { seed = 2 }):select(4, 1)
    local left, right, expected = a:totable(), b:totable(), {}
    for at = 0, 2 * 3 * 4 * 2 - 1 do
      local i, j, row, column = math.floor(at / 24), math.floor(at / 8) % 3, math.floor(at / 2) % 4, at % 2
      expected[at + 1] = 0
      for k = 1, 5 do
        expected[at + 1] = expected[at + 1] + left[i + 1][1][row + 1][k] * right[j + 1][k][column + 1]
      end
    end
    assert.same({ 2, 3, 4, 2 }, a:matmul(b):shape())
    close(expected, a:matmul(b), 1e-6)
  end)

  it("takes a vector as a row on the left and a column on the right", function()
    local t = grid()
    is("f32", { 14, 32 }, t:matmul(t[1]))
    is("f32", { 17, 22, 27 }, t:select(2, 1):matmul(t))
    is("bf16", 32, t[1]:to("bf16"):matmul(t[2]:to("bf16")))
    is("f32", { { 0 } }, rille.zeros({ 1, 0 }):matmul(rille.zeros({ 0, 1 })))
    refuses("matmul: cannot multiply f32[2, 3] by f32[2, 3]", t.matmul, t, t)
    refuses("matmul: needs f32 or bf16", t.matmul, as("i32", { 1 }), as("i32", { 1 }))
  end)
end)

describe("indices", function()
  it("count from 0, in a list or a tensor", function()
    local t = grid()
    is("f32", { { 3, 1 }, { 6, 4 } }, t:index_select(2, { 2, 0 }))
    is("f32", { { { 4, 5, 6 }, { 1, 2, 3 } } }, t:index_select(1, as("i64", { { 1, 0 } })))
    is("f32", { { 3, 3 }, { 4, 5 } }, t:gather(2, { { 2, 2 }, { 0, 1 } }))
    is("f32", { { 1, 2, 8 }, { 9, 0, 6 } }, t:scatter(2, { { 2, 2 }, { 0, 1 } }, tensor({ { 7, 8 }, { 9, 0 } })))
    is("f32", { { 1, 2, 5 }, { 5, 6, 6 } }, t:scatter_add(2, { { 2, 2 }, { 0, 1 } }, 1))
    assert.same({ 0, 3 }, t:index_select(1, {}):shape())
    close(grid(), t)
  end)

  it("must be integers in range", function()
    local t = grid()
    refuses("index holds 2, which is not from 0 to 1", t.index_select, t, 1, { 2 })
    refuses("which is not from 0 to 1", t.index_select, t, 1, as("i64", { 2 ^ 32 }))
    refuses('must hold integers, got f32[1] (make it with { dtype = "i32" })', t.index_select, t, 1, tensor({ 0 }))
    refuses("gather: the index is [1], but must match [2, 3] in every dimension except 2", t.gather, t, 2, { 0 })
  end)
end)

describe("cat and stack", function()
  it("join tensors, however many", function()
    is("f32", { { 1, 2, 3, 7 }, { 4, 5, 6, 8 } }, rille.cat({ grid(), as("i32", { { 7 }, { 8 } }) }, -1))
    is("f32", { { 1, 4 }, { 2, 5 }, { 3, 6 } }, rille.stack({ grid()[1], grid()[2] }, 2))
    local many = {}
    for i = 1, 1003 do
      many[i] = tensor(i - 1)
    end
    close(rille.arange(1003), rille.stack(many))
  end)

  it("name the entry that does not fit", function()
    refuses("cat: entry 2 is [3], but must match [2, 3]", rille.cat, { grid(), grid()[1] })
    refuses("stack: entry 2 is [3], but entry 1 is [2, 3]", rille.stack, { grid(), grid()[1] })
    refuses("cat: its first argument must be a list", rille.cat, grid(), grid())
  end)
end)

describe("a NaN with any bits", function()
  it("is read as a number", function()
    local ones = rille.zeros({ 2 }, { device = "cpu" })
    require("ffi").fill(require("rille.tensor.handle").pointer(ones), 8, 0xff)
    local values = ones:to(rille.device()):totable()
    values[3], values[4] = ones[1]:item(), (ones + 1):sum():item()
    for i = 1, 4 do
      assert.is_true(type(values[i]) == "number" and values[i] ~= values[i])
    end
  end)
end)

describe("printing", function()
  it("shows the type and aligns the elements #cpu", function()
    assert.equal("tensor f32[] 0.33333", tostring(tensor(1 / 3)))
    assert.equal("tensor bool[2] [true, false]", tostring(as("bool", { true, false })))
    assert.equal("tensor i64[1] [1099511627776]", tostring(as("i64", { 2 ^ 40 })))
    assert.equal("tensor f32[0, 3]", tostring(rille.zeros({ 0, 3 })))
    local t = tensor({ { 1.5, NAN }, { -INF, 4 } }, { requires_grad = true })
    assert.equal("tensor f32[2, 2] requires_grad\n[[ 1.5,  nan],\n [-inf,    4]]", tostring(t))
  end)

  it("shows only the ends of a large tensor #cpu", function()
    assert.equal("tensor f32[1000] [0, 1, 2, ..., 997, 998, 999]", tostring(rille.arange(1000)))
    assert.equal(8, select(2, tostring(tensor(1):expand({ 1e6, 1e6 })):gsub("\n", "")) + 1)
  end)
end)

describe("misuse", function()
  -- Each stands on one line, which is where its error must point.
  -- stylua: ignore
  local MISTAKES = {
    ["shapes [2, 3] and [2] do not broadcast"] = function(t) return t + rille.ones({ 2 }), nil end,
    ["item: f32[2, 3] has 6 elements"] = function(t) t:item() end,
    ["the position must be from 1 to 2, or from -2 to -1, got 0"] = function(t) return t[0], nil end,
    ["t[i] takes one position, got a tensor"] = function(t) return t[t:gt(1)], nil end,
    ["t[i] takes one position, got a table"] = function(t) t[{ 1, 2 }] = 0 end,
    ["call t:requires_grad(...)"] = function(t) t.requires_grad = true end,
    ["use a:lt(b)"] = function(t) return t < t, nil end,
    ["use a:lt(b), le"] = function(t) return t >= t, nil end,
    ["sum: the tensor must be a tensor, got nil"] = function(t) t.sum() end,
    ["mean: dim must be an integer, got a table"] = function(t) t:mean({ 1, 2 }) end,
    ['did you mean "keepdim"?'] = function(t) t:sum(1, { keepdims = true }) end,
    ["rms_norm: weight must be f32[D=3]"] = function(t) rille.ops.rms_norm(t, t) end,
    ["cannot read /no/such/file"] = function() rille.safetensors.load("/no/such/file") end,
  }
  for expected, mistake in pairs(MISTAKES) do
    it("raises at the caller's line: " .. expected, function()
      local place = debug.getinfo(mistake, "S")
      local position = ("%s:%d: "):format(place.short_src, place.linedefined)
      assert.equal(position, refuses(expected, mistake, grid()):sub(1, #position))
    end)
  end
end)
