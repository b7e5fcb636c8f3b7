-- What `rille doctor` says of a GPU that works, and of one that fails in each of its smoke tests.
local command = require("support.command")

assert(os.getenv("RILLE_CUDA_PLUGIN"), "run this through make test-cuda-emulated")

-- Its line for each test. It must go on to its end, with no traceback.
local function outcomes_of(child)
  assert.same({ 0, "" }, { child.status, child.stderr })
  assert.not_matches("traceback", child.stdout)
  assert.matches("cuda: available.*\nbusted ", child.stdout)
  local found = {}
  for _, name in ipairs({ "kernel", "product", "graph" }) do
    found[name] = child.stdout:match("\n +" .. name .. ": ([^\n]*)")
  end
  return found
end

local function doctor(gemm, failing_call)
  return outcomes_of(
    command.run({ "doctor" }, { env = { RILLE_CUDA_GEMM = gemm, RILLE_EMULATOR_FAIL = failing_call } })
  )
end

-- For faults that the emulator does not have: `code` mocks them first.
local function doctor_after(code)
  return outcomes_of(command.run({ "-e", code .. ' require("rille.tools.cli.doctor").run({})' }))
end

local function assert_only_failure(name, cause, outcomes)
  assert.matches("^failed: .*" .. cause, outcomes[name])
  assert.same({ kernel = "passed", product = "passed", graph = "passed", [name] = outcomes[name] }, outcomes)
end

describe("doctor", function()
  for _, gemm in ipairs({ "cublaslt", "own" }) do
    it("passes a kernel, a product and a graph with the GEMM " .. gemm, function()
      assert.same({ kernel = "passed", product = "passed", graph = "passed" }, doctor(gemm))
    end)
  end

  for call, name in pairs({
    ["cudaLaunchKernel:1"] = "kernel",
    ["cudaMemcpyAsync:1"] = "kernel",
    ["cublasLtMatmul:1"] = "product",
    ["cudaStreamBeginCapture:1"] = "graph",
    ["cudaGraphInstantiate:1"] = "graph",
    ["cudaGraphLaunch:1"] = "graph",
  }) do
    it(("blames only the %s for a failure of %s"):format(name, call), function()
      assert_only_failure(name, call:match("^%w+") .. " failed: ", doctor("cublaslt", call))
    end)
  end

  it("blames the product for a failure of Rille's own GEMM", function()
    assert_only_failure("product", "cudaLaunchKernel failed: ", doctor("own", "cudaLaunchKernel:2"))
  end)

  it("finds a wrong product", function()
    local outcomes = doctor_after([[local Matrix = require("rille.nn.ops.matrix")
      local project = Matrix.project
      function Matrix.project(...) return project(...) + 1 end]])
    assert_only_failure("product", "its result is wrong: element 1 is ", outcomes)
  end)

  it("finds a graph whose launch does nothing", function()
    local outcomes = doctor_after([[local Graph = require("rille.tensor.graph")
      local replay = Graph.replay
      function Graph:replay() replay(self) Graph.replay = function() end end]])
    assert_only_failure("graph", "its result is wrong: element 1 is 2, not 20", outcomes)
  end)

  it("says what to do if the build has no code for the GPU", function()
    for name, advice in pairs({
      cudaErrorNoKernelImageForDevice = "no code for this GPU's architecture",
      cudaErrorUnsupportedPtxVersion = "the driver is too old",
    }) do
      local outcomes = doctor_after(([[require("rille.nn.ops.matrix").project = function()
        require("rille.base.errors").raise("cudaLaunchKernel failed: (%s)") end]]):format(name))
      assert_only_failure("product", advice .. ".*CUDA_ARCHS.*" .. name, outcomes)
    end
  end)

  it("says so if cuBLASLt declines the product", function()
    local outcomes = doctor_after([[local gpu, Matrix = require("rille.tensor.gpu"), require("rille.nn.ops.matrix")
      local project = Matrix.project
      function Matrix.project(...)
        function gpu.declined_products() return 1 end
        return project(...)
      end]])
    assert.matches("^passed, but cuBLASLt declined it", outcomes.product)
    assert.equal("passed", outcomes.graph)
  end)
end)
