--- Values of the running task that hold for the length of a call.
local async = require("rille.base.async")
local errors = require("rille.base.errors")

local task_local = {}

---@param state table
---@param key any
---@param before any
---@param ok boolean
---@param ... any
---@return any ...
local function restore(state, key, before, ok, ...)
  state[key] = before
  if not ok then
    error((...), 0)
  end
  return ...
end

--- Calls `fn(...)` with `async.state()[key]` set to `value`.
---@param key any
---@param value any
---@param fn function
---@param ... any
---@return any ...
function task_local.with(key, value, fn, ...)
  local state = async.state()
  local before = state[key]
  state[key] = value
  return restore(state, key, before, xpcall(fn, errors.trace, ...))
end

return task_local
