-- What only the emulator can show of the NCCL plug-in: its calls, slow kernels, planted failures, and other machines.
local command = require("support.command")
local ranks = require("support.ranks")

assert(os.getenv("RILLE_EMULATOR_GPUS"), "run this through make test-nccl-emulated")

-- In the script, `calls(name)` counts the calls so far, and `set(rank, name, value)` sets a variable on that rank.
local PRELUDE = [[local ffi = require("ffi")
  ffi.cdef("long emulator_calls(const char *)")
  local emulator, world, ASYNC = ffi.load(os.getenv("RILLE_CUDA_PLUGIN")), rille.dist.world(), { async = true }
  local function calls(name) return tonumber(emulator.emulator_calls(name)) end
  local function set(rank, name, value) if world.rank == rank then require("luv").os_setenv(name, value) end end
  local function sum(value) return world:all_reduce(rille.full({}, value, { device = "cuda" })) end
]]

local run, assert_prints, assert_fails = ranks.runner(PRELUDE), ranks.assert_prints, ranks.assert_fails

describe("the NCCL plug-in", function()
  it("makes a communicator at its first call, once for the same ranks, and finalizes it at the end", function()
    local code = [[
      require("rille.comm.mpi").at_close(function() print(calls("ncclCommDestroy"), calls("ncclCommAbort")) end)
      local twin = world:split(0)
      twin:all_reduce(rille.ones({}))
      assert(calls("ncclGetUniqueId") + calls("ncclCommInitRankConfig") == 0)
      twin:all_reduce(sum(1))
      assert(calls("ncclCommInitRankConfig") == 1)]]
    assert_prints("1\t0\n1\t0\n", run(2, code))
  end)

  -- A kernel takes far longer here than the host needs to go on. The cache hands freed memory out again at once.
  it("orders its kernels and their memory against the compute stream", function()
    local code = [[
      rille.device("cuda")
      for turn = 1, 3 do
        local x = rille.full({ 64 }, turn) * (world.rank + 1)
        local gathering = world:all_gather(x, ASYNC)
        x:free()
        local meanwhile = rille.full({ 64 }, -1)
        rille.synchronize()
        local gathered = gathering:await()
        local afterwards = rille.full({ 64 }, -2)
        assert((gathered:sum() + meanwhile:sum() + afterwards:sum()):item() == 64 * (3 * turn - 3))
      end]]
    assert_prints("", run(2, code, { RILLE_EMULATOR_NCCL_MILLISECONDS = "40", RILLE_CUDA_CACHE = false }))
  end)

  -- The emulator computes only what somebody waits for, and here that is nobody but NCCL's stream.
  it("has a kernel wait for its input", function()
    local code = [[
      local total = sum(1):mul_(3)
      world:all_reduce(total)
      rille.async.sleep(0.3)
      print(total:item())]]
    assert_prints("12\n12\n", run(2, code, { RILLE_CUDA_CACHE = false }))
  end)

  it("lets the GPU compute while a kernel runs, and the host go on past `await`", function()
    local code = [[
      local x = rille.ones({}, { device = "cuda" })
      local work = world:all_reduce(rille.ones({}, { device = "cuda" }), ASYNC)
      while calls("ncclAllReduce") == 0 do rille.async.sleep(0.005) end
      local meanwhile = (x + 1):item()
      work:await()
      world:barrier()
      error("computed " .. meanwhile)]]
    assert_fails("computed 2", run(2, code, { RILLE_EMULATOR_NCCL_MILLISECONDS = "600000", RILLE_CUDA_CACHE = false }))
  end)

  it("aborts every communicator on an asynchronous error, and lets no result be read afterwards", function()
    local code = [[
      set(1, "RILLE_EMULATOR_FAIL", "ncclKernel:2")
      local x = rille.ones({}, { device = "cuda" })
      if world.rank == 0 then
        pcall(function() world:recv(x, 1) sum(1):item() end)
        rille.async.sleep(600)
      end
      world:send(x, 0)
      local _, first = pcall(function() return sum(1):item() end)
      while calls("ncclCommAbort") < 2 do rille.async.sleep(0.005) end
      for _, message in ipairs({ first, select(2, pcall(x.item, x)), (select(2, pcall(sum, 1))) }) do
        print(tostring(message):match("all_reduce.*network"))
      end]]
    local text = "all_reduce(f32[] on cuda, sum) failed in NCCL: system error: a planted failure of the network"
    local child = run(2, code, { RILLE_CUDA_CACHE = false })
    assert.equal((text .. "\n"):rep(3), child.stdout, child.stderr)
    assert_fails(text, child)
  end)

  it("aborts a kernel that is stuck, although the host is blocked in a read", function()
    local code = [[
      set(world.rank, "RILLE_DIST_TIMEOUT", "3")
      sum(1):item()]]
    local child = run(2, code, { RILLE_EMULATOR_NCCL_MILLISECONDS = "600000" })
    assert_fails("all_reduce(f32[] on cuda, sum) did not end in 3 s, although all its ranks had started it", child)
  end)

  for call, text in pairs({
    ncclGetUniqueId = "ncclGetUniqueId failed in NCCL",
    ncclCommInitRankConfig = "ncclCommInitRankConfig failed in NCCL",
    ncclRecv = "all_to_all(f32[2] on cuda) failed in NCCL",
    cudaStreamWaitEvent = "cudaStreamWaitEvent failed",
    cudaEventQuery = "cudaEventQuery failed",
  }) do
    it("ends the job with the name of a call that fails: " .. call, function()
      local code = 'world:all_to_all(rille.ones({ 2 }, { device = "cuda" })):totable()'
      assert_fails(text, run(2, code, { RILLE_EMULATOR_FAIL = call .. ":1" }))
    end)
  end

  it("reports a failure to finalize, which spoils no finished work", function()
    local child = run(2, "print(sum(1):item())", { RILLE_EMULATOR_FAIL = "ncclCommFinalize:1" })
    assert.same({ 0, "2\n2\n" }, { child.status, child.stdout })
    assert.matches("while closing: ncclCommFinalize failed in NCCL", child.stderr)
  end)

  it("closes with a host that is destroyed without a farewell", function()
    local code = [[
      require("rille.comm.mpi").at_close(function() print(calls("ncclCommDestroy")) end)
      assert(sum(1):item() == 2)
      require("rille.base.launch").is_rank = function() return false end]]
    assert_prints("1\n1\n", run(2, code))
  end)

  it("refuses an old NCCL, as doctor shows", function()
    assert.matches("nccl: available: 2%.%d+%.%d+\n", command.run({ "doctor" }).stdout)
    local env, text =
      { RILLE_EMULATOR_NCCL_VERSION = "22501" }, "its version is 2.25.1, and Rille needs 2.26.0 or later"
    assert.matches("nccl: missing: " .. text, command.run({ "doctor" }, { env = env }).stdout, 1, true)
    assert_fails("go between ranks through NCCL, but " .. text, run(2, "sum(1)", env))
  end)
end)

describe("a rank's GPU", function()
  local function doctor(env)
    return command.run({ "doctor" }, { env = env }).stdout
  end

  it("is that of its local rank under Open MPI and under Slurm, among those that it sees", function()
    local open_mpi = { OMPI_COMM_WORLD_SIZE = "8", OMPI_COMM_WORLD_LOCAL_RANK = "3", OMPI_COMM_WORLD_LOCAL_SIZE = "4" }
    assert.matches("GPUs: 5, of which this process takes number 3", doctor(open_mpi))
    local slurm = { SLURM_STEP_NUM_TASKS = "4", SLURM_LOCALID = "1", SLURM_STEP_TASKS_PER_NODE = "2(x2)" }
    slurm.CUDA_VISIBLE_DEVICES = "2,4"
    assert.matches("GPUs: 2, of which this process takes number 1", doctor(slurm))
    slurm.SLURM_STEP_TASKS_PER_NODE = "4"
    assert.matches("cuda: missing: this host has 4 ranks, but 2 GPUs; each rank needs its own", doctor(slurm))
  end)

  it("is the only one that its launcher shows it, unless that is another rank's too", function()
    assert_prints(
      "2\n2\n",
      run(2, 'set(world.rank, "CUDA_VISIBLE_DEVICES", tostring(4 - world.rank)) print(sum(1):item())')
    )
    assert_fails("ranks 0 and 1 have the same GPU", run(2, "sum(1)", { CUDA_VISIBLE_DEVICES = "3" }))
  end)
end)
