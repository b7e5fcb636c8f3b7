-- Drives the NCCL plug-in with a communicator of one rank, and prints "ok". No script does that, but it lets a host
-- with a single GPU check the plug-in against the real library.
local ffi = require("ffi")
local gpu = require("rille.tensor.gpu")
local handle = require("rille.tensor.handle")
local native = require("rille.base.native")
local nccl = require("rille.comm.nccl")
local rille = require("rille")

rille.device("cuda")
assert(not nccl.obstacle(), nccl.obstacle())

local C, library = native.C, ffi.load(nccl.plugin_path())
local job = library.rille_nccl_open(ffi.new("rille_nccl_settings", {
  device = gpu.place(),
  stream = C.rille_gpu_stream(native.host),
  timeout = 60,
  wake = C.rille_host_wake,
  spoil = C.rille_gpu_spoil,
  host = native.host,
}))

local function assert_well()
  local failure = library.rille_nccl_failure(job)
  assert(failure == nil, failure ~= nil and ffi.string(failure))
end

local function wait_until(request, state)
  while library.rille_nccl_state_of(job, request) < state do
    assert_well()
    rille.async.sleep(0.001)
  end
end

local communicator = library.rille_nccl_add_communicator(job, ffi.new("int[1]"), 1)
assert_well()
for serial, kind in ipairs({ "ALL_GATHER", "REDUCE_SCATTER", "ALL_TO_ALL", "ALL_REDUCE", "BROADCAST" }) do
  local from = rille.randn({ 1000 })
  local to = serial <= 3 and rille.zeros({ 1000 }) or from:clone()
  local request = ffi.new("rille_nccl_request", {
    name = { serial = serial },
    signature = { count = 1000, kind = "RILLE_MPI_" .. kind, dtype = "RILLE_F32" },
    communicator = communicator,
    from = handle.address(from),
    to = handle.address(to),
    what = kind,
  })
  library.rille_nccl_start(job, request)
  wait_until(request, C.RILLE_NCCL_LAUNCHED)
  library.rille_nccl_follow(job, request)
  assert((to - from):abs():max():item() == 0, kind)
  wait_until(request, C.RILLE_NCCL_DONE)
  library.rille_nccl_release(job, request)
end
library.rille_nccl_close(job)
assert_well()
library.rille_nccl_free(job)
io.write("ok\n")
