-- Collectives on GPUs, real or emulated: one rank on each. What needs more GPUs than there are is left out.
local command = require("support.command")
local files = require("support.files")
local gpus = require("support.gpus")
local ranks = require("support.ranks")

local GPUS, on = gpus.count, gpus.specs(it)

local PRELUDE = [[rille.device("cuda")
  local world, ASYNC = rille.dist.world(), { async = true }
]]

local run, assert_prints, assert_fails = ranks.runner(PRELUDE), ranks.assert_prints, ranks.assert_fails

describe("the NCCL plug-in", function()
  on(1, "works with a communicator of one", function()
    assert_prints("ok\n", command.run({ "run", "tests/cuda/nccl_alone.lua" }))
  end)
end)

describe("the CPU's specs of ranks pass:", function()
  for count in pairs({ [1] = true, [2] = true, [3] = true, [GPUS] = true }) do
    on(count, "collectives", function()
      ranks.assert_passes(count, "collectives", { count, "cuda" })
    end)
  end

  for _, widths in ipairs({ { 1, 1 }, { 1, 2 }, { 1, 4 }, { 2, 1, 2 } }) do
    local count, arguments = 0, { unpack(widths) }
    for _, width in ipairs(widths) do
      count = count + width
    end
    table.insert(arguments, "cuda")
    on(count, "stages of widths " .. table.concat(widths, " "), function()
      ranks.assert_passes(count, "stages", arguments, { RILLE_DIST_CHECK = "1" })
    end)
  end
end)

describe("a rank", function()
  on(2, "takes the GPU of its local rank", function()
    local code = [[local ordinal = require("rille.tensor.gpu").place()
      local ordinals = world:all_gather(rille.tensor(ordinal))
      if world.rank == 0 then print(unpack(ordinals:totable())) end]]
    assert_prints("0\t1\n", run(2, code))
  end)

  on(2, "is refused on a host with more ranks than GPUs", function()
    local child = run(3, "world:all_reduce(rille.ones({}))", { CUDA_VISIBLE_DEVICES = "0,1" })
    assert_fails("this host has 3 ranks, but 2 GPUs; each rank needs its own", child)
  end)
end)

describe("calls on the GPU", function()
  on(3, "end although the ranks post them in different orders across groups", function()
    local code = [[
      local groups, works = { world }, {}
      for left_out = 0, 2 do table.insert(groups, world:split(world.rank == left_out and 1 or 0)) end
      for turn = 0, 39 do
        local group = groups[(turn * (2 * world.rank + 1) + world.rank) % 4 + 1]
        works[turn + 1] = { group.size, group:all_reduce(rille.ones({}), ASYNC) }
      end
      for _, work in ipairs(works) do assert(work[2]:await():item() == work[1]) end]]
    assert_prints("", run(3, code))
  end)

  on(2, "go on while their rank does not turn its loop", function()
    local code = [[
      local path = %q
      if world.rank == 0 then
        world:send(rille.full({}, 7), 1, ASYNC)
        while not io.open(path) do require("luv").sleep(5) end
      else
        print(world:recv(rille.zeros({}), 0):item())
        io.open(path, "w"):close()
      end]]
    assert_prints("7\n", run(2, code:format(files.folder() .. "/arrived")))
  end)

  on(2, "let go of their memory when they are awaited, and else when they end", function()
    local code = [[
      collectgarbage("stop")
      local x = rille.ones({ 1000 }, { dtype = "bf16" })
      local before = rille.memory("cuda").live
      rille.scope(function()
        world:reduce_scatter(x)
        world:all_reduce(x)
      end)
      assert(rille.memory("cuda").live == before)
      if world.rank == 0 then
        rille.scope(function() world:send(x * 2, 1, ASYNC) end)
        assert(rille.memory("cuda").live > before)
      end
      world:barrier()
      if world.rank == 1 then print(world:recv(x, 0):max():item()) end
      while rille.memory("cuda").live > before and world.rank == 0 do rille.async.sleep(0.01) end]]
    assert_prints("4\n", run(2, code))
  end)

  on(2, "that differ are reported, where NCCL would hang", function()
    local code = "if world.rank == 0 then world:send(rille.ones({ 2 }), 1) else world:recv(rille.ones({ 3 }), 0) end"
    local child = run(2, code)
    assert.matches("the ranks' calls differ: .*send%(f32%[2%] on cuda, to rank 1%)", child.stderr)
    assert_fails("recv(f32[3] on cuda, from rank 0)", child)
    code = 'world:all_reduce(rille.ones({}, { device = world.rank == 0 and "cpu" or "cuda" }))'
    assert_fails("and rank 1 all_reduce(f32[] on cuda, sum)", run(2, code, { RILLE_DIST_CHECK = "1" }))
  end)

  on(2, "are refused in a graph", function()
    local code = [[local Graph = require("rille.tensor.graph")
      Graph.capture(Graph.new_pool(), world.all_reduce, world, rille.ones({}))]]
    assert_fails("all_reduce cannot be recorded in a graph", run(2, code))
  end)
end)

describe("a job on GPUs ends", function()
  local WARM = "world:all_reduce(rille.ones({})):item() world:barrier() "

  on(2, "when a rank raises", function()
    local code = 'if world.rank == 1 then error("no luck") end world:all_reduce(rille.ones({})):item()'
    local child = run(2, WARM .. code)
    assert.equal(1, child.status, child.stderr)
    assert.matches("rank 1: [^\n]*no luck", child.stderr)
  end)

  on(2, "at the timeout when a rank stalls, also if the call is never awaited", function()
    local code = [[require("luv").os_setenv("RILLE_DIST_TIMEOUT", "1")
      if world.rank == 1 then rille.async.sleep(600) end
      world:all_reduce(rille.ones({}), { async = %s })]]
    for _, is_async in ipairs({ "false", "true" }) do
      local child = run(2, WARM .. code:format(is_async))
      assert_fails("all_reduce(f32[] on cuda, sum) did not end in 1 s: rank 1 is busy", child)
    end
  end)
end)
