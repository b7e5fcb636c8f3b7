--- The GPU: its plug-in, which loads on first use, and waiting for its work.
local async = require("rille.base.async")
local errors = require("rille.base.errors")
local ffi = require("ffi")
local launch = require("rille.base.launch")
local native = require("rille.base.native")
local terminal = require("rille.base.terminal")
local uv = require("luv")
local watch = require("rille.base.async.watch")

local C = native.declare("gpu")

local gpu = { is_open = false }

local PLUGIN = "librille_cuda.so"

---@type string?
local obstacle

---@return string
function gpu.plugin_path()
  local chosen = os.getenv("RILLE_CUDA_PLUGIN") or ""
  return chosen == "" and native.plugin_path(PLUGIN) or chosen:find("/") and chosen or "./" .. chosen
end

---@return string?
local function open()
  local path = gpu.plugin_path()
  if not uv.fs_stat(path) then
    return ("there is no %s; make builds it where it finds nvcc"):format(path)
  elseif C.rille_gpu_open(native.host, path, launch.local_rank(), launch.local_size()) ~= 0 then
    return ffi.string(C.rille_host_error(native.host))
  end
end

--- Why the GPU cannot be used, or nil once it is open.
---@return string?
function gpu.obstacle()
  if not (gpu.is_open or obstacle) then
    obstacle = open()
    gpu.is_open = obstacle == nil
  end
  return obstacle
end

--- Its model, and whatever else decides the bits of a result.
---@return string
function gpu.name()
  return ffi.string(C.rille_gpu_name(native.host))
end

--- The number of this process's GPU, from 0, and how many it sees.
---@return integer ordinal
---@return integer count
function gpu.place()
  return C.rille_gpu_ordinal(native.host), C.rille_gpu_count(native.host)
end

---@return number
function gpu.bytes()
  return C.rille_gpu_bytes(native.host)
end

--- What no process has allocated.
---@return number
function gpu.free_bytes()
  return native.check(C.rille_gpu_free_bytes(native.host))
end

--- How many products cuBLASLt should have taken so far, and left to our own GEMM.
---@return number
function gpu.declined_products()
  return C.rille_gpu_declined_products(native.host)
end

---@param slot integer of a built-in kernel
---@return any
function gpu.body(slot)
  return C.rille_gpu_body(native.host, slot)
end

--- Makes kernels' tallies hold the GPU's time, at the price of waiting for each.
function gpu.time_kernels()
  C.rille_gpu_time_kernels(native.host)
end

--- Shows what the back end has to say, such as that it has changed its GEMM.
function gpu.show_notes()
  local notes = C.rille_gpu_notes(native.host)
  if notes[0] ~= 0 then
    local text = ffi.string(notes)
    notes[0] = 0
    for line in text:gmatch("[^\n]+") do
      terminal.say("note: %s", line)
    end
  end
end

--- Blocks until the work so far is done, and raises what went wrong in it. Does nothing where no GPU is in use.
function gpu.block()
  if gpu.is_open then
    gpu.show_notes()
    native.check(C.rille_gpu_synchronize(native.host))
  end
end

---@param mark any
local function wait_for(mark)
  gpu.show_notes()
  local failure = watch(function()
    local status = C.rille_gpu_has_reached(native.host, mark)
    if status ~= 0 then
      return status < 0 and ffi.string(C.rille_host_error(native.host))
    end
  end)
  if failure then
    errors.raise("%s", failure)
  end
end

--- Lets other tasks run until the work so far is done. Does nothing where no GPU is in use, or in a recording.
function gpu.wait()
  if gpu.is_open and not async.state().graph then
    wait_for(native.check(C.rille_gpu_mark(native.host, nil, nil, 0)))
  end
end

--- Buffers that another thread is still to fill. One stays here if its task is cancelled meanwhile.
local awaited = {} -- luacheck: ignore 241

--- As `wait`, and then gives these bytes of the GPU's memory, or raises what went wrong in the work so far.
---@param address any
---@param bytes integer
---@return string
function gpu.fetch(address, bytes)
  local buffer = ffi.new("uint8_t[?]", bytes)
  awaited[buffer] = true
  wait_for(native.check(C.rille_gpu_mark(native.host, buffer, address, bytes)))
  awaited[buffer] = nil
  native.check(C.rille_gpu_check(native.host))
  return ffi.string(buffer, bytes)
end

return gpu
