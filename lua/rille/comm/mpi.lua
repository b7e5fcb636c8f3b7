--- This process's place in an MPI job, and its requests. The plug-in loads on first use.
local async = require("rille.base.async")
local errors = require("rille.base.errors")
local ffi = require("ffi")
local handle = require("rille.tensor.handle")
local launch = require("rille.base.launch")
local native = require("rille.base.native")
local roll_call = require("rille.comm.roll_call")
local terminal = require("rille.base.terminal")
local uv = require("luv")
local watch = require("rille.base.async.watch")

native.declare("mpi")

---@class rille.Mpi
---@field rank? integer once it is open, as is `size`
---@field size? integer
local mpi = {}

local DEFAULT_TIMEOUT = 1800
local ROLL_CALL_MILLISECONDS = 1500
--- A task that waits says so at each look. Older news is from a rank whose loop something else has blocked since.
local STALE_MILLISECONDS = 1000

---@type any, any
local library, job
--- Requests that the plug-in may still touch, by ticket, with the memory that they use.
---@type table<integer, { request: any, tensors: rille.Tensor[], buffer: any }>
local under_way = {}
local last_ticket = 0
---@type any
local own_state = ffi.new("rille_mpi_state")
---@type function[], fun(in_good_order: boolean)[]
local finishers, closers = {}, {}
---@type userdata[]
local guards = {}

--- An application may destroy its host without a shutdown, and the plug-ins' threads must not outlive that. Finalizers
--- run from the newest to the oldest, so a guard can use whatever was made before it.
local function add_guard()
  guards[#guards + 1] = newproxy(true)
  getmetatable(guards[#guards]).__gc = mpi.drop
end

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

--- How long a rank waits for the others.
---@return number seconds
function mpi.timeout()
  local text = os.getenv("RILLE_DIST_TIMEOUT") or ""
  local seconds = text == "" and DEFAULT_TIMEOUT or tonumber(text)
  if not (seconds and seconds > 0) then
    errors.usage('RILLE_DIST_TIMEOUT must be a number of seconds above 0, got "%s"', text)
  end
  return seconds --[[@as number]]
end

local function begin_joining()
  local loaded, result = pcall(ffi.load, mpi.find_plugin(), true)
  if not loaded then
    errors.raise("the MPI plug-in does not load: %s", result)
  end
  -- Open MPI yields in every poll where ranks outnumber cores. The plug-in sleeps instead, and says why.
  if not os.getenv("OMPI_MCA_mpi_yield_when_idle") then
    uv.os_setenv("OMPI_MCA_mpi_yield_when_idle", "0")
  end
  ---@diagnostic disable-next-line: redundant-parameter
  uv.os_unsetenv("EVENT_NOEPOLL") -- it is meant for mpirun, and a rank of Open MPI 5 cannot start with it
  local is_interrupted = ffi.cast("void *", native.C.rille_interrupt_pending)
  local owner = ffi.new("rille_mpi_owner", native.C.rille_host_wake, is_interrupted, native.host)
  local opened = result.rille_mpi_open(owner)
  if opened == nil then
    errors.raise("cannot join the job: out of memory or threads")
  end
  library, job = result, opened
  add_guard()
end

--- Joins the job, unless this process has. No task runs meanwhile, since MPI changes the environment as it starts.
---@param gives_up fun(): any asked every few milliseconds
---@return boolean has_joined
function mpi.join(gives_up)
  if not job then
    begin_joining()
  end
  ---@type any, any
  local place, failure = ffi.new("int[2]"), ffi.new("const char *[1]")
  while library.rille_mpi_has_joined(job, place, place + 1, failure) ~= 1 do
    if failure[0] ~= nil then
      errors.raise("cannot join the job: %s", ffi.string(failure[0]))
    elseif gives_up() then
      return false
    end
    uv.sleep(2)
  end
  mpi.rank, mpi.size = place[0], place[1]
  return true
end

--- Whether this process has joined the job, or has begun to.
---@return boolean
function mpi.is_used()
  return job ~= nil
end

--- Joins the job, and raises at the timeout or at Ctrl-C.
function mpi.open()
  local seconds = mpi.timeout()
  local started = uv.hrtime()
  if not launch.can_meet() then
    local text = "the launcher started %d processes, but gave them no way to meet; with srun, add --mpi=pmix"
    errors.usage(text, launch.size())
  end
  local function gives_up()
    async.check_interrupt()
    return uv.hrtime() - started > seconds * 1e9
  end
  if not mpi.join(gives_up) then
    errors.raise("not every rank called rille.dist.world() within %g s (RILLE_DIST_TIMEOUT sets the limit)", seconds)
  end
end

--- For a plug-in that starts requests of its own.
---@return any library
---@return any job
function mpi.native()
  return library, job
end

--- Lets go of what the requests that are done have held.
local function release_done()
  local request = library.rille_mpi_take_done(job)
  while request ~= nil do
    handle.free_all(under_way[request.ticket].tensors)
    under_way[request.ticket] = nil
    request = library.rille_mpi_take_done(job)
  end
end

--- Starts a request, and takes over the tensors that it uses.
---@param fields table of a rille_mpi_request
---@param tensors rille.Tensor[]
---@param buffer? any other memory that it uses
---@return any request
function mpi.start(fields, tensors, buffer)
  release_done()
  ---@type any
  local request = ffi.new("rille_mpi_request", fields)
  last_ticket = last_ticket % 2 ^ 30 + 1
  request.ticket = last_ticket
  under_way[last_ticket] = { request = request, tensors = tensors, buffer = buffer }
  library.rille_mpi_start(job, request)
  return request
end

---@param request any
---@return boolean
function mpi.is_done(request)
  return library.rille_mpi_is_done(job, request) ~= 0
end

--- Notes for roll calls what this rank waits for, or with "" that it does not. A call that timed out stays.
---@param what string
local function note_waiting(what)
  if own_state.has_timed_out == 0 then
    ffi.copy(own_state.call, what:sub(1, ffi.sizeof(own_state.call) - 1))
    library.rille_mpi_set_state(job, own_state)
  end
end

--- Notes for roll calls how this rank's script has ended.
---@param status integer
---@param mark string a digest of its message
---@return any state a rille_mpi_state
function mpi.note_ending(status, mark)
  release_done()
  own_state.has_ended = 1
  own_state.status, own_state.mark = status, mark
  own_state.has_requests = next(under_way) and 1 or 0
  library.rille_mpi_set_state(job, own_state)
  return ffi.new("rille_mpi_state", own_state)
end

---@param array any the rille_mpi_state of each rank
---@return rille.RankState[]
function mpi.read_states(array)
  local states = {}
  for rank = 0, mpi.size - 1 do
    local state = array[rank]
    local waits = state.call[0] ~= 0 and (state.has_timed_out ~= 0 or state.milliseconds_old < STALE_MILLISECONDS)
    states[rank + 1] = {
      rank = rank,
      has_answered = state.has_answered ~= 0,
      call = waits and ffi.string(state.call) or nil,
      has_timed_out = state.has_timed_out ~= 0,
      is_interrupted = state.is_interrupted ~= 0,
      has_requests = state.has_requests ~= 0,
      status = state.has_ended ~= 0 and state.status or nil,
      mark = ffi.string(state.mark),
    }
  end
  return states
end

--- Asks every rank what it is doing. No task runs meanwhile.
---@return rille.RankState[]
function mpi.call_roll()
  local array = ffi.new("rille_mpi_state[?]", mpi.size)
  local fields = { kind = "RILLE_MPI_ROLL_CALL", group = library.RILLE_MPI_STAFF, count = ROLL_CALL_MILLISECONDS }
  fields.to = array
  local request = mpi.start(fields, {}, array)
  local started = uv.hrtime()
  while not mpi.is_done(request) and uv.hrtime() - started < 2 * ROLL_CALL_MILLISECONDS * 1e6 do
    uv.sleep(2)
  end
  return mpi.read_states(array)
end

--- Notes that a call has taken too long, after which the job cannot end well.
---@param what string
---@return string message that names the ranks that hold it up
local function time_out(what)
  note_waiting(what)
  own_state.has_timed_out = 1
  library.rille_mpi_set_state(job, own_state)
  return ("%s did not end in %g s: %s"):format(what, mpi.timeout(), roll_call.describe(mpi.call_roll()))
end

--- Lets other tasks run until `is_over` gives true, and raises at the timeout. Roll calls show the wait.
---@param is_over fun(): boolean must not raise
---@param what string for messages
function mpi.wait_until(is_over, what)
  if is_over() then
    return
  end
  local deadline = uv.hrtime() + mpi.timeout() * 1e9
  local function look()
    if not job then
      return nil -- the task was left behind, and the loop turns once more as the host closes
    end
    note_waiting(what)
    if is_over() then
      return true
    elseif uv.hrtime() > deadline then
      return false
    end
  end
  note_waiting(what)
  if not watch(look) then
    errors.raise("%s", time_out(what))
  end
  note_waiting("")
end

--- Lets other tasks run until the request is done.
---@param request any
---@param what string for messages
function mpi.wait(request, what)
  mpi.wait_until(function()
    return mpi.is_done(request)
  end, what)
  release_done()
  if request.failure[0] ~= 0 then
    errors.raise("%s failed: %s", what, ffi.string(request.failure))
  end
end

--- Has `fn` run when the script has ended well, before the ranks shut down. It may wait and communicate. Functions run
--- in the order in which they were given.
---@param fn function
function mpi.at_finish(fn)
  finishers[#finishers + 1] = fn
end

--- Has `fn` run before MPI closes, however the script ended. The last one given runs first.
---@param fn fun(in_good_order: boolean)
function mpi.at_close(fn)
  table.insert(closers, 1, fn)
  add_guard()
end

--- Does what is left to do after a script that went well.
function mpi.finish()
  if not mpi.rank then
    errors.raise("this rank gave up joining the job, so the job cannot end in good order")
  elseif own_state.has_timed_out ~= 0 then
    errors.raise("a request timed out earlier, so the job cannot end in good order")
  end
  for _, fn in ipairs(finishers) do
    fn()
  end
  while next(under_way) do
    mpi.wait(select(2, next(under_way)).request, "a request that nobody awaited")
  end
end

---@param in_good_order boolean
---@param abort_status integer as rille_mpi_close takes it
local function close(in_good_order, abort_status)
  for _, fn in ipairs(closers) do
    local ok, err = xpcall(fn, errors.trace, in_good_order)
    if not ok then
      terminal.alert("rille: rank %d: while closing: %s", mpi.rank, errors.describe(err))
    end
  end
  library.rille_mpi_close(job, abort_status)
  job = nil
end

---@param status integer of the job
---@param aborts boolean whether this process's exit is to end all others; if not, every rank must call this
function mpi.close(status, aborts)
  if job then
    close(status == 0, aborts and status or 0)
  end
end

--- Leaves the job as the host closes, and never ends the process. MPI is finalized, which waits for the other ranks,
--- unless this one is in the middle of something.
function mpi.drop()
  if job then
    release_done()
    local is_idle = mpi.rank ~= nil and own_state.has_timed_out == 0 and next(under_way) == nil
    close(is_idle, is_idle and 0 or library.RILLE_MPI_ABANDON)
  end
end

return mpi
