--- Times a run's steps and their phases.
local Profile = require("rille.train.run.profile")
local gpu = require("rille.tensor.gpu")
local uv = require("luv")

---@class rille.Timer
---@field seconds_per_step? number an exponential moving average
---@field profile? rille.Profile
---@field package current? string the phase
---@field package phase_started number
---@field package step_started number
---@field package times table<string, number> of this step's phases, as metrics
local Timer = {}
Timer.__index = Timer

---@return number
local function now()
  return uv.hrtime() / 1e9
end

---@param has_profile boolean
---@return rille.Timer
function Timer.new(has_profile)
  local profile = has_profile and Profile.new() or nil
  return setmetatable({ profile = profile, phase_started = now(), step_started = now(), times = {} }, Timer)
end

--- Ends the current phase, and starts the one named, if any.
---@param name? string
function Timer:phase(name)
  gpu.block() -- or its time would count for a later phase
  local seconds = now() - self.phase_started
  if self.current then
    local metric = "time_" .. self.current
    self.times[metric] = (self.times[metric] or 0) + seconds
  end
  if self.profile then
    self.profile:add(self.current or "other", seconds)
  end
  self.current = name
  self.phase_started = self.phase_started + seconds
end

function Timer:start_step()
  self:phase(nil)
  self.step_started = now()
  self.times = {}
end

---@return table<string, number> metrics `time_step`, and `time_NAME` for each phase
function Timer:end_step()
  self:phase(nil)
  local seconds = now() - self.step_started
  self.times.time_step = seconds
  self.seconds_per_step = 0.8 * (self.seconds_per_step or seconds) + 0.2 * seconds
  return self.times
end

return Timer
