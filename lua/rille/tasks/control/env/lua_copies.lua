--- The copies of an environment that is written in Lua. Each has a table for its state, and may wait.
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local handle = require("rille.tensor.handle")
local json = require("rille.base.json")
local overlap = require("rille.tasks.control.env.overlap")
local plain = require("rille.tasks.control.env.plain")
local scope = require("rille.tensor.scope")

--- What `rille.Env` asks of copies in any language. Copies count from 1.
---@class rille.EnvCopies
---@field reset fun(self: rille.EnvCopies, which: integer[], observations: rille.Tensor)
---@field step fun(self: rille.EnvCopies, actions: rille.Tensor, into: rille.EnvStep)
---@field save fun(self: rille.EnvCopies): string?, string? the state's bytes, or nil and why there are none
---@field load fun(self: rille.EnvCopies, bytes: string): boolean? false if the state could not be brought back
---@field close fun(self: rille.EnvCopies)

---@class rille.LuaCopies: rille.EnvCopies
---@field package code table what the environment's file returned
---@field package states table[]
---@field package randoms rille.EnvRandom[]
---@field package all integer[] 1, 2, 3 and so on
local LuaCopies = {}
LuaCopies.__index = LuaCopies

local FUNCTIONS = { "reset", "step", "step_all", "create", "close", "save", "load" }
local FIELDS = { "observation_size", "action_count", "action_low", "action_high", "max_steps", unpack(FUNCTIONS) }

--- Raises what the environment raised as bad input, with the place.
---@param place string
---@param err any
local function fail(place, err)
  if errors.status(err) == 130 then
    error(err, 0)
  end
  errors.raise("%s: %s", place, tostring(err))
end

---@param what string
---@param which integer[]
---@param fn fun(copy: integer)
local function for_copies(what, which, fn)
  local copy, err = overlap(which, fn)
  if copy then
    fail(("%s of copy %d"):format(what, copy), err)
  end
end

---@param code table
---@param randoms rille.EnvRandom[]
---@return rille.LuaCopies
local function new(code, randoms)
  local self = setmetatable({ code = code, states = {}, randoms = randoms, all = {} }, LuaCopies)
  for copy = 1, #randoms do
    self.all[copy] = copy
    self.states[copy] = {}
  end
  if code.create then
    for_copies("create", self.all, function(copy)
      code.create(self.states[copy], copy)
    end)
  end
  return self
end

--- Checks an environment's functions, and gives its fields and a way to make copies of it.
---@param code table
---@return table
---@return fun(randoms: rille.EnvRandom[]): rille.EnvCopies
function LuaCopies.read(code)
  check.options(code, FIELDS, "its table")
  for _, name in ipairs(FUNCTIONS) do
    if code[name] ~= nil or name == "reset" then
      check.type(code[name], "function", name)
    end
  end
  if (code.step == nil) == (code.step_all == nil) then
    errors.raise("give either step, for one copy, or step_all, for all at once")
  elseif (code.save == nil) ~= (code.load == nil) then
    errors.raise("give both save and load, or neither")
  end
  return code, function(randoms)
    return new(code, randoms)
  end
end

---@param observation any
---@param size integer
---@param to any
---@param first integer
local function store(observation, size, to, first)
  if type(observation) ~= "table" or #observation ~= size then
    local is_list = type(observation) == "table" and not handle.is_tensor(observation)
    local got = is_list and "a list of " .. #observation or check.describe(observation)
    error(("the observation must be a list of %d numbers, got %s"):format(size, got), 0)
  end
  for i = 1, size do
    if type(observation[i]) ~= "number" then
      error(("entry %d of the observation must be a number, got %s"):format(i, check.describe(observation[i])), 0)
    end
    to[first + i - 1] = observation[i]
  end
end

--- 0 is true in Lua, so a number is refused rather than taken for the opposite of what was meant.
---@param value any
---@param name string
---@return integer
local function flag(value, name)
  if value and value ~= true then
    error(("%s must be true, false or nil, got %s"):format(name, check.describe(value)), 0)
  end
  return value and 1 or 0
end

---@param which integer[]
---@param observations rille.Tensor
function LuaCopies:reset(which, observations)
  local size, to = self.code.observation_size, handle.pointer(observations)
  for_copies("reset", which, function(copy)
    store(self.code.reset(self.states[copy], self.randoms[copy]), size, to, (copy - 1) * size)
  end)
end

---@param actions rille.Tensor
---@param into rille.EnvStep
function LuaCopies:step(actions, into)
  local code, states, randoms = self.code, self.states, self.randoms
  if code.step_all then
    local failed, err = overlap({ true }, function()
      scope(code.step_all, states, actions, into, randoms)
    end)
    return failed and fail("step_all", err)
  end
  local size, width, from = code.observation_size, actions._shape[2], handle.pointer(actions)
  local observations, rewards = handle.pointer(into.observations), handle.pointer(into.rewards)
  local terminated, truncated = handle.pointer(into.terminated), handle.pointer(into.truncated)
  for_copies("step", self.all, function(copy)
    local row = copy - 1
    local action = width and {} or from[row]
    for i = 1, width or 0 do
      action[i] = from[row * width + i - 1]
    end
    local observation, reward, has_ended, is_cut_off = code.step(states[copy], action, randoms[copy])
    store(observation, size, observations, row * size)
    if type(reward) ~= "number" then
      error("the reward must be a number, got " .. check.describe(reward), 0)
    end
    rewards[row] = reward
    terminated[row], truncated[row] = flag(has_ended, "terminated"), flag(is_cut_off, "truncated")
  end)
end

---@return string? bytes
---@return string? obstacle
function LuaCopies:save()
  local packed = {}
  if self.code.save then
    for_copies("save", self.all, function(copy)
      packed[copy] = plain.pack(self.code.save(self.states[copy]), "its result")
    end)
    return json.encode(packed)
  end
  local ok, err = pcall(function()
    for copy, state in ipairs(self.states) do
      packed[copy] = plain.pack(state, "state")
    end
  end)
  if not ok then
    return nil, err .. ", and it has no save and load"
  end
  return json.encode(packed)
end

---@param bytes string
function LuaCopies:load(bytes)
  local packed = json.decode(bytes, "its saved state")
  for_copies("load", self.all, function(copy)
    local saved = plain.unpack(packed[copy])
    if self.code.load then
      self.code.load(self.states[copy], saved)
    else
      self.states[copy] = saved
    end
  end)
end

function LuaCopies:close()
  if self.code.close then
    for_copies("close", self.all, function(copy)
      self.code.close(self.states[copy])
    end)
  end
end

return LuaCopies
