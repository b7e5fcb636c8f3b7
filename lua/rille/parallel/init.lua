--- `rille.dist`: the ranks of a job, and the calls between them.
local Group = require("rille.comm.group")
local Stages = require("rille.comm.stages")
local errors = require("rille.base.errors")
local flags = require("rille.parallel.options")
local launch = require("rille.base.launch")
local mpi = require("rille.comm.mpi")
require("rille.tensor")

local dist = {}

--- The options of a parallel layout, such as `--shard`. A recipe that passes them to `rille.run.options` can use
--- several ranks.
---@type rille.Option[]
dist.OPTIONS = flags.OPTIONS

---@type rille.ProcessGroup?
local world

--- The group of all ranks. Every rank must call it; a single process is a group of one.
---@return rille.ProcessGroup
function dist.world()
  if not world and launch.size() == 1 then
    world = Group.new(0, 1)
  elseif not world then
    mpi.open()
    if mpi.size ~= launch.size() then
      local text = "the launcher started %d processes, but MPI joined %d; with srun, add --mpi=pmix"
      errors.raise(text, launch.size(), mpi.size)
    end
    world = Group.new(mpi.rank, mpi.size, 0)
  end
  return world
end

--- Cuts the world into pipeline stages of these widths, in order of rank. Every rank must call it.
---@param widths integer[] at least two, which add up to the number of ranks
---@return rille.Stages
function dist.stages(widths)
  return Stages.new(dist.world(), widths)
end

--- Shares the tokens of a sequence out among `ulysses` × `ring` ranks. Every rank must call it.
---@param options? rille.ContextOptions
---@return rille.ContextParallel
function dist.context_parallel(options)
  return require("rille.parallel.context").among(dist.world(), options)
end

return dist
