--- Errors as OpenAI's API gives them.
local errors = require("rille.base.errors")
local json = require("rille.base.json")
local utf8 = require("rille.base.utf8")

---@class rille.Refusal
---@field status integer
---@field message string
---@field param? string the field of the request that is at fault
---@field code? string
local Refusal = {}
Refusal.__index = Refusal

local TYPES = { [401] = "authentication_error", [403] = "permission_error", [429] = "rate_limit_error" }

---@param status integer
---@param message string
---@param code? string
---@param param? string
---@return rille.Refusal
function Refusal.new(status, message, code, param)
  return setmetatable({ status = status, message = message, code = code, param = param }, Refusal)
end

--- Ends the request with this error.
---@param status integer
---@param message string
---@param code? string
---@param param? string
function Refusal.raise(status, message, code, param)
  error(Refusal.new(status, message, code, param), 0)
end

--- Calls `fn`. If that raises bad input, the request ends with status 400.
---@param param? string
---@param fn function
---@param ... any
---@return any result the first result of `fn`
function Refusal.on_bad_input(param, fn, ...)
  local result, cause = errors.attempt(fn, ...)
  if cause then
    Refusal.raise(400, cause, "invalid_value", param)
  end
  return result
end

---@param err any
---@return boolean
function Refusal.is(err)
  return getmetatable(err) == Refusal
end

---@return string
function Refusal:body()
  return json.encode({
    error = {
      message = utf8.repair(self.message),
      type = self.status >= 500 and "server_error" or TYPES[self.status] or "invalid_request_error",
      param = self.param and utf8.repair(self.param) or json.null,
      code = self.code or json.null,
    },
  })
end

return Refusal
