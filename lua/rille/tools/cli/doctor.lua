--- `rille doctor`: what this build can use on this machine, and why it cannot use the rest.
local convolution = require("rille.nn.ops.convolution")
local device = require("rille.tensor.device")
local duckdb = require("rille.formats.data.duckdb")
local errors = require("rille.base.errors")
local gpu = require("rille.tensor.gpu")
local gpu_smoke = require("rille.tools.cli.gpu_smoke")
local host = require("rille.host")
local kernels = require("rille.tensor.kernels")
local mpi = require("rille.comm.mpi")
local nccl = require("rille.comm.nccl")
local uv = require("luv")

local doctor = {}

---@param label string
---@param format string
---@param ... any
local function show(label, format, ...)
  print(("%-10s%s"):format(label, format:format(...)))
  io.stdout:flush() -- so that a GPU which hangs leaves the lines before it
end

---@param name string
---@return string? path
local function find_program(name)
  for folder in (os.getenv("PATH") or ""):gmatch("[^:]+") do
    if uv.fs_access(folder .. "/" .. name, "X") then
      return folder .. "/" .. name
    end
  end
end

---@return string
local function state_of_mpi()
  local path, exists = mpi.plugin()
  local loads, cause = pcall(require("ffi").load, path)
  return loads and "available" or "missing: " .. (exists and cause or "make ranks builds its plug-in")
end

---@param arguments string[]
function doctor.run(arguments)
  if arguments[1] then
    errors.usage('doctor takes no arguments, got "%s"', arguments[1])
  end
  show("rille", "%s (%s, libuv %s)", host.version, jit.version, uv.version_string())
  show("ISA", "%s%s", device.isa(), (os.getenv("RILLE_ISA") or "") ~= "" and " (forced by RILLE_ISA)" or "")
  for _, set in ipairs(device.isas) do
    show("", "  %-12s%s", set.name, set.supported and "available" or "missing: the processor lacks it")
  end
  show("threads", "%d", device.threads())
  show("memory", "%.1f GB", uv.get_total_memory() / 1e9)
  show("devices", "cpu: available")
  if gpu.obstacle() then
    show("", "cuda: missing: %s", gpu.obstacle())
  else
    show("", "cuda: available: %s, %.1f GB", gpu.name(), gpu.bytes() / 1e9)
    show("", "  GPUs: %d, of which this process takes number %d", select(2, gpu.place()), (gpu.place()))
    for _, test in ipairs(gpu_smoke.TESTS) do
      show("", "  %s: %s", test.name, gpu_smoke.outcome(test))
    end
  end
  show("ranks", "mpi: %s", state_of_mpi())
  show("", "mpirun: %s", find_program("mpirun") or "missing: rille run -n needs it on PATH")
  show("", "nccl: %s", nccl.obstacle() and "missing: " .. nccl.obstacle() or "available: " .. nccl.version())
  local built_in = #kernels.list()
  local convolves, cause = pcall(convolution.onednn)
  show("oneDNN", "%s", convolves and "available" or "missing: " .. errors.describe(cause))
  local obstacle = duckdb.obstacle()
  show("Parquet", "%s", obstacle and "missing: " .. obstacle or "available")
  show("plug-ins", "none; rille.kernels.load adds kernels to the %d built in", built_in)
  show("busted", "%s", pcall(require, "busted.core") and "available" or "missing: install lua-busted for rille test")
end

return doctor
