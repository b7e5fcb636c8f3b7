-- Runs a program that must succeed, with the options of `async.exec`, and returns what it printed.
local async = require("rille.base.async")

return function(command, options)
  local result = async.exec(command, options)
  assert(result.status == 0, result.stdout .. result.stderr)
  return result.stdout
end
