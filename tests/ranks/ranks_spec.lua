-- Real processes under mpirun, over shared memory.
local command = require("support.command")
local files = require("support.files")
local ranks = require("support.ranks")
local refuses = require("support.refuses")
local rille = require("rille")

local run = ranks.runner("local world = rille.dist.world()\n")
local assert_fails, assert_passes, assert_prints = ranks.assert_fails, ranks.assert_passes, ranks.assert_prints

describe("collectives", function()
  for _, count in ipairs({ 1, 2, 3, 5 }) do
    it(("give the values worked by hand on %d ranks, and in subgroups"):format(count), function()
      assert_passes(count, "collectives", { count })
    end)
  end

  for _, count in ipairs({ 2, 3 }) do
    it(("put each piece of a long tensor in its place on %d ranks"):format(count), function()
      assert_passes(count, "long_tensors", {})
    end)
  end

  it("let go of their tensors once they have been awaited, however many were under way", function()
    local child = run(
      2,
      [[
      collectgarbage("stop") -- a tensor that a cycle has found dead is freed only when the cycle ends
      local before = rille.memory().live
      rille.scope(function()
        local works = {}
        for i = 1, 500 do works[i] = world:reduce_scatter(rille.full({ 2, 1000 }, i), { async = true }) end
        for i = 500, 1, -1 do assert(works[i]:await():mean():item() == 2 * i) end
      end)
      print(rille.memory().live - before)]]
    )
    assert.same({ "0\n0\n", "" }, { child.stdout, child.stderr })
  end)

  it("let other tasks run while they wait", function()
    local child = run(
      2,
      [[
      if world.rank == 1 then world:recv(rille.zeros({}), 0) return world:barrier() end
      rille.async.spawn(function() rille.async.sleep(0.05) world:send(rille.ones({}), 1) end)
      world:barrier()]]
    )
    assert.same({ 0, "" }, { child.status, child.stderr })
  end)

  it("carry a data file's row, with the order of its columns", function()
    local code = [[
      local row = rille.data.load(%q):get(world.rank + 1)
      local all = require("rille.comm.messages").gather(world, row)
      if world.rank == 0 then print(table.concat(rille.json.keys(all[2]), " "), all[2].z) end]]
    assert.equal("z a\t3\n", run(2, code:format(files.write("rows.csv", "z,a\n1,2\n3,4\n"))).stdout)
  end)

  it("give every rank the same bits of a sum, in every run", function()
    local code = [[
      local sum = world:all_reduce(rille.randn({ 100003 }, { seed = world.rank }))
      local all = world:all_gather(sum:unsqueeze(1))
      if world.rank == 0 then print(all:ne(sum):sum():item(), ("%a"):format(sum:square():sum():item())) end]]
    local first = run(3, code).stdout
    assert.matches("^0\t0x", first)
    assert.equal(first, run(3, code).stdout)
  end)

  it("refuse bad arguments before they send anything", function()
    local world, x = rille.dist.world(), rille.ones({ 3 })
    refuses("all_reduce: the reduction must be one of sum, max, min", world.all_reduce, world, x, "mean")
    refuses("all_reduce: bool cannot hold a sum", world.all_reduce, world, x:to("bool"))
    refuses("cannot be a broadcast view", world.all_reduce, world, x:expand({ 2, 3 }))
    refuses("broadcast: the root must be an integer from 0 to 0", world.broadcast, world, x, 1)
    refuses("all_gather: the tensor must be a tensor, got 3", world.all_gather, world, 3)
    refuses("send: rank 0 is this one", world.send, world, x, 0)
    refuses('unknown option "asnc"', world.barrier, world, { asnc = true })
    assert_fails("dimension 1 of f32[3] does not divide among 2 ranks", run(2, "world:all_to_all(rille.ones({ 3 }))"))
  end)

  it("report a message of the wrong size", function()
    local code = "if world.rank == 0 then world:send(rille.ones({ %d }), 1) else world:recv(rille.ones({ 3 }), 0) end"
    assert_fails("rank 1: ", run(2, code:format(2)))
    assert_fails("recv(f32[3], from rank 0) failed: the message is shorter than the tensor", run(2, code:format(2)))
    assert_fails("recv(f32[3], from rank 0) failed: MPI_ERR_TRUNCATE", run(2, code:format(4)))
    -- These differ only after a whole piece.
    code = code:gsub("{ 3 }", "{ %%d }")
    assert_fails("the message is shorter than the tensor", run(2, code:format(2 ^ 20, 2 ^ 20 + 1)))
    assert_fails("MPI_ERR_TRUNCATE", run(2, code:format(2 ^ 20 + 1, 2 ^ 20)))
  end)

  it("that differ are reported with RILLE_DIST_CHECK", function()
    local child = run(2, "world:all_reduce(rille.ones({ 2 + world.rank }))", { RILLE_DIST_CHECK = "1" })
    assert_fails("rank 0 calls all_reduce(f32[2], sum), and rank 1 all_reduce(f32[3], sum)", child)
    assert_passes(3, "collectives", { 3 }, { RILLE_DIST_CHECK = "1" })
  end)

  it("are not checked, and so return at once with async, while RILLE_DIST_CHECK is 0 or empty", function()
    local code = [[
      if world.rank == 1 then world:recv(rille.zeros({}), 0) return world:barrier() end
      local work = world:barrier({ async = true })
      world:send(rille.ones({}), 1)
      work:await()]]
    for _, value in ipairs({ "0", "" }) do
      assert_prints("", run(2, code, { RILLE_DIST_CHECK = value }))
    end
  end)
end)

describe("pipeline stages", function()
  for widths, count in pairs({ [{ 1, 4 }] = 5, [{ 2, 1, 2 }] = 5, [{ 1, 1 }] = 2 }) do
    it("of widths " .. table.concat(widths, " ") .. " pass tensors round their ring, both ways", function()
      assert_passes(count, "stages", widths, { RILLE_DIST_CHECK = "1" })
    end)
  end

  it("are refused, with the numbers, if they do not fit the ranks", function()
    refuses("the widths 1, 4 add up to 5, but there are 1 ranks", rille.dist.stages, { 1, 4 })
    refuses("a pipeline needs at least two stages, got 1", rille.dist.stages, { 1 })
    refuses("stages: width 2 must be an integer", rille.dist.stages, { 1, 0 })
  end)
end)

describe("the launcher", function()
  it("shares the cores out", function()
    local child = run(2, "print(rille.threads())", { OMP_NUM_THREADS = false })
    local alone = command.run({ "-e", "print(rille.threads())" }, { env = { OMP_NUM_THREADS = false } })
    assert.equal((math.max(1, math.floor(tonumber(alone.stdout) / 2)) .. "\n"):rep(2), child.stdout)
  end)

  it("leaves a rank its own cores if it is bound to them, and shares out those that ranks have in common", function()
    local function share(allowed, quota, env)
      env.OMP_NUM_THREADS = env.OMP_NUM_THREADS or false
      local code = 'require("luv").cpu_info = function() return { ("."):rep(64):byte(1, -1) } end '
        .. ('require("rille.base.launch").cores_of_mpirun = function() return %d end '):format(env.CORES or allowed)
        .. ('print(require("rille.base.launch").share_of_cores(%d, %s))'):format(allowed, quota or "math.huge")
      return tonumber(command.run({ "-e", code }, { env = env }).stdout)
    end
    local function mpirun(env)
      env.OMPI_COMM_WORLD_SIZE, env.OMPI_COMM_WORLD_LOCAL_SIZE = "16", "8"
      return env
    end
    assert.equal(8, share(64, nil, mpirun({})))
    assert.equal(2, share(64, 16, mpirun({})))
    assert.equal(1, share(4, nil, mpirun({})))
    assert.equal(5, share(5, nil, mpirun({ OMP_NUM_THREADS = "5" })))
    assert.equal(4, share(4, nil, mpirun({ OMPI_MCA_orte_bound_at_launch = "1" })))
    assert.equal(8, share(32, nil, mpirun({ OMPI_MCA_orte_bound_at_launch = "1" })))
    assert.equal(4, share(4, nil, mpirun({ CORES = 64 })))
    assert.equal(8, share(32, nil, mpirun({ CORES = 64 })))
    local slurm = { SLURM_STEP_NUM_TASKS = "4", SLURM_STEP_TASKS_PER_NODE = "4", SLURM_CPUS_ON_NODE = "12" }
    assert.same({ 3, 3 }, { share(3, nil, slurm), share(12, nil, slurm) })
  end)

  it("tells a rank that is bound, behind a wrapper script, how many cores mpirun has", function()
    local code = 'print(require("rille.base.launch").cores_of_mpirun())'
    local plain = { OMP_NUM_THREADS = false }
    local cores = command.run({}, { program = "nproc", env = plain }).stdout
    local words = { "--allow-run-as-root", "--oversubscribe", "-n", "1", "--bind-to", "hwthread", "sh", "-c" }
    table.move({ 'nproc; "$@"; true', "sh", require("luv").exepath(), "-e", code }, 1, 5, #words + 1, words)
    assert.equal("1\n" .. cores, command.run(words, { program = "mpirun", env = plain }).stdout)
  end)

  it("does not make ranks of the programs that a rank starts", function()
    local code = [[
      local child = rille.async.exec({ require("luv").exepath(), "-e", "print(rille.dist.world().size) error()" })
      io.write(child.status, " ", child.stdout)]]
    local child = run(2, code)
    assert.same({ 0, "1 1\n1 1\n" }, { child.status, child.stdout })
  end)

  it("says what is missing: mpirun, or srun's --mpi", function()
    assert_fails("cannot start mpirun; on Debian", run(2, "", { PATH = files.folder() }))
    local child = command.run({ "-e", "rille.dist.world()" }, { env = { SLURM_STEP_NUM_TASKS = "2" } })
    assert.equal(2, child.status)
    assert.matches("with srun, add --mpi=pmix", child.stderr, 1, true)
  end)

  it("tells each rank its place on its host", function()
    local code = 'local launch = require("rille.base.launch") print(launch.local_rank(), launch.local_size())'
    local function place(env)
      return command.run({ "-e", code }, { env = env }).stdout
    end
    assert.equal("0\t1\n", place({ SLURM_LOCALID = "3" }))
    assert.equal("1\t2\n", place({ PMI_SIZE = "4", MPI_LOCALRANKID = "1", MPI_LOCALNRANKS = "2" }))
    local slurm = { SLURM_STEP_NUM_TASKS = "31", SLURM_STEP_TASKS_PER_NODE = "12(x2),3,2(x2)", SLURM_LOCALID = "1" }
    for node, tasks in ipairs({ 12, 12, 3, 2, 2 }) do
      slurm.SLURM_NODEID = tostring(node - 1)
      assert.equal(("1\t%d\n"):format(tasks), place(slurm))
    end
    local printed = run(2, code).stdout
    assert.is_true(printed == "0\t2\n1\t2\n" or printed == "1\t2\n0\t2\n", printed)
  end)

  it("is not needed by a single process, which loads no MPI", function()
    local code = 'rille.dist.world():barrier() io.write(io.open("/proc/self/maps"):read("*a"))'
    local child = command.run({ "-e", code })
    assert.equal(0, child.status)
    assert.is_nil(child.stdout:find("libmpi", 1, true))
  end)

  it("refuses a bad count, torchrun, and lone copies of a recipe that has no layout", function()
    assert.matches("%-n must be an integer from 1", command.run({ "run", "-n", "two", "grpo" }).stderr)
    local torchrun = { env = { RANK = "0", WORLD_SIZE = "2" } }
    for _, arguments in ipairs({ { "-e", "rille.dist.world()" }, { "run", "ppo_control" } }) do
      local child = command.run(arguments, torchrun)
      assert.equal(2, child.status)
      assert.matches("as by torchrun", child.stderr)
    end
    local copies = ranks.start(2, { "ppo_control", "--out", files.folder() .. "/run" }).wait()
    local refusal = "rille: ppo_control runs on one rank only, since it lacks rille.dist.OPTIONS, "
      .. "and these 2 would be lone copies\n"
    assert.same({ 2, refusal }, { copies.status, copies.stderr })
  end)
end)
