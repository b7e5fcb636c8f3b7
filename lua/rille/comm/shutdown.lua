--- How a rank leaves the job. The ranks tell each other how their scripts ended, so that each message is shown once.
--- One that has failed waits for that only a moment, and then takes the others along.
local async = require("rille.base.async")
local digest = require("rille.base.digest")
local errors = require("rille.base.errors")
local ffi = require("ffi")
local launch = require("rille.base.launch")
local mpi = require("rille.comm.mpi")
local roll_call = require("rille.comm.roll_call")
local tables = require("rille.base.tables")
local uv = require("luv")

local shutdown = {}

--- Seconds that a failed rank waits for others to fail alike; and for them to start MPI, if it failed before that.
local PATIENCE, JOINING_PATIENCE = 1.5, 5
local INTERRUPTED = 130

--- Whether the launcher is ending this process, whose message must then come out at once.
local is_hurried = false

local function listen_for_the_launcher()
  local signal = assert(uv.new_signal())
  signal:start("sigterm", function()
    is_hurried = true
  end)
end

--- A function that tells whether it is time to stop waiting. It resumes no task: those of a failed script stay as they
--- are, and start no more collectives.
---@param seconds number
---@return fun(): boolean
local function countdown(seconds)
  local deadline = uv.hrtime() + seconds * 1e9
  return function()
    uv.run("nowait")
    return is_hurried or uv.hrtime() > deadline
  end
end

--- Blocks until the request is done, or for that long.
---@param seconds number
---@param request? any
---@return boolean is_done
local function linger(seconds, request)
  local is_up = countdown(seconds)
  while not (request and mpi.is_done(request)) do
    if is_up() then
      return false
    end
    uv.sleep(2)
  end
  return request.failure[0] == 0
end

---@param ending rille.Ending
---@return string
local function mark_of(ending)
  return ("%d:%.16s"):format(ending.status, digest.of("sha256", ending.text))
end

---@param kind string
---@param fields table
---@return any request
local function start(kind, fields)
  fields.kind, fields.group = kind, ffi.C.RILLE_MPI_STAFF
  return mpi.start(fields, {}, fields)
end

--- Starts telling all ranks how this one has ended, and hearing how they have.
---@param ending rille.Ending
---@return { request: any, states: any }
local function start_exchange(ending)
  local own = mpi.note_ending(ending.status, mark_of(ending))
  local states = ffi.new("rille_mpi_state[?]", mpi.size)
  local fields = { from = own, to = states, count = ffi.sizeof(own), dtype = "RILLE_U8" }
  return { request = start("RILLE_MPI_ALL_GATHER", fields), states = states }
end

--- Ranks that timed out each saw the others a little differently, but one's report is enough.
---@param state rille.RankState
---@return string
local function message_key(state)
  return state.has_timed_out and "timed out" or state.mark
end

--- The ranks that end with this one's message.
---@param states rille.RankState[]
---@return integer[] ranks
---@return boolean others_fail whether some rank has failed with another
local function alike(states)
  local own = states[mpi.rank + 1]
  local ranks, others_fail = {}, false
  for _, state in ipairs(states) do
    if state == own or state.status and message_key(state) == message_key(own) then
      ranks[#ranks + 1] = state.rank
    else
      others_fail = others_fail or (state.status or 0) ~= 0
    end
  end
  return ranks, others_fail
end

---@param ending rille.Ending
---@param ranks integer[] that end so
---@return rille.Ending
local function labelled(ending, ranks)
  if ending.status == 0 or ending.text == "" or #ranks == mpi.size then
    return ending
  end
  return { status = ending.status, text = ("%s: %s"):format(roll_call.name(ranks), ending.text) }
end

--- Every rank has ended, and knows how the others have.
---@param ending rille.Ending
---@param states rille.RankState[]
---@param show fun(ending: rille.Ending)
---@return integer status
local function leave_together(ending, states, show)
  local ranks = alike(states)
  if ranks[1] == mpi.rank then
    show(labelled(ending, ranks))
  end
  local status, has_requests = 0, false
  for _, state in ipairs(states) do
    -- A failure on the way to an interrupt's checkpoint counts for more than the interrupt.
    if (status == 0 or status == INTERRUPTED) and (state.status or 0) ~= 0 then
      status = assert(state.status)
    end
    has_requests = has_requests or state.has_requests
  end
  -- mpirun comments at length on a status other than 0, unless that comes by an abort. srun would lose it in one.
  local aborts = status ~= 0 and (has_requests or launch.is_mpirun())
  if aborts then
    linger(PATIENCE, start("RILLE_MPI_BARRIER", {})) -- until all have shown their messages
  end
  mpi.close(status, aborts)
  return status
end

--- Whether a rank is working its way to a point at which it can stop, such as the end of a checkpoint.
---@param states rille.RankState[]
---@return boolean
local function is_any_stopping(states)
  return tables.any(states, function(state)
    return state.is_interrupted and not state.status and not state.call
  end)
end

--- This rank has failed. Returns nothing if all others end soon too, and otherwise what they are doing.
---@param ending rille.Ending
---@param request? any of the exchange
---@return rille.RankState[]?
local function await_others(ending, request)
  local is_up = countdown(ending.status == INTERRUPTED and mpi.timeout() or 0)
  while not linger(PATIENCE, request) do
    local states = is_hurried and {} or mpi.call_roll()
    if is_up() or not is_any_stopping(states) then
      return not linger(0, request) and states or nil
    end
  end
end

--- This rank has failed, and some others go on.
---@param ending rille.Ending
---@param states rille.RankState[]
---@param show fun(ending: rille.Ending)
local function leave_alone(ending, states, show)
  local ranks, others_fail = alike(states)
  if ranks[1] and ranks[1] ~= mpi.rank then
    linger(4 * PATIENCE) -- the first of them speaks for all, and ends the job
    if is_hurried then
      return
    end
  end
  show(labelled(ending, ranks[1] and ranks or { mpi.rank }))
  if others_fail then
    linger(2 * PATIENCE) -- so that they get to speak too
  end
end

--- After a script that went well. Other tasks still run, and Ctrl-C is left to the ranks that are still at work.
---@param ending rille.Ending
---@return table? exchange
---@return rille.Ending? failure
local function finish(ending)
  local exchange
  local ok, err = xpcall(async.run, errors.trace, function()
    mpi.finish()
    async.defer_interrupts(function() end)
    exchange = start_exchange(ending)
    mpi.wait(exchange.request, roll_call.LAST_CALL)
  end)
  return exchange, not ok and { status = errors.status(err) or 1, text = errors.describe(err) } or nil
end

--- For a script that ended before it joined the job, if it ever would have.
---@param ending rille.Ending
---@param show fun(ending: rille.Ending)
---@return integer status
local function leave_unjoined(ending, show)
  if ending.status ~= 0 then
    show(labelled(ending, { launch.rank() }))
  elseif launch.rank() == 0 then
    show(ending)
  end
  mpi.close(ending.status, ending.status ~= 0)
  return ending.status
end

--- Shows what is this rank's to show, and leaves the job.
---@param ending rille.Ending
---@param show fun(ending: rille.Ending)
---@return integer status
function shutdown.leave(ending, show)
  local exchange, failure
  if ending.status == 0 and mpi.is_used() then
    exchange, failure = finish(ending)
    ending = failure or ending
  end
  if ending.status ~= 0 then
    listen_for_the_launcher()
    if not mpi.rank and launch.can_meet() then
      pcall(mpi.join, countdown(JOINING_PATIENCE)) -- its failure would hide the script's own
    end
  end
  if not mpi.rank then
    return leave_unjoined(ending, show)
  end
  local states
  if exchange and failure then -- it has told the others that all is well
    mpi.note_ending(ending.status, mark_of(ending))
    states = await_others(ending)
  elseif not exchange then
    exchange = start_exchange(ending)
    states = await_others(ending, exchange.request)
  end
  if not states then
    return leave_together(ending, mpi.read_states(exchange.states), show)
  end
  leave_alone(ending, states, show)
  mpi.close(ending.status, true)
  return ending.status
end

return shutdown
