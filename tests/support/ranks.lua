-- Runs `rille run` as several ranks on this machine, over shared memory only.
local command = require("support.command")
local uv = require("luv")

local ranks = {}

local function variables_with(env)
  -- Naming the messaging layer spares each start a third of a second of looking for network cards.
  local variables = { OMPI_MCA_pml = "ob1", OMPI_MCA_btl = "self,vader", RILLE_DIST_TIMEOUT = "60" }
  variables.EVENT_NOEPOLL = "1" -- as `rille run -n` sets it
  for name, value in pairs(env or {}) do
    variables[name] = value
  end
  return variables
end

-- The arguments are those after `-n COUNT`. Returns the child of support.command. With `detached` it leads a process
-- group, as a shell's job does.
function ranks.start(count, arguments, env, detached)
  local options = { env = variables_with(env), detached = detached }
  return command.start({ "run", "-n", tostring(count), unpack(arguments) }, options)
end

-- The same by plain mpirun.
function ranks.start_by_mpirun(count, arguments, env)
  local words = { "--allow-run-as-root", "--oversubscribe", "-n", tostring(count), uv.exepath(), "run" }
  for _, word in ipairs(arguments) do
    words[#words + 1] = word
  end
  return command.start(words, { program = "mpirun", env = variables_with(env) })
end

return ranks
