--- This process's place in a job, from what launchers leave in the environment. Nothing here loads a library.
local errors = require("rille.base.errors")
local ffi = require("ffi")
local proc = require("rille.base.proc")
local uv = require("luv")

local launch = {}

local RANK_PROCESS = "RILLE_RANK_PROCESS"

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
  if (first_number(RANK_PROCESS) or uv.os_getpid()) ~= uv.os_getpid() then
    return 1
  end
  return first_number("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
end

--- Whether a launcher started this process together with others.
---@return boolean
function launch.is_rank()
  return (launched_size() or 1) > 1
end

--- How many processes were started together with this one.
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

--- Whether the launcher offers what MPI needs to find the other ranks. srun does so only with --mpi.
---@return boolean
function launch.can_meet()
  return launch.is_rank() and first_number("PMIX_RANK", "PMI_RANK") ~= nil
end

--- Whether the launcher is Open MPI's own.
---@return boolean
function launch.is_mpirun()
  return first_number("OMPI_COMM_WORLD_SIZE") ~= nil
end

ffi.cdef("int sched_getaffinity(int id, size_t size, void *set); int __sched_cpucount(size_t size, const void *set);")

---@param id integer a process's
---@param name string
---@return string text empty if it cannot be read
local function proc_file(id, name)
  return proc.read(("/proc/%d/%s"):format(id, name))
end

--- The cores that mpirun, or its daemon on this host, may run on; 0 if that is unknown. It is the nearest ancestor that
--- is no part of a rank, as a wrapper script is.
---@return integer
function launch.cores_of_mpirun()
  local id = uv.os_getppid() --[[@as integer]]
  while ("\0" .. proc_file(id, "environ")):find("\0OMPI_COMM_WORLD_RANK=", 1, true) do
    id = tonumber(proc_file(id, "status"):match("\nPPid:%s*(%d+)")) or 0 --[[@as integer]]
  end
  local set = ffi.new("uint64_t[128]")
  local size = ffi.sizeof(set)
  return ffi.C.sched_getaffinity(id, size, set) == 0 and ffi.C.__sched_cpucount(size, set) or 0
end

--- This rank's share of the cores that the ranks of its host have among them.
---@param allowed integer cores that this process may run on
---@param quota number cores whose time its container has
---@return integer
function launch.share_of_cores(allowed, quota)
  if launch.local_size() == 1 or first_number("OMP_NUM_THREADS") then
    return math.min(allowed, quota)
  end
  -- A rank that is bound sees only some of those cores, though it may have to share them, as when they are a socket's.
  local among_all = first_number("SLURM_CPUS_ON_NODE") or math.huge
  if first_number("OMPI_MCA_orte_bound_at_launch") then
    among_all = math.min(among_all, #uv.cpu_info())
  elseif launch.is_mpirun() then
    among_all = math.max(allowed, launch.cores_of_mpirun()) -- Open MPI 5 does not say whether it has bound a rank
  elseif among_all == math.huge then
    among_all = allowed
  end
  return math.max(1, math.min(allowed, math.floor(math.min(among_all, quota) / launch.local_size())))
end

--- Keeps the programs that this rank starts from taking its variables for their own.
function launch.claim_rank()
  if launch.is_rank() then
    uv.os_setenv(RANK_PROCESS, ("%d"):format(uv.os_getpid()))
  end
end

return launch
