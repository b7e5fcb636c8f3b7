--- A container may show every processor of its machine and yet allow the time of only a few. libuv reads that limit
--- only from 1.49 on.

---@param path string
---@return string text empty if there is no such file
local function read(path)
  local file = io.open(path)
  local text = file and file:read("*a")
  if file then
    file:close()
  end
  return text or ""
end

--- Where there is no limit, v2 has "max" for the quota and v1 has -1.
---@param folder string
---@return number cores
local function quota_in(folder)
  local quota, period = read(folder .. "/cpu.max"):match("^(%d+) (%d+)")
  quota = quota or read(folder .. "/cpu.cfs_quota_us"):match("^%d+")
  period = period or read(folder .. "/cpu.cfs_period_us"):match("^%d+")
  return quota and period and math.ceil(quota / period) or math.huge
end

--- The cores whose time this process may use: the least that its cgroup and those above it allow. In a container the
--- group's path may be the host's, with only the container's own group mounted; the way up then ends at that.
---@param root? string that holds proc/ and sys/
---@return number cores math.huge if there is no limit
return function(root)
  local cores = math.huge
  for controllers, path in read((root or "") .. "/proc/self/cgroup"):gmatch("%d+:([^:\n]*):([^\n]*)") do
    local is_v2 = controllers == ""
    if is_v2 or ("," .. controllers .. ","):find(",cpu,", 1, true) then
      local mount = (root or "") .. (is_v2 and "/sys/fs/cgroup" or "/sys/fs/cgroup/cpu")
      while path do
        cores = math.min(cores, quota_in(mount .. path))
        path = path:match("^(.*)/")
      end
    end
  end
  return cores
end
