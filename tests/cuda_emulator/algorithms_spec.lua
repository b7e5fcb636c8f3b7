-- The choice among cuBLASLt's algorithms, against a library that behaves in several ways.
local command = require("support.command")
local recipes = require("support.recipes")

-- `first_row(n)` gives the bits of one and the same row in a product of n rows.
local START = [[rille.device("cuda")
  local ffi, gpu = require("ffi"), require("rille.tensor.gpu")
  ffi.cdef("long emulator_calls(const char *); long emulator_algorithm_columns(void);")
  local emulator = ffi.load(os.getenv("RILLE_CUDA_PLUGIN"))
  local function calls(name) return tonumber(emulator.emulator_calls(name)) end
  local function chosen_for() return tonumber(emulator.emulator_algorithm_columns()) end
  local x, weight = rille.randn({ 300, 256 }):to(DTYPE), rille.randn({ 16, 256 }):to(DTYPE)
  local function first_row(rows)
    local y = rille.ops.linear(x:narrow(1, 1, rows), weight)
    return table.concat(y:select(1, 1):totable(), " ")
  end
]]

local function run(mode, code, dtype, plugin)
  local env = { RILLE_EMULATOR_BLAS = mode, RILLE_CUDA_GEMM = "cublaslt", RILLE_CUDA_CACHE = false }
  env.RILLE_CUDA_PLUGIN = plugin
  return command.run({ "-e", START:gsub("DTYPE", ("%q"):format(dtype or "f32")) .. code }, { env = env })
end

local SAME_BITS =
  [[for _, rows in ipairs({ 7, 17, 64, 65, 199, 200, 300 }) do assert(first_row(rows) == first_row(1)) end]]

describe("a forward product", function()
  it("takes the algorithm for its number of rows, where that has training's bits", function()
    local child =
      run("alike", SAME_BITS .. " for _, n in ipairs({ 1, 40, 300 }) do first_row(n) print(chosen_for()) end")
    assert.same({ "16\n64\n1024\n", "" }, { child.stdout, child.stderr })
  end)

  for _, dtype in ipairs({ "f32", "bf16" }) do
    it("takes training's algorithm where the other sums in another order, in " .. dtype, function()
      local code = " for _, n in ipairs({ 1, 40, 100 }) do first_row(n) print(chosen_for()) end"
      local child = run(false, SAME_BITS .. code, dtype)
      assert.same({ "16384\n16384\n128\n", "" }, { child.stdout, child.stderr })
    end)

    it("goes to our own GEMM at every size if no algorithm keeps its bits, and says so once, in " .. dtype, function()
      local code = 'first_row(1) local before = calls("cublasLtMatmul") %s print(calls("cublasLtMatmul") - before)'
      local child = run("varies", code:format(SAME_BITS), dtype)
      assert.equal("0\n", child.stdout, child.stderr)
      assert.matches(
        "^note: cuBLASLt is not batch%-invariant for products of 256 inputs and 16 outputs [^\n]*\n$",
        child.stderr
      )
    end)
  end

  it("fails, and does not change its bits, if cuBLASLt refuses a size that the probe did not try", function()
    local child = run("refuses", "first_row(76) first_row(77)")
    assert.equal(1, child.status)
    assert.matches(
      "cuBLASLt refuses 77 rows of a product with 256 inputs and 16 outputs.*RILLE_CUDA_GEMM=own",
      child.stderr
    )
  end)

  it("would change its bits if the probe's comparison had a fault", function()
    local planted = os.getenv("RILLE_CUDA_PLUGIN"):gsub("[^/]*$", "") .. "planted/probe.so"
    assert.equal("false\n", run(false, "print(first_row(1) == first_row(300))", "f32", planted).stdout)
  end)

  it("stays exactly on-policy in a run, whatever the library does", function()
    for _, mode in ipairs({ "alike", "varies", "differs" }) do
      local flags = { device = "cuda", dtype = "f32", ["group-size"] = 16, ["max-new-tokens"] = 12, steps = 1 }
      local child =
        recipes.complete("grpo", flags, { env = { RILLE_EMULATOR_BLAS = mode, RILLE_CUDA_GEMM = "cublaslt" } })
      assert.equal(0, recipes.lines(child.out .. "/metrics.jsonl", "logprob_mismatch")[1].logprob_mismatch)
      assert.equal(mode == "varies", child.stderr:find("note: cuBLASLt is not batch-invariant", 1, true) ~= nil)
    end
  end)
end)

describe("a backward product", function()
  it("takes the algorithm for about its number of rows, and the heuristic is asked once for those", function()
    local child = run(
      false,
      [[local function input_gradient(rows)
        rille.ops.linear(x:narrow(1, 1, rows):detach():requires_grad(true), weight):sum():backward()
        return chosen_for(), calls("cublasLtMatmulAlgoGetHeuristic")
      end
      local few, asked = input_gradient(40)
      local similar, asked_again = input_gradient(50)
      print(few, similar, asked_again - asked, (input_gradient(300)), gpu.declined_products())]]
    )
    assert.equal("64\t64\t0\t512\t0\n", child.stdout, child.stderr)
  end)
end)
