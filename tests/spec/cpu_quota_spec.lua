local command = require("support.command")
local cpu_quota = require("rille.base.cpu_quota")
local files = require("support.files")
local fs = require("rille.base.fs")

-- A machine's /proc/self/cgroup, and its files under /sys/fs/cgroup.
local function machine(groups, limits)
  local root = files.folder()
  fs.make_folder(root .. "/proc/self")
  fs.write(root .. "/proc/self/cgroup", groups)
  for name, text in pairs(limits) do
    local path = root .. "/sys/fs/cgroup/" .. name
    fs.make_folder(path:match("^(.*)/"))
    fs.write(path, text .. "\n")
  end
  return root
end

describe("the CPU quota", function()
  it("is the least on the way up under cgroup v2, in whole cores", function()
    assert.equal(3, cpu_quota(machine("0::/\n", { ["cpu.max"] = "250000 100000" })))
    local limits = { ["a/b/c/cpu.max"] = "max 100000", ["a/b/cpu.max"] = "800000 100000", ["a/cpu.max"] = "2000 1000" }
    assert.equal(2, cpu_quota(machine("0::/a/b/c\n", limits)))
    assert.equal(math.huge, cpu_quota(machine("0::/other\n", limits)))
  end)

  it("is the cpu controller's under cgroup v1", function()
    local limits = {
      ["cpu/cpu.cfs_quota_us"] = "-1",
      ["cpu/cpu.cfs_period_us"] = "100000",
      ["cpu/job/cpu.cfs_quota_us"] = "200000",
      ["cpu/job/cpu.cfs_period_us"] = "50000",
    }
    assert.equal(4, cpu_quota(machine("5:cpuset:/\n4:cpu,cpuacct:/job/step\n0::/\n", limits)))
    assert.equal(math.huge, cpu_quota(machine("5:cpuset:/job\n4:cpuacct:/job\n3:cpu:/\n", limits)))
  end)

  it("is found in a container that sees only its own group, under the host's name for it", function()
    local limits = { ["cpu/cpu.cfs_quota_us"] = "50000", ["cpu/cpu.cfs_period_us"] = "100000" }
    assert.equal(1, cpu_quota(machine("4:cpu,cpuacct:/docker/0a1b\n", limits)))
  end)

  it("is none without cgroups", function()
    assert.equal(math.huge, cpu_quota(files.folder()))
  end)

  it("limits the default number of threads", function()
    local script = "package.loaded['rille.base.cpu_quota'] = function() return 3 end "
      .. "package.loaded['rille.tensor.device'] = nil "
      .. "io.write(require('rille.tensor.device').threads())"
    assert.equal("3", command.run({ "-e", script }, { env = { OMP_NUM_THREADS = "64" } }).stdout)
  end)
end)
