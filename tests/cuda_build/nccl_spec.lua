-- The NCCL plug-in against the real library, as far as that goes without a GPU.
local command = require("support.command")

local LIBRARIES = [[local maps = io.open("/proc/self/maps"):read("*a")
  print(maps:match("libnccl"), (maps:match("libmpi")))]]

describe("the real NCCL", function()
  it("loads with the plug-in, and is new enough", function()
    local child = command.run({ "-e", 'assert(not require("rille.comm.nccl").obstacle()) ' .. LIBRARIES })
    assert.equal("libnccl\tnil\n", child.stdout, child.stderr)
    assert.matches("nccl: available: 2%.%d+%.%d+\n", command.run({ "doctor" }).stdout)
  end)

  it("is not loaded by a single process, and nor is MPI", function()
    local child = command.run({ "-e", "rille.dist.world():all_reduce(rille.ones({})) " .. LIBRARIES })
    assert.equal("nil\tnil\n", child.stdout, child.stderr)
  end)
end)
