local command = require("support.command")
local device = require("rille.tensor.device")
local handle = require("rille.tensor.handle")
local json = require("rille.base.json")
local numbers = require("support.numbers")
local op_results = require("support.op_results")
local op_table = require("support.op_table")
local refuses = require("support.refuses")
local rille = require("rille")

local kernels = rille.kernels

local ISAS = {}
for _, set in ipairs(device.isas) do
  ISAS[#ISAS + 1] = set.supported and set.name ~= "reference" and set.name or nil
end

local function i32(values)
  return rille.tensor(values, { dtype = "i32" })
end

describe("the op table", function()
  local threads = rille.threads()
  teardown(function()
    rille.threads(threads)
  end)

  -- Every result is held to the end, or one might be given memory that has the right answer in it already.
  local function compare(name, dtype, case)
    local expected, held = op_results.on("reference", name, dtype, case), {}
    for _, isa in ipairs(ISAS) do
      held[isa] = {}
      for i, count in ipairs({ 1, 3 }) do
        rille.threads(count)
        held[isa][i] = op_results.on(isa, name, dtype, case)
      end
      op_results.compare(isa, name, dtype, case, expected, unpack(held[isa]))
    end
    return next(held)
  end

  it("has a row for each built-in kernel", function()
    local built_in = {}
    for _, name in ipairs(kernels.list()) do
      built_in[#built_in + 1] = kernels.get(name).source == "built in" and name or nil
    end
    assert.same(built_in, json.keys(op_table))
  end)

  for _, name in ipairs(json.keys(op_table)) do
    it(name .. " agrees with its reference on every ISA, and has the same bits on three threads", function()
      for _, dtype in ipairs(op_table[name].dtypes or { "f32", "bf16" }) do
        for _, case in ipairs(op_table[name].cases) do
          rille.scope(compare, name, dtype, case)
        end
      end
    end)
  end
end)

describe("Philox4x32-10", function()
  -- Random123's known answers: the key, the counter, and the first word of the result.
  local VECTORS = {
    { { 0, 0 }, { 0, 0, 0, 0 }, 0x6627e8d5 },
    { { 0xffffffff, 0xffffffff }, { 0xffffffff, 0xffffffff, 0xffffffff, 0xffffffff }, 0x408f276d },
    { { 0xa4093822, 0x299f31d0 }, { 0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344 }, 0xd16cfe09 },
  }

  it("gives the published bits when it picks among 2^16 equal tokens", function()
    for _, vector in ipairs(VECTORS) do
      local streams = rille.tensor({ { vector[1][2], unpack(vector[2]) } }, { dtype = "i64" })
      handle.pointer(streams)[0] = bit.lshift(handle.pointer(streams)[0], 32) + vector[1][1]
      local one = rille.ones({ 1 })
      local id = kernels.get("sample")(rille.zeros({ 1, 2 ^ 16 }), one, one, i32({ 0 }), one * 0, streams)
      assert.equal(math.floor(vector[3] / 2 ^ 16), id:item())
    end
  end)

  it("gives all four published words to a uniform and a normal number", function()
    assert.equal(0x6627e8 / 2 ^ 24, rille.rand({}, { seed = 0 }):item())
    local first, second = (0x6627e8d5 + 0xe169c58d / 2 ^ 32) / 2 ^ 32, (0xbc57ac4c + 0x9b00dbd8 / 2 ^ 32) / 2 ^ 32
    local normal = math.sqrt(-2 * math.log(1 - first)) * math.cos(2 * math.pi * second)
    numbers.close(rille.tensor(normal), rille.randn({}, { seed = 0 }))
  end)
end)

describe("the sampling kernel", function()
  it("is greedy at a temperature of NaN, and at an infinite one draws any token that is not masked", function()
    local ROWS = 32
    local logits = rille.tensor({ -math.huge, 1, 3, 2 }):expand({ ROWS, 4 })
    local streams = rille.arange(ROWS * 5, { dtype = "i64" }):reshape({ ROWS, 5 })
    local top_p, top_k, min_p = rille.full({ ROWS }, 0.99), i32(0):expand({ ROWS }), rille.zeros({ ROWS })
    for _, set in ipairs({ "reference", unpack(ISAS) }) do
      local function drawn(temperature)
        local seen, sample = {}, kernels.get("sample").bodies[set]
        local ids = sample(logits, rille.full({ ROWS }, temperature), top_p, top_k, min_p, streams)
        for _, id in ipairs(ids:totable()) do
          seen[id] = true
        end
        return seen
      end
      assert.same({ [2] = true }, drawn(0 / 0), set)
      assert.same({ true, true, true }, drawn(math.huge), set)
    end
  end)
end)

describe("the routing kernel", function()
  it("picks experts that exist whatever the logits are", function()
    local NAN, INF = 0 / 0, math.huge
    local logits = rille.tensor({ { NAN, NAN, NAN }, { 1, NAN, 2 }, { -INF, -INF, -INF }, { INF, 0, INF } })
    for _, set in ipairs({ "reference", unpack(ISAS) }) do
      local experts = rille.full({ 4, 3 }, -1, { dtype = "i32" })
      kernels.get("route").bodies[set](experts, logits, false)
      assert.same({ 0, 2 }, { experts:min():item(), experts:max():item() }, set)
    end
  end)
end)

describe("a kernel", function()
  local rms_norm, binary, matmul = kernels.get("rms_norm"), kernels.get("binary"), kernels.get("matmul")
  local x, weight = rille.ones({ 2, 3 }), rille.ones({ 3 })

  it("knows its name, signature and bodies", function()
    assert.equal("rms_norm", rms_norm.name)
    assert.matches("^kernel rms_norm%(x: T%[%.%.%., D%], weight", tostring(rms_norm))
    assert.is_function(rms_norm.bodies.reference)
    assert.is_function(rms_norm.bodies[rille.isa()])
    refuses('no kernel named "rmsnorm"; did you mean "rms_norm"?', kernels.get, "rmsnorm")
  end)

  it("makes its results, and copies an input that has the wrong layout", function()
    local y, rstd = rms_norm(rille.tensor({ { 3, 6 }, { 4, 8 } }):transpose(1, 2), rille.tensor({ 1, 2 }), 12.5)
    numbers.close({ 0.6, 1.6 }, y[1], 1e-7)
    numbers.close({ 0.2, 62.5 ^ -0.5 }, rstd, 1e-7)
  end)

  it("names the argument that breaks its signature", function()
    refuses("rms_norm: weight must be f32[D=3], got f32[4]", rms_norm, x, rille.ones({ 4 }), 0)
    refuses("rms_norm: weight must be f32[D=3], got bf16[3]", rms_norm, x, weight:to("bf16"), 0)
    refuses("rms_norm: x must be f32 or bf16[..., D], got i32[2, 3]", rms_norm, x:to("i32"), weight, 0)
    refuses("rms_norm: x must be f32[..., D], got f32[]", rms_norm, rille.ones({}), weight, 0)
    refuses("rms_norm: weight must be a tensor, got nil", rms_norm, x)
    refuses('rms_norm: eps must be a number, got "0"', rms_norm, x, weight, "0")
    refuses("rms_norm takes 4 arguments, got 5", rms_norm, x, weight, 0, 0, 0)
    refuses('rms_norm: offset must be a number, got "1"', rms_norm, x, weight, 0, "1")
    refuses("binary: b must be any[2, 3], got f32[3]", binary, x, x, weight, "add")
    refuses("binary: op must be one of add, sub", binary, x, x, x, "plus")
    refuses("random: seed must be an integer, got 0.5", kernels.get("random"), x, 0.5, 0, "normal")
    refuses("binary: out is written to, so it cannot be a broadcast view", binary, weight:expand({ 2, 3 }), x, x, "add")
    refuses("out is written to, so it must be contiguous", kernels.get("random"), x:transpose(1, 2), 0, 0, "normal")
    for _, index in ipairs({ -1, 2 }) do
      local message = ("gather: index holds %d, which is not from 0 to 1"):format(index)
      refuses(message, kernels.get("gather"), x:unsqueeze(1), i32({ { { 0, 1, index } } }))
    end
  end)

  it("refuses what its signature cannot express", function()
    local square, angles, ids = rille.ones({ 1, 2, 2 }), rille.ones({ 1, 2 }), i32({ 1 })
    refuses("binary: div and pow need a floating", binary, ids, ids, ids, "div")
    refuses("matmul: a must have a stride of 1", matmul, square, rille.ones({ 1, 2, 2, 2 }):select(4, 1), square)
    refuses("matmul: low needs up", matmul, square:clone(), square, square, nil, square)
    local wide = rille.ones({ 1, 2, 128 })
    refuses("matmul: low must have up's rows for each", matmul, wide:clone(), square, wide, nil, square, wide, 64)
    refuses("matmul: fused layers must start at rising", matmul, wide:clone(), square, wide, nil, square, wide, 128)
    refuses("rope: a head must be at least twice as wide", kernels.get("rope"), square, angles, angles, false)

    local q = rille.ones({ 1, 2, 2, 4 })
    local function attend(segments)
      kernels.get("attention")(q, q, q, i32(segments), nil, 1, true)
    end
    refuses("attention: the segments must cover all queries", attend, { { 0, 1, 0, 1 } })
    refuses("attention: each segment's queries must follow", attend, { { 1, 1, 0, 1 }, { 0, 1, 0, 1 } })
    refuses("attention: a segment's keys lie outside", attend, { { 0, 2, 1, 2 } })
    refuses("attention: a query has no key", attend, { { 0, 2, 0, 1 } })
  end)

  it("refuses branches and states that do not fit", function()
    local function convolve(taps, branch)
      kernels.get("short_conv")(rille.ones({ 2, 1, 3 }), x, rille.ones({ 3, taps }), i32({ branch }))
    end
    local function recur(key_heads, branch)
      local states, q, gates = rille.ones({ 2, 3, 1, 1 }), rille.ones({ 2, key_heads, 1 }), rille.ones({ 2, 3 })
      kernels.get("delta_rule")(states, q, q, x:unsqueeze(3), gates, gates, i32({ branch }))
    end
    refuses("short_conv: a tail must have one row fewer than the weight has taps", convolve, 3, { 0, 2, 0, 0, 0 })
    refuses("delta_rule: the number of value heads must be a multiple", recur, 2, { 0, 2, 0, 0, 0 })
    for _, branch in ipairs({
      { -1, 2, 0, 0, 0 },
      { 0, -1, 0, 0, 0 },
      { 1, 2 ^ 31 - 1, 0, 0, 0 },
      { 0, 2, -2, 0, 0 },
      { 0, 2, 2, 0, 0 },
      { 0, 2, 0, -2, 0 },
      { 0, 2, 0, 2, 0 },
    }) do
      refuses("short_conv: a branch's rows or slots lie outside those given", convolve, 2, branch)
      refuses("delta_rule: a branch's rows or slots lie outside those given", recur, 1, branch)
    end
  end)

  it("refuses picks that do not fit", function()
    local product, outer = kernels.get("grouped_matmul"), kernels.get("grouped_outer")
    local weights, three = rille.ones({ 2, 3, 3 }), i32({ 0, 1, 0 })
    refuses(
      "route: there are more picks than experts",
      kernels.get("route"),
      i32({ { 0, 0 } }),
      rille.ones({ 1, 1 }),
      true
    )
    refuses("grouped_matmul: experts holds 2, which is not from 0 to 1", product, x, i32({ 0, 2 }), weights)
    refuses("grouped_matmul: each row of x must have equally many experts", product, x, three, weights)
    refuses("grouped_outer: each row of x must have equally many experts", outer, x, three, weights, weights[1])
    refuses("each weight must have a stride of 1", product, x, i32({ 0, 1 }), rille.ones({ 2, 3, 3, 2 }):select(4, 1))
  end)
end)

describe("RILLE_ISA", function()
  local function run_with(isa)
    local code = 'local rille = require("rille") io.write((rille.ones({ 3 }) * 2):sum():item(), " ", rille.isa())'
    return command.run({ "-e", code }, { env = { RILLE_ISA = isa } })
  end

  it("forces an ISA, and the fastest is used without it", function()
    assert.equal("6 generic", run_with("generic").stdout)
    assert.equal("6 " .. ISAS[#ISAS], run_with(false).stdout)
  end)

  it("is an error for a set that the processor lacks", function()
    local lacking = { jit.arch == "arm64" and "avx2" or "neon" }
    for _, set in ipairs(device.isas) do
      lacking[#lacking + 1] = not set.supported and set.name or nil
      if not set.supported then
        refuses("the processor lacks it", kernels.get("copy").bodies[set.name])
      end
    end
    for _, isa in ipairs(lacking) do
      local child = run_with(isa)
      assert.equal(1, child.status)
      assert.matches("RILLE_ISA=" .. isa .. ": this processor has no such ISA; it has", child.stderr, 1, true)
    end
  end)
end)
