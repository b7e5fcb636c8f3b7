--- Collectives on the GPU's tensors. The plug-in loads on first use; host/comm/nccl/order.c says how it works.
local async = require("rille.base.async")
local dtypes = require("rille.tensor.dtypes")
local errors = require("rille.base.errors")
local ffi = require("ffi")
local gpu = require("rille.tensor.gpu")
local handle = require("rille.tensor.handle")
local mpi = require("rille.comm.mpi")
local native = require("rille.base.native")
local uv = require("luv")

local C = native.declare("nccl")

---@class rille.Nccl
---@field mpi_group? integer of all ranks, for the plug-in's own messages
local nccl = {}

---@type any, any
local library, job
--- By their members, so that groups of the same ranks share one, and its memory on the GPU.
---@type table<string, any>
local communicators = {}
--- How many calls were made so far, by group and direction.
---@type table<string, integer>
local serials = {}
--- Requests that the plug-in may still touch, with the tensors whose memory must serve nobody else yet.
---@type table<ffi.cdata*, rille.Tensor[]>
local under_way = {}

---@param code integer
---@return string
local function version_text(code)
  return ("%d.%d.%d"):format(math.floor(code / 10000), math.floor(code / 100) % 100, code % 100)
end

--- Beside the CUDA plug-in.
---@return string
function nccl.plugin_path()
  return gpu.plugin_path():gsub("[^/]*$", "") .. "librille_nccl.so"
end

--- Why NCCL cannot be used, or nil once the plug-in is loaded.
---@return string?
function nccl.obstacle()
  if library then
    return nil
  end
  local path = nccl.plugin_path()
  if not uv.fs_stat(path) then
    return ("there is no %s; make builds it where it finds nvcc and nccl.h"):format(path)
  end
  local is_loaded, loaded = pcall(ffi.load, path)
  if not is_loaded then
    return "its plug-in does not load: " .. loaded
  end
  local found, needed = loaded.rille_nccl_version(), loaded.rille_nccl_oldest_version()
  if found < needed then
    return ("its version is %s, and Rille needs %s or later"):format(version_text(found), version_text(needed))
  end
  library = loaded
end

---@return string
function nccl.version()
  return version_text(library.rille_nccl_version())
end

local function raise_failure()
  local failure = library.rille_nccl_failure(job)
  if failure ~= nil then
    errors.raise("%s", ffi.string(failure))
  end
end

---@param request any
local function free_tensors(request)
  handle.free_all(under_way[request])
  under_way[request] = {}
end

local function release_done()
  for request in pairs(under_way) do
    if library.rille_nccl_state_of(job, request) == C.RILLE_NCCL_DONE then
      free_tensors(request)
      library.rille_nccl_release(job, request)
      under_way[request] = nil
    end
  end
end

--- Lets other tasks run until the request has come that far.
---@param request any
---@param state integer
local function wait_until(request, state)
  mpi.wait_until(function()
    return library.rille_nccl_failure(job) ~= nil or library.rille_nccl_state_of(job, request) >= state
  end, ffi.string(request.what))
  raise_failure()
end

local function wait_for_all()
  while next(under_way) do
    wait_until(next(under_way), C.RILLE_NCCL_DONE)
    release_done()
  end
  raise_failure()
end

---@param in_good_order boolean
local function close(in_good_order)
  if not in_good_order then
    library.rille_nccl_fail(job, "this rank has failed")
  end
  library.rille_nccl_close(job)
  if in_good_order then
    raise_failure()
    release_done()
    library.rille_nccl_free(job)
  end
end

local function open()
  -- Without it NCCL promises nothing for communicators that run at the same time, whatever their order.
  uv.os_setenv("NCCL_LAUNCH_ORDER_IMPLICIT", os.getenv("NCCL_LAUNCH_ORDER_IMPLICIT") or "1")
  if nccl.obstacle() then
    errors.raise("tensors on cuda go between ranks through NCCL, but %s", nccl.obstacle())
  end
  local mpi_library, mpi_job = mpi.native()
  local opened = library.rille_nccl_open(ffi.new("rille_nccl_settings", {
    mpi = mpi_job,
    mpi_start = mpi_library.rille_mpi_start,
    mpi_is_done = mpi_library.rille_mpi_is_done,
    mpi_group = nccl.mpi_group,
    rank = mpi.rank,
    device = C.rille_gpu_ordinal(native.host),
    stream = C.rille_gpu_stream(native.host),
    timeout = mpi.timeout(),
    wake = C.rille_host_wake,
    spoil = C.rille_gpu_spoil,
    host = native.host,
  }))
  if opened == nil then
    errors.raise("out of memory: cannot start NCCL")
  end
  job = opened
  -- The plug-in wakes the loop when a call ends, so the tensors of one that nobody awaits go then.
  local after_waking = assert(uv.new_check())
  after_waking:start(release_done)
  after_waking:unref()
  mpi.at_finish(wait_for_all)
  mpi.at_close(function(in_good_order)
    if not after_waking:is_closing() then
      after_waking:close()
    end
    close(in_good_order)
  end)
end

---@param members integer[] ranks of the job
---@return any
local function communicator_of(members)
  local key = table.concat(members, " ")
  if not communicators[key] then
    local made = library.rille_nccl_add_communicator(job, ffi.new("int[?]", #members, members), #members)
    raise_failure()
    communicators[key] = made
  end
  return communicators[key]
end

--- A message has a communicator of its two ranks, since the group's others may never come to make one; and one for
--- each direction, so that a rank can send while it receives.
---@param group rille.ProcessGroup
---@param call rille.Collective
---@return table fields of a rille_nccl_request
local function describe(group, call)
  local members, kind = group._members, call.name
  local root = call.peer or 0
  local sender, receiver = 0, 0
  if kind == "send" or kind == "recv" then
    sender = kind == "send" and group.rank or root
    receiver = kind == "send" and root or group.rank
    members = { members[sender + 1], members[receiver + 1] }
    kind, root = "send", 0
  end
  local sequence = ("%d %d %d"):format(group._identity, sender, receiver)
  serials[sequence] = (serials[sequence] or 0) + 1
  return {
    name = { group = group._identity, sender = sender, receiver = receiver, serial = serials[sequence] },
    signature = {
      count = call.count,
      kind = "RILLE_MPI_" .. kind:upper(),
      dtype = dtypes.INFO[(call.from or call.to)._dtype].code,
      reduction = "RILLE_MPI_" .. (call.reduction or "sum"):upper(),
      root = root,
    },
    communicator = communicator_of(members),
  }
end

--- Posts a call, which runs after the GPU's work so far, once all its ranks have posted it.
---@param group rille.ProcessGroup
---@param call rille.Collective
---@return any request
function nccl.start(group, call)
  if async.state().graph then
    errors.raise("%s cannot be recorded in a graph", call.name)
  elseif not job then
    open()
  end
  release_done()
  raise_failure()
  local request = ffi.new("rille_nccl_request", describe(group, call)) ---@type any
  local held = {}
  ffi.copy(request.what, call.what:sub(1, ffi.sizeof(request.what) - 1))
  for _, side in ipairs({ "from", "to" }) do
    if call[side] then
      request[side] = handle.address(call[side])
      held[#held + 1] = handle.view(call[side]):keep()
    end
  end
  under_way[request] = held
  library.rille_nccl_start(job, request)
  raise_failure()
  return request
end

--- Lets other tasks run until the call is on the GPU, and puts all later work there after it. Whoever gets its tensors'
--- memory next is such work, so that is free at once.
---@param request any
function nccl.wait(request)
  wait_until(request, C.RILLE_NCCL_LAUNCHED)
  if under_way[request] then
    library.rille_nccl_follow(job, request)
    raise_failure()
    free_tensors(request)
  end
end

return nccl
