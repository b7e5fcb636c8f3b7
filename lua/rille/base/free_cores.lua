--- How many of this process's cores other processes leave to it. A thread that shares a core with one of those is
--- descheduled for milliseconds at a time, while its whole team waits.
local proc = require("rille.base.proc")
local uv = require("luv")

local free_cores = {}

--- Long enough for /proc/stat, which counts hundredths of a second.
local INTERVAL_SECONDS, TICKS = 0.25, 100

---@class rille.CoreUse
---@field at number seconds
---@field cores integer that this process may use
---@field others number seconds that other processes have spent on those

--- Processes with a low priority give way by themselves, and so count only if this is one.
---@param status string of /proc/self/status
---@param stat string of /proc/stat
---@param is_nice boolean
---@return integer cores
---@return number seconds of all processes
function free_cores.parse(status, stat, is_nice)
  local is_allowed, cores, ticks = {}, 0, 0
  for first, last in (status:match("Cpus_allowed_list:([^\n]*)") or ""):gmatch("(%d+)%-?(%d*)") do
    for core = tonumber(first), tonumber(last) or tonumber(first) do
      is_allowed[core] = true
    end
  end
  for core, user, nice, system in stat:gmatch("cpu(%d+) (%d+) (%d+) (%d+)") do
    if is_allowed[tonumber(core)] then
      cores = cores + 1
      ticks = ticks + user + system + (is_nice and nice or 0)
    end
  end
  return cores, ticks / TICKS
end

---@param now number
---@return rille.CoreUse
local function measure(now)
  local is_nice = assert(uv.os_getpriority(0)) > 0
  local cores, all = free_cores.parse(proc.read("/proc/self/status"), proc.read("/proc/stat"), is_nice)
  return { at = now, cores = cores, others = all - os.clock() }
end

--- Those that were free between two measurements, but at least one; math.huge if none was taken.
---@param before rille.CoreUse
---@param after rille.CoreUse
---@return number
function free_cores.between(before, after)
  local taken = math.floor((after.others - before.others) / (after.at - before.at) + 0.6)
  return taken > 0 and math.max(1, after.cores - taken) or math.huge
end

local last, free = nil, math.huge

--- As `between`, over the last quarter of a second or more. It is cheap enough to ask for each kernel.
---@return number
function free_cores.now()
  local now = uv.hrtime() / 1e9
  if not last or now - last.at > INTERVAL_SECONDS then
    local use = measure(now)
    free = last and free_cores.between(last, use) or free
    last = use
  end
  return free
end

return free_cores
