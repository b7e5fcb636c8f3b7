--- What the kernel tells through /proc and /sys.
local proc = {}

--- Empty where there is no such file, as when a process has ended or a controller is off.
---@param path string
---@return string
function proc.read(path)
  local file = io.open(path)
  local text = file and file:read("*a")
  if file then
    file:close()
  end
  return text or ""
end

--- The folders of this process's cgroup for a controller, and of all above it. In a container the group's path may be
--- the host's, with only the container's own group mounted; the way up then ends at that.
---@param controller "cpu"|"memory"
---@param root string that holds proc/ and sys/
---@return { folder: string, is_v2: boolean }[] groups with folders from the root
function proc.cgroups(controller, root)
  local groups = {}
  for controllers, path in proc.read(root .. "/proc/self/cgroup"):gmatch("%d+:([^:\n]*):([^\n]*)") do
    local is_v2 = controllers == ""
    if is_v2 or ("," .. controllers .. ","):find("," .. controller .. ",", 1, true) then
      local mount = is_v2 and "/sys/fs/cgroup" or "/sys/fs/cgroup/" .. controller
      local group = path:gsub("/$", "")
      while group do
        table.insert(groups, { folder = mount .. group, is_v2 = is_v2 })
        group = group:match("^(.*)/")
      end
    end
  end
  return groups
end

return proc
