-- What only the emulator can show of the back end: that planted faults fail, and what it asks of the runtime.
local command = require("support.command")
local files = require("support.files")
local machines = require("support.machines")
local recipes = require("support.recipes")

local PLUGIN = assert(os.getenv("RILLE_CUDA_PLUGIN"), "run this through make test-cuda-emulated")

describe("the op table fails on", function()
  for fault, case in pairs({
    ["a dropped barrier"] = { source = "flash_forward", row = "attention", sign = "is nan, not" },
    ["a fused layer with another's LoRA term"] = { source = "matmul", row = "matmul$", sign = "matmul.* is .*, not" },
    ["an overrun"] = { source = "glu", row = "swiglu", sign = "AddressSanitizer.*WRITE of size.*apply_gate" },
    ["a host read of a device pointer"] = { source = "gae", row = "gae", sign = "the host touched device memory" },
  }) do
    it(fault, function()
      local planted = PLUGIN:gsub("[^/]*$", "") .. "planted/" .. case.source .. ".so"
      local arguments = { "test", "tests/cuda/kernels_spec.lua", "--tags=" .. case.row }
      local child = command.run(arguments, { env = { RILLE_CUDA_PLUGIN = planted } })
      assert.not_equal(0, child.status)
      assert.matches(case.sign, (child.stdout .. child.stderr):gsub("%-nan", "nan"), nil)
    end)
  end
end)

-- Runs a chunk in which `calls(name)` counts the runtime's calls so far.
local function run(code, env)
  local start = [[rille.device("cuda")
    local ffi = require("ffi")
    ffi.cdef("long emulator_calls(const char *)")
    local emulator = ffi.load(os.getenv("RILLE_CUDA_PLUGIN"))
    local function calls(name) return tonumber(emulator.emulator_calls(name)) end
    local model = rille.models.load("tests/fixtures/models/llama")
  ]]
  env = env or {}
  env.RILLE_CUDA_CACHE = false
  return command.run({ "-e", start .. code }, { env = env })
end

describe("the back end", function()
  it("neither waits nor allocates in a warm forward and backward pass, but for one wait on the loop", function()
    local child = run([[
      local function pass() model:logprobs({ { 5, 6, 7, 8 } }):sum():backward() end
      local function counts()
        local blocking = calls("cudaStreamSynchronize") + calls("cudaEventSynchronize")
        blocking = blocking + calls("cudaMalloc") + calls("cudaFree")
        return blocking, calls("cudaLaunchHostFunc"), calls("cudaLaunchKernel")
      end
      rille.scope(pass)
      local before = { counts() }
      rille.scope(pass)
      local after = { counts() }
      print(after[1] - before[1], after[2] - before[2], after[3] - before[3] > 50)]])
    assert.equal("0\t1\ttrue\n", child.stdout, child.stderr)
  end)

  it("launches one graph for a decode step, and one kernel for its new keys", function()
    local child = run([[
      local engine = rille.rollout.new(model, nil, { use_graph_capture = true })
      local function counts(length)
        local kernels, graphs = calls("cudaLaunchKernel") + calls("cublasLtMatmul"), calls("cudaGraphLaunch")
        engine:generate({ { 5, 6 } }, { n = 2, max_new_tokens = length, ignore_eos = true })
        return calls("cudaLaunchKernel") + calls("cublasLtMatmul") - kernels, calls("cudaGraphLaunch") - graphs
      end
      counts(12)
      local prefill, whole, graphs = counts(1), counts(12)
      print(whole - prefill, graphs)]])
    assert.equal("11\t11\n", child.stdout, child.stderr)
  end)

  it("multiplies through cuBLASLt, unless it is told to use its own GEMM", function()
    local code = 'rille.no_grad(model.logprobs, model, { { 5, 6 } }) print(calls("cublasLtMatmul") > 0)'
    assert.equal("true\n", run(code, { RILLE_CUDA_GEMM = "cublaslt" }).stdout)
    assert.equal("false\n", run(code, { RILLE_CUDA_GEMM = "own" }).stdout)
  end)

  it("gives cached memory back before it says that there is none", function()
    local child = run(
      [[for megabytes = 8, 40, 8 do rille.zeros({ megabytes * 2 ^ 18 }):free() end
      print(rille.ones({ 3 }):sum():item())]],
      { RILLE_EMULATOR_MEGABYTES = "64" }
    )
    assert.equal("3\n", child.stdout, child.stderr)
  end)

  it("names the option to lower when the KV cache does not fit", function()
    local child = run(
      "rille.rollout.new(model).runner:reserve({ full = 2 ^ 30 }, { cache_tokens = 1, slot_tokens = { full = 1 } })"
    )
    assert.matches("out of memory: cannot add a tensor of %d+ MB.*lower %-%-cache%-tokens", child.stderr)
  end)

  it("samples again after its KV cache has run out of memory", function()
    local child = run([[local engine = rille.rollout.new(model, nil, { cache_tokens = 1e9, use_graph_capture = true })
      local function short()
        return table.concat(engine:generate({ { 5, 6 } }, { max_new_tokens = 4 })[1].tokens, " ")
      end
      local before, handle = short(), require("rille.tensor.handle")
      local alone, made = handle.alone, 0
      function handle.alone(shape, ...)
        made = made + 1
        return alone(made > 1 and shape[2] > 300 and { 2 ^ 40 } or shape, ...)
      end
      local many = { n = 40, max_new_tokens = 3, ignore_eos = true }
      local ok, failure = pcall(engine.generate, engine, { { 5, 6 } }, many)
      print(ok, tostring(failure):match("out of memory"), short() == before)]])
    assert.equal("false\tout of memory\ttrue\n", child.stdout, child.stderr)
  end)

  it("refuses a run that is too large for the GPU, and offers to keep the optimizer on the host", function()
    local flags = { model = machines.model(), device = "cuda", reward = false, ["max-new-tokens"] = false }
    local child = recipes.run("sft", flags, { env = { RILLE_EMULATOR_MEGABYTES = "20" } })
    assert.equal(1, child.status, child.stderr)
    assert.matches("this run needs 24 MB, with %d+ MB available on the GPU.*\n  %-%-offload ", child.stderr)
  end)

  -- Each is a call and the number of the one that fails. All but those at the very end are here.
  for call in
    ([[cudaDriverGetVersion:1 cudaGetDeviceCount:1 cudaGetDeviceProperties:1 cudaSetDevice:1
    cudaStreamCreateWithFlags:1 cudaMalloc:1 cudaMalloc:2 cudaMemsetAsync:1 cudaMallocHost:1 cudaEventCreateWithFlags:2
    cudaMemcpyAsync:1 cudaMemcpyAsync:2 cudaMemcpyAsync:3 cudaStreamSynchronize:1 cudaLaunchKernel:1
    cudaLaunchKernel:90 cudaLaunchHostFunc:1 cudaFree:1 cudaStreamBeginCapture:1 cudaStreamEndCapture:1
    cudaGraphInstantiate:1 cudaGraphDestroy:1 cudaGraphLaunch:1 cublasLtCreate:1 cublasLtMatmulDescCreate:1
    cublasLtMatmulDescSetAttribute:1 cublasLtMatrixLayoutCreate:1 cublasLtMatmulPreferenceCreate:1
    cublasLtMatmulPreferenceSetAttribute:1 cublasLtMatmulAlgoGetHeuristic:1 cublasLtMatmulAlgoConfigGetAttribute:1
    cublasLtMatmul:1 cublasLtMatmul:35 cudaMemGetInfo:1]]):gmatch("%S+")
  do
    it("stops a run with the name of a call that fails: " .. call, function()
      local env = { RILLE_EMULATOR_FAIL = call, RILLE_CUDA_GEMM = "cublaslt" }
      env.ASAN_OPTIONS = call:find("Destroy") and "detect_leaks=0" or nil -- what was not destroyed is a leak
      local child = recipes.run("grpo", { device = "cuda", steps = 1, out = files.folder() .. "/run" }, { env = env })
      assert.equal(1, child.status, child.stderr)
      assert.matches(call:match("^%w+") .. " failed: ", child.stderr, 1, true)
    end)
  end

  it("reports a failure in the rarer calls too", function()
    for call, code in pairs({
      ["cudaEventRecord:1"] = 'rille.zeros({ 2 ^ 21 }, { device = "cpu" }):to("cuda")',
      ["cudaEventSynchronize:1"] = 'rille.zeros({ 2 ^ 21 }, { device = "cpu" }):to("cuda")',
      ["cudaFuncSetAttribute:1"] = 'local q = rille.ones({ 1, 1, 1, 128 }):to("bf16") rille.ops.attention(q, q, q)',
    }) do
      assert.matches(call:match("^%w+") .. " failed: ", run(code, { RILLE_EMULATOR_FAIL = call }).stderr, 1, true)
    end
  end)
end)
