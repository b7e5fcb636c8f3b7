--- `rille run -n`: starts mpirun, and stands between it and Ctrl-C, at which it would kill the ranks within a second.
local async = require("rille.base.async")
local errors = require("rille.base.errors")
local launch = require("rille.base.launch")
local mpi = require("rille.comm.mpi")
local process = require("rille.base.async.process")
local proc = require("rille.base.proc")
local tables = require("rille.base.tables")
local uv = require("luv")

local mpirun = {}

local NOT_FOUND = 127
local OWN_STATUSES = { [0] = true, [1] = true, [2] = true, [130] = true }

---@param parent integer
---@return integer[] ids
local function children_of(parent)
  local ids = {}
  for name in uv.fs_scandir_next, assert(uv.fs_scandir("/proc")) do
    if tonumber(name) and proc.read(("/proc/%s/status"):format(name)):find(("\nPPid:%%s*%d\n"):format(parent)) then
      table.insert(ids, tonumber(name))
    end
  end
  return ids
end

--- mpirun would pass SIGUSR1 on, but to each rank's whole process group, and to no rank yet to start.
---@param id integer mpirun's
local function interrupt_ranks(id)
  local ranks = children_of(id)
  for _, rank in ipairs(ranks) do
    uv.kill(rank, "sigint")
  end
  if #ranks == 0 then
    uv.kill(id, "sighup")
  end
end

--- Runs `rille run ARGUMENTS` as that many ranks on this machine.
---@param ranks integer
---@param arguments string[]
---@return integer status
function mpirun.run(ranks, arguments)
  if launch.size() > 1 then
    errors.usage("-n starts mpirun, but this process is a rank already")
  end
  mpi.find_plugin()
  -- Ranks are not tied to cores, since each has threads. For --tethered, see host/cli/main.c.
  local rille = assert(uv.exepath())
  local words = { "--tethered", "mpirun", "-n", tostring(ranks), "--oversubscribe", "--bind-to", "none" }
  tables.extend(words, { rille, "--tethered", rille, "run", unpack(arguments) })
  -- On epoll, mpirun's libevent now and then warns of a closed descriptor as a failed job ends. The ranks undo this.
  local variables =
    process.environment({ OMPI_ALLOW_RUN_AS_ROOT = "1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM = "1", EVENT_NOEPOLL = "1" })
  ---@type table
  local settings = { args = words, env = variables, stdio = { 0, 1, 2 } }
  local child, id
  async.defer_interrupts(function()
    interrupt_ranks(id --[[@as integer]])
  end)
  local status = async.wait(function(done)
    child, id = uv.spawn(rille, settings, function(code, signal)
      child:close()
      done(signal == 0 and code or 128 + signal)
    end)
    if not child then
      errors.raise("cannot start mpirun: %s", id)
    end
  end)
  if status == NOT_FOUND then
    errors.raise("cannot start mpirun; on Debian and Ubuntu it is in openmpi-bin")
  elseif status ~= 0 and async.interrupt_pending() then
    return 130
  end
  return OWN_STATUSES[status] and status or 1
end

return mpirun
