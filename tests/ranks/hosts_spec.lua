-- Ranks on two hosts, over TCP.
local files = require("support.files")
local hosts = require("support.hosts")
local ranks = require("support.ranks")

hosts.describe("across two hosts", function(pair)
  local function run(ranks_on_each, code)
    return pair:start(ranks_on_each, { files.write("script.lua", "local world = rille.dist.world()\n" .. code) }).wait()
  end

  it("each rank knows its place on its host", function()
    local code = [[
      local launch = require("rille.base.launch")
      print(world.rank, require("luv").os_gethostname(), launch.local_rank(), launch.local_size())]]
    local lines = { run(2, code).stdout:gsub("\t", " "):match("^(.-)\n(.-)\n(.-)\n(.-)\n$") }
    table.sort(lines)
    assert.same({ "0 rille-host1 0 2", "1 rille-host1 1 2", "2 rille-host2 0 2", "3 rille-host2 1 2" }, lines)
  end)

  it("collectives give the values worked by hand, and so do those of subgroups", function()
    ranks.assert_prints(("ok\n"):rep(4), pair:start(2, { "tests/ranks/collectives.lua", "4" }).wait())
  end)

  it("each piece of a long tensor gets to its place", function()
    ranks.assert_prints("ok\nok\n", pair:start(1, { "tests/ranks/long_tensors.lua" }).wait())
  end)

  it("an all-reduce of two ranks sends the tensor's bytes once each way", function()
    local before = pair:bytes_sent()
    assert.equal(0, run(1, "world:all_reduce(rille.ones({ 1e7 }))").status)
    for i, sent in ipairs(pair:bytes_sent()) do
      assert.near(4.4e7, sent - before[i], 0.4e7) -- with TCP's headers
    end
  end)

  it("a rank that fails on the other host is named", function()
    local child = run(1, 'if world.rank == 1 then require("rille.base.errors").usage("no luck") end world:barrier()')
    assert.same({ 2, "rille: rank 1: no luck\n" }, { child.status, child.stderr })
  end)

  it("a rank that stalls there is named", function()
    local code = [[
      world:barrier() require("luv").os_setenv("RILLE_DIST_TIMEOUT", "1")
      while world.rank == 1 do end
      world:barrier()]]
    ranks.assert_fails("barrier() did not end in 1 s: rank 1 is busy outside any collective", run(1, code))
  end)
end)
