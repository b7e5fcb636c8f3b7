--- A container may show every processor of its machine and yet allow the time of only a few. libuv reads that limit
--- only from 1.49 on.
local proc = require("rille.base.proc")

--- Where there is no limit, v2 has "max" for the quota and v1 has -1.
---@param folder string
---@return number cores
local function quota_in(folder)
  local quota, period = proc.read(folder .. "/cpu.max"):match("^(%d+) (%d+)")
  quota = quota or proc.read(folder .. "/cpu.cfs_quota_us"):match("^%d+")
  period = period or proc.read(folder .. "/cpu.cfs_period_us"):match("^%d+")
  return quota and period and math.ceil(quota / period) or math.huge
end

--- The cores whose time this process may use: the least that its cgroup and those above it allow.
---@param root? string that holds proc/ and sys/
---@return number cores math.huge if there is no limit
return function(root)
  local cores = math.huge
  root = root or ""
  for _, group in ipairs(proc.cgroups("cpu", root)) do
    cores = math.min(cores, quota_in(root .. group.folder))
  end
  return cores
end
