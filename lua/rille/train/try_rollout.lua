local abandon = require("rille.base.async.abandon")
local async = require("rille.base.async")
local errors = require("rille.base.errors")

--- As `pcall`, for sampling and scoring whose outcome others wait for. Inside `run:protect`, Ctrl-C makes a call that
--- only waits fail, so that there is still an outcome to give them.
---@param fn function
---@param ... any
---@return boolean ok
---@return any result or the error
return function(fn, ...)
  if async.state().may_abandon then
    return xpcall(abandon, errors.trace, fn, ...)
  end
  return xpcall(fn, errors.trace, ...)
end
