--- The devices that tensors can live on, and the CPU's ISA and thread count.
local async = require("rille.base.async")
local check = require("rille.base.check")
local cpu_quota = require("rille.base.cpu_quota")
local errors = require("rille.base.errors")
local free_cores = require("rille.base.free_cores")
local gpu = require("rille.tensor.gpu")
local launch = require("rille.base.launch")
local native = require("rille.base.native")
local ffi = require("ffi")

local C = native.declare("kernels")

local device = {}

---@alias rille.Device "cpu"|"cuda"

--- Every ISA that this build has kernels for: the reference, then the others from slowest to fastest.
---@type { name: string, supported: boolean }[]
device.isas = {}
while C.rille_isa_name(#device.isas) ~= nil do
  local index = #device.isas
  device.isas[index + 1] = { name = ffi.string(C.rille_isa_name(index)), supported = C.rille_isa_supported(index) ~= 0 }
end

---@type string?
local isa

--- The CPU ISA in use: the one that RILLE_ISA names, or else the fastest that the processor has.
---@return string
function device.isa()
  if isa then
    return isa
  end
  local usable = {}
  local forced = os.getenv("RILLE_ISA") or ""
  for _, each in ipairs(device.isas) do
    if each.supported then
      usable[#usable + 1] = each.name
      if forced == "" or forced == each.name then
        isa = each.name
      end
    end
  end
  if not isa then
    errors.raise("RILLE_ISA=%s: this processor has no such ISA; it has %s", forced, table.concat(usable, ", "))
  end
  return isa --[[@as string]]
end

--- The number of threads that CPU kernels use; sets it first if a count is given. The default is OMP_NUM_THREADS or
--- this rank's share of the processors, and no more than the CPU quota of its cgroup. Of that default, kernels leave
--- out the cores that other processes keep busy.
---@param count? integer
---@return integer
function device.threads(count)
  local shared = async._shared()
  if count ~= nil then
    shared.threads = check.integer(count, "threads: the count", 1, 1024)
    shared.has_chosen_threads = true
  elseif not shared.threads then
    shared.threads = launch.share_of_cores(C.rille_processor_count(), cpu_quota())
  end
  return shared.threads
end

--- The threads for the next kernel. No result depends on their number.
---@return integer
function device.team_size()
  local threads = device.threads()
  if threads == 1 or async._shared().has_chosen_threads then
    return threads
  end
  return math.min(threads, free_cores.now())
end

--- The device of that name, or the default one for nil. Raises unless tensors can live on it.
---@param name any
---@param what string
---@return rille.Device
function device.require(name, what)
  if name ~= nil and check.one_of(name, { "cpu", "cuda" }, what) == "cuda" and gpu.obstacle() then
    errors.raise('%s "%s" is not available: %s', what, name, gpu.obstacle())
  end
  return name or async._shared().device or "cpu"
end

--- Where new tensors and models go unless they are told otherwise; sets it first if a name is given.
---@param name? rille.Device
---@return rille.Device
function device.default(name)
  name = device.require(name, "device:")
  async._shared().device = name
  return name
end

--- Lets other tasks run until the device has done its work so far, so that the next read does not block.
---@param name rille.Device
function device.catch_up(name)
  if name == "cuda" then
    gpu.wait()
  end
end

--- The memory that is the device's alone: none for the CPU.
---@param name rille.Device
---@return number
function device.dedicated_bytes(name)
  return name == "cuda" and gpu.bytes() or 0
end

--- What decides the bits of results on a device: the CPU's ISA, or the GPU.
---@param name rille.Device
---@return string
function device.isa_of(name)
  return device.require(name, "--device") == "cuda" and gpu.name() or device.isa()
end

--- For a line such as "MODEL on ...".
---@param name rille.Device
---@return string
function device.describe(name)
  return name == "cuda" and gpu.name() or ("%s with %d threads"):format(device.isa(), device.threads())
end

return device
