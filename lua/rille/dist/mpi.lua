--- This process's place in an MPI job, and its requests. The plug-in loads on first use.
local errors = require("rille.errors")
local ffi = require("ffi")
local native = require("rille.native")
local terminal = require("rille.terminal")
local uv = require("luv")
local watch = require("rille.async.watch")

native.declare("mpi")

---@class rille.Mpi
---@field rank? integer once it is open, as is `size`
---@field size? integer
---@field farewell_group? integer for the last barrier
local mpi = {}

local DEFAULT_TIMEOUT = 1800

---@type any, any
local library, job
--- Requests that the plug-in may still touch, with the tensors that they use.
---@type table<ffi.cdata*, rille.Tensor[]>
local under_way = {}
local has_timed_out = false
---@type function[], fun(in_good_order: boolean)[]
local finishers, closers = {}, {}

---@return string path
---@return boolean exists
function mpi.plugin()
  local path = native.plugin_path("librille_mpi.so")
  return path, uv.fs_stat(path) ~= nil
end

---@return string path
function mpi.find_plugin()
  local path, exists = mpi.plugin()
  if not exists then
    errors.raise("several ranks need %s; make ranks installs Open MPI and builds it", path)
  end
  return path
end

---@return number seconds
local function timeout()
  local text = os.getenv("RILLE_DIST_TIMEOUT") or ""
  local seconds = text == "" and DEFAULT_TIMEOUT or tonumber(text)
  if not (seconds and seconds > 0) then
    errors.usage('RILLE_DIST_TIMEOUT must be a number of seconds above 0, got "%s"', text)
  end
  return seconds --[[@as number]]
end

function mpi.open()
  timeout()
  local loaded, result = pcall(ffi.load, mpi.find_plugin(), true)
  if not loaded then
    errors.raise("the MPI plug-in does not load: %s", result)
  end
  ---@type any, any
  local place, failure = ffi.new("int[2]"), ffi.new("const char *[1]")
  local opened = result.rille_mpi_open(native.C.rille_host_wake, native.host, place, place + 1, failure)
  if opened == nil then
    errors.raise("cannot join the job: %s", ffi.string(failure[0]))
  end
  library, job, mpi.rank, mpi.size = result, opened, place[0], place[1]
end

--- Starts a request, and takes over the tensors that it uses.
---@param fields table of a rille_mpi_request
---@param tensors rille.Tensor[]
---@return any request
function mpi.start(fields, tensors)
  for request, held in pairs(under_way) do
    if library.rille_mpi_is_done(job, request) ~= 0 then
      under_way[request] = nil
      for _, tensor in ipairs(held) do
        tensor:free()
      end
    end
  end
  local request = ffi.new("rille_mpi_request", fields)
  under_way[request] = tensors
  library.rille_mpi_start(job, request)
  return request
end

--- Lets other tasks run until the request is done.
---@param request any
---@param what string for messages
function mpi.wait(request, what)
  local seconds, started = timeout(), uv.hrtime()
  local function look()
    if library.rille_mpi_is_done(job, request) ~= 0 then
      return true
    elseif uv.hrtime() - started > seconds * 1e9 then
      return false
    end
  end
  if not (look() or watch(look)) then
    has_timed_out = true
    local text = "%s did not end in %g s: another rank has stalled, or makes other calls "
    errors.raise(text .. "(see RILLE_DIST_TIMEOUT and RILLE_DIST_CHECK)", what, seconds)
  elseif request.failure[0] ~= 0 then
    errors.raise("%s failed: %s", what, ffi.string(request.failure))
  end
end

--- Has `fn` run when the script has ended well, before the ranks' farewell. It may wait and communicate. Functions run
--- in the order in which they were given.
---@param fn function
function mpi.at_finish(fn)
  finishers[#finishers + 1] = fn
end

--- Has `fn` run before MPI closes, however the script ended. The last one given runs first.
---@param fn fun(in_good_order: boolean)
function mpi.at_close(fn)
  table.insert(closers, 1, fn)
end

--- Waits for this rank's requests and for the other ranks, at the end of a script that went well.
function mpi.finish()
  if job then
    if has_timed_out then
      errors.raise("a request timed out earlier, so the job cannot end in good order")
    end
    for _, fn in ipairs(finishers) do
      fn()
    end
    local last = mpi.start({ kind = "RILLE_MPI_BARRIER", group = mpi.farewell_group }, {})
    mpi.wait(last, "waiting for the other ranks to end")
    for request in pairs(under_way) do
      mpi.wait(request, "a request that nobody awaited")
    end
  end
end

---@param in_good_order boolean
function mpi.close(in_good_order)
  if job then
    for _, fn in ipairs(closers) do
      local ok, err = xpcall(fn, errors.trace, in_good_order)
      if not ok then
        terminal.alert("rille: rank %d: while closing: %s", mpi.rank, errors.describe(err))
      end
    end
    library.rille_mpi_close(job, in_good_order and 1 or 0)
    job = nil
  end
end

return mpi
