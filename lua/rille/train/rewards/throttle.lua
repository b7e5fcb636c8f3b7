--- Waits as a reward's server asks by Retry-After. All samples wait together, so the server gets its rest.
local async = require("rille.base.async")
local terminal = require("rille.base.terminal")
local uv = require("luv")

local SECONDS_BETWEEN_NOTES = 30

---@class rille.Throttle
---@field package name string of the reward
---@field package opens number when requests may go again
---@field package waited number seconds asked for since the server last gave a reward
---@field package noted number when a wait was last mentioned
local Throttle = {
  --- In seconds. A server that says "now" for ever must not be asked in a tight loop.
  shortest_wait = 1,
  --- In seconds with no reward in between: longer than the windows of rate limits, and shorter than a day's quota.
  longest_wait = 600,
}
Throttle.__index = Throttle

---@return number
local function now()
  return uv.hrtime() / 1e9
end

---@param name string
---@return rille.Throttle
function Throttle.new(name)
  return setmetatable({ name = name, opens = 0, waited = 0, noted = -math.huge }, Throttle)
end

--- Holds all requests back for that long; false if that is too long.
---@param self rille.Throttle
---@param seconds number
---@return boolean
local function hold(self, seconds)
  local time = now()
  local added = math.max(seconds - math.max(self.opens - time, 0), 0)
  if self.waited + added > self.longest_wait then
    return false
  end
  self.waited = self.waited + added
  self.opens = math.max(self.opens, time + seconds)
  if time - self.noted >= SECONDS_BETWEEN_NOTES or added >= SECONDS_BETWEEN_NOTES then
    self.noted = time
    terminal.alert("note: the reward %s is busy; waiting %g s, as it asks", self.name, seconds)
  end
  return true
end

--- Calls `try(...)` when the server allows, and again for as long as it asks to wait.
---@param try fun(...): number?, rille.RewardFailure?
---@param ... any
---@return number?
---@return rille.RewardFailure?
function Throttle:call(try, ...)
  while true do
    while self.opens > now() do
      async.sleep(math.max(self.opens - now(), 0))
    end
    local value, failure = try(...)
    if not failure then
      self.waited = 0
      return value
    elseif not failure.retry_after then
      return nil, failure
    elseif not hold(self, math.max(assert(failure.retry_after), self.shortest_wait)) then
      local cause = ("%s and asks to wait %g s, which would make over %g s with no reward"):format(
        failure.cause,
        failure.retry_after,
        self.longest_wait
      )
      return nil, { kind = "too long a wait", cause = cause, is_final = true }
    end
  end
end

return Throttle
