-- Runs `rille run` as several ranks on this machine, over shared memory only.
local command = require("support.command")

local ranks = {}

-- The arguments are those after `-n COUNT`. Returns the child of support.command.
function ranks.start(count, arguments, env)
  local variables = { OMPI_MCA_btl = "self,vader", RILLE_DIST_TIMEOUT = "60" }
  for name, value in pairs(env or {}) do
    variables[name] = value
  end
  return command.start({ "run", "-n", tostring(count), unpack(arguments) }, { env = variables })
end

return ranks
