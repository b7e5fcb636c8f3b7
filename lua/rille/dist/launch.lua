--- How the processes of a job come to be: `rille run -n`, and what other launchers leave in the environment.
--- Every recipe asks for the size, so what only `run` needs is loaded there.
local async = require("rille.async")
local device = require("rille.device")
local errors = require("rille.errors")
local uv = require("luv")

local launch = {}

--- The number in the first of these variables that has one.
---@param ... string
---@return integer?
local function first_number(...)
  for _, name in ipairs({ ... }) do
    local number = tonumber(os.getenv(name) or "")
    if number then
      return number --[[@as integer]]
    end
  end
end

--- Here and below, the variables are those of Open MPI's mpirun, of a PMI launcher, and of srun. mpirun comes first,
--- since inside a Slurm job its ranks inherit Slurm's variables too.
---@return integer?
local function launched_size()
  return first_number("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
end

--- Whether a launcher started this process together with others.
---@return boolean
function launch.is_rank()
  return (launched_size() or 1) > 1
end

--- How many processes were started together with this one. It loads no library.
---@return integer
function launch.size()
  local size = launched_size()
  if size then
    return size
  elseif os.getenv("RANK") and (tonumber(os.getenv("WORLD_SIZE") or "") or 1) > 1 then
    local text = "RANK and WORLD_SIZE are set, as by torchrun, but Rille's ranks meet through MPI; "
    errors.usage(text .. "start them with rille run -n N, mpirun or srun")
  end
  return 1
end

--- This process's rank in the job.
---@return integer
function launch.rank()
  return launch.is_rank() and first_number("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID") or 0
end

--- This process's place among the ranks of its host, from 0.
---@return integer
function launch.local_rank()
  return launch.is_rank() and first_number("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID") or 0
end

--- Slurm lists the tasks of every node: "4(x2),3" is four on each of the first two nodes, and three on the third.
---@return integer?
local function slurm_tasks_here()
  local nodes_before = first_number("SLURM_NODEID") or 0
  for tasks, nodes in (os.getenv("SLURM_STEP_TASKS_PER_NODE") or ""):gmatch("(%d+)%(?x?(%d*)") do
    nodes_before = nodes_before - (tonumber(nodes) or 1)
    if nodes_before < 0 then
      return tonumber(tasks) --[[@as integer]]
    end
  end
end

--- How many ranks are on this process's host.
---@return integer
function launch.local_size()
  return launch.is_rank() and (first_number("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS") or slurm_tasks_here()) or 1
end

--- The environment of mpirun. The ranks share this process's cores.
---@param ranks integer
---@return string[]
local function environment(ranks)
  return require("rille.async.process").environment({
    OMP_NUM_THREADS = os.getenv("OMP_NUM_THREADS") or tostring(math.max(1, math.floor(device.threads() / ranks))),
    OMPI_ALLOW_RUN_AS_ROOT = "1",
    OMPI_ALLOW_RUN_AS_ROOT_CONFIRM = "1",
  })
end

--- Runs `rille run ARGUMENTS` as that many ranks on this machine.
---@param ranks integer
---@param arguments string[]
---@return integer status
function launch.run(ranks, arguments)
  if launch.size() > 1 then
    errors.usage("-n starts mpirun, but this process is a rank already")
  end
  require("rille.dist.mpi").find_plugin()
  -- Ranks are not tied to cores, since each has threads; and one that waits must give its core up.
  local words = { "-n", tostring(ranks), "--oversubscribe", "--bind-to", "none" }
  for _, word in ipairs({ "--mca", "mpi_yield_when_idle", "1", uv.exepath(), "run", unpack(arguments) }) do
    words[#words + 1] = word
  end
  ---@type table
  local settings = { args = words, env = environment(ranks), stdio = { 0, 1, 2 } }
  local child, failure
  async.defer_interrupts(function()
    child:kill("sigterm")
  end)
  local status = async.wait(function(done)
    child, failure = uv.spawn("mpirun", settings, function(code, signal)
      child:close()
      done(signal == 0 and code or 128 + signal)
    end)
    if not child then
      errors.raise("cannot start mpirun (%s); on Debian and Ubuntu it is in openmpi-bin", failure)
    end
  end)
  return async.interrupt_pending() and 130 or (status == 0 or status == 2) and status or 1
end

return launch
