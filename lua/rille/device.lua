--- The devices that tensors can live on, and the CPU's kernel set and thread count.
local check = require("rille.check")
local errors = require("rille.errors")
local native = require("rille.native")
local ffi = require("ffi")

local C = native.declare("kernels")

local device = {}

--- Why each device that Rille knows of cannot be used.
---@type table<string, string>
device.MISSING = { cuda = "this version of Rille has no CUDA back end" }

--- Every kernel set in this build: the reference, then the ISAs from slowest to fastest.
---@type { name: string, supported: boolean }[]
device.sets = {}
while C.rille_kernel_set_name(#device.sets) ~= nil do
  local index = #device.sets
  device.sets[index + 1] =
    { name = ffi.string(C.rille_kernel_set_name(index)), supported = C.rille_kernel_set_supported(index) ~= 0 }
end

---@type string?, integer?
local isa, threads

--- The CPU kernel set in use: the one that RILLE_ISA names, or else the fastest that the processor has.
---@return string
function device.isa()
  if isa then
    return isa
  end
  local usable, forced = {}, os.getenv("RILLE_ISA") or ""
  for _, set in ipairs(device.sets) do
    if set.supported then
      usable[#usable + 1] = set.name
      isa = (forced == "" or forced == set.name) and set.name or isa
    end
  end
  if not isa then
    errors.raise("RILLE_ISA=%s: this processor has no such kernel set; it has %s", forced, table.concat(usable, ", "))
  end
  return isa --[[@as string]]
end

--- A container may show every processor of its machine and yet allow the time of only a few.
---@return number
local function container_quota()
  local file = io.open("/sys/fs/cgroup/cpu.max")
  local quota, period = (file and file:read("*l") or ""):match("^(%d+) (%d+)")
  if file then
    file:close()
  end
  return quota and math.ceil(quota / period) or math.huge
end

--- The number of threads that CPU kernels use; sets it first if a count is given.
---@param count? integer
---@return integer
function device.threads(count)
  if count ~= nil then
    threads = check.integer(count, "threads: the count", 1, 1024)
  end
  threads = threads or math.min(C.rille_processor_count(), container_quota())
  return threads
end

--- Raises unless tensors can live on the device; nil means the CPU.
---@param name any
---@param what string
function device.require(name, what)
  if name ~= nil and name ~= "cpu" then
    check.one_of(name, { "cpu", "cuda" }, what)
    errors.raise('%s "%s" is not available: %s', what, name, device.MISSING[name])
  end
end

return device
