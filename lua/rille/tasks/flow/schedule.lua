--- The noise levels through which a sample goes, from 1 to 0.
local Config = require("rille.models.config")
local check = require("rille.base.check")
local ffi = require("ffi")
local fs = require("rille.base.fs")
local hub = require("rille.formats.hub")
local json = require("rille.base.json")

local schedule = {}

--- The noise levels before each step and after the last, from 1 to 0. A shift above 1 spends more of the steps at high
--- noise.
---@param steps integer
---@param shift? number 1 by default
---@return number[]
function schedule.sigmas(steps, shift)
  shift = check.number(shift or 1, "sigmas: the shift", 1e-6)
  local sigmas = { 1 }
  for i = 1, check.integer(steps, "sigmas: the steps", 1, 2 ^ 20) do
    local even = 1 - i / steps
    sigmas[i + 1] = shift * even / (1 + (shift - 1) * even)
  end
  return sigmas
end

---@param value number
---@return number
local function in_f32(value)
  return tonumber(ffi.new("float", value)) --[[@as number]]
end

--- What the network is told of a level: its whole thousandths. In f32, as in DanceGRPO, so that 0.7 stays 700.
---@param sigma number
---@return number
function schedule.timestep(sigma)
  return math.floor(in_f32(1000 * in_f32(check.number(sigma, "timestep: sigma", 0, 1)))) / 1000
end

local SCHEDULER = "scheduler/scheduler_config.json"

--- Refuses a pipeline whose scheduler gives the levels another meaning. How it spaces them is left to `sigmas`.
---@param name string a folder, or a name on the Hugging Face hub
function schedule.check_pipeline(name)
  local path = hub.folder(name, { SCHEDULER }) .. "/" .. SCHEDULER
  if fs.kind(path) then
    local config = Config.new(json.read(path), path)
    config:expect("num_train_timesteps", 1000)
    config:expect("invert_sigmas", false)
  end
end

return schedule
