--- The random numbers of one copy of an environment. Each is a function of the seed, the copy, its episode and the
--- count of draws in that episode, so it depends neither on other copies nor on how earlier episodes went.
local check = require("rille.base.check")
local native = require("rille.base.native")

local C = native.declare("env")

--- The random numbers that an environment's `reset` and `step` are given.
---@class rille.EnvRandom
---@field episode integer from 1
---@field draws integer in this episode
---@field package seed integer
---@field package stream integer
---@field package copy integer
local Random = { __name = "random" }
Random.__index = Random

---@param seed integer
---@param stream integer
---@param copy integer
---@return rille.EnvRandom
function Random.new(seed, stream, copy)
  return setmetatable({ seed = seed, stream = stream, copy = copy, episode = 0, draws = 0 }, Random)
end

--- From `low` up to but not including `high`; by default from 0 to 1.
---@param low? number
---@param high? number
---@return number
function Random:uniform(low, high)
  check.self(self, Random, "uniform")
  self.draws = self.draws + 1
  local unit = C.rille_env_uniform(self.seed, self.stream, self.copy, self.episode, self.draws)
  if low == nil and high == nil then
    return unit
  end
  return check.number(low, "uniform: low") + unit * (check.number(high, "uniform: high", low) - low)
end

--- From `low` to `high`, both included.
---@param low integer
---@param high integer
---@return integer
function Random:integer(low, high)
  check.self(self, Random, "integer")
  local choices = check.integer(high, "integer: high", check.integer(low, "integer: low")) - low + 1
  return low + math.floor(self:uniform() * choices)
end

--- Standard normal.
---@return number
function Random:normal()
  check.self(self, Random, "normal")
  return math.sqrt(-2 * math.log(1 - self:uniform())) * math.cos(2 * math.pi * self:uniform())
end

return Random
