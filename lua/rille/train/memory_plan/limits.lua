--- How much more memory this process can get. libuv 1.44 reads only the root of cgroup v1, and knows neither of swap
--- nor of what a cgroup uses, so this reads the kernel's files.
local device = require("rille.tensor.device")
local gpu = require("rille.tensor.gpu")
local handle = require("rille.tensor.handle")
local proc = require("rille.base.proc")
local uv = require("luv")

--- Specs move `root` to a folder with files of their own.
local limits = { root = "" }

---@class rille.MemoryLimit
---@field bytes number that can still be had, counting the file cache that the kernel would drop
---@field swap number more that can be had by swapping
---@field source string for messages
---@field is_shared? boolean by all ranks of this host

--- Empty if there is no such file.
---@param path string
---@return string
local function read(path)
  return proc.read(limits.root .. path)
end

--- The number on the line that starts with this name.
---@param text string
---@param name string
---@return number?
local function field(text, name)
  return tonumber(("\n" .. text):match("\n" .. name .. "[:%s]+(%d+)") or "")
end

--- What a cgroup's limit leaves. Where it has none, the file is missing or holds "max".
---@param limit_path string
---@param usage_path string
---@return number
local function unused(limit_path, usage_path)
  return (tonumber(read(limit_path)) or math.huge) - (tonumber(read(usage_path)) or 0)
end

---@param folder string
---@param prefix string of the names in its memory.stat
---@return number
local function file_cache(folder, prefix)
  local stat = read(folder .. "/memory.stat")
  return (field(stat, prefix .. "active_file") or 0) + (field(stat, prefix .. "inactive_file") or 0)
end

--- The second limit of version 1 is on memory and swap together.
---@param folder string
---@return rille.MemoryLimit
local function cgroup_v1(folder)
  local path, cache = folder .. "/memory.limit_in_bytes", file_cache(folder, "total_")
  local bytes = unused(path, folder .. "/memory.usage_in_bytes")
  local both = unused(folder .. "/memory.memsw.limit_in_bytes", folder .. "/memory.memsw.usage_in_bytes")
  return { bytes = math.min(bytes, both) + cache, swap = both > bytes and both - bytes or 0, source = path }
end

---@param folder string
---@return rille.MemoryLimit
local function cgroup_v2(folder)
  local path = folder .. "/memory.max"
  local bytes = unused(path, folder .. "/memory.current") + file_cache(folder, "")
  return { bytes = bytes, swap = unused(folder .. "/memory.swap.max", folder .. "/memory.swap.current"), source = path }
end

--- Freed tensors' pages stay resident, and serve the next ones.
---@return number
local function reusable_bytes()
  local memory = handle.DEVICES.cpu.memory
  return math.max(0, math.min(memory.peak, memory.live + memory.cached, uv.resident_set_memory()) - memory.live)
end

--- What this process holds already, such as the data and the tokenizer.
---@return number
function limits.in_use()
  return uv.resident_set_memory() - reusable_bytes()
end

--- The tightest of the machine's memory and the cgroups' limits.
---@return rille.MemoryLimit
local function resident()
  local meminfo = read("/proc/meminfo")
  local swap = (field(meminfo, "SwapFree") or 0) * 1024
  local tightest = { bytes = (field(meminfo, "MemAvailable") or math.huge) * 1024, swap = swap }
  tightest.source = "on this machine"
  for _, group in ipairs(proc.cgroups("memory", limits.root)) do
    local limit = group.is_v2 and cgroup_v2(group.folder) or cgroup_v1(group.folder)
    limit.swap = math.max(0, math.min(swap, limit.swap))
    if limit.bytes + limit.swap < tightest.bytes + tightest.swap then
      tightest = limit
      tightest.source = ("under the container's limit (%s)"):format(limit.source)
    end
  end
  tightest.bytes = math.max(0, tightest.bytes) + reusable_bytes()
  tightest.is_shared = true
  return tightest
end

--- The limits on the host's memory, the tightest first.
---@return rille.MemoryLimit[]
function limits.host()
  local list = { resident() }
  for _, names in ipairs({ { "Max address space", "VmSize", "-v" }, { "Max data size", "VmData", "-d" } }) do
    local limit = field(read("/proc/self/limits"), names[1])
    if limit then
      local mapped = (field(read("/proc/self/status"), names[2]) or 0) * 1024
      local bytes = math.max(0, limit - mapped) + handle.DEVICES.cpu.memory.cached
      local place = bytes < list[1].bytes + list[1].swap and 1 or #list + 1
      table.insert(list, place, { bytes = bytes, swap = 0, source = "under ulimit " .. names[3] })
    end
  end
  return list
end

---@return rille.MemoryLimit
function limits.gpu()
  device.require("cuda", "--device")
  return { bytes = gpu.free_bytes() + handle.DEVICES.cuda.memory.cached, swap = 0, source = "on the GPU" }
end

return limits
