--- The copies of an environment that is written in C, against host/include/rille_env.h.
local errors = require("rille.base.errors")
local ffi = require("ffi")
local handle = require("rille.tensor.handle")
local native = require("rille.base.native")

local C = native.declare("env")
ffi.cdef("extern const rille_env_definition rille_env;")

---@class rille.CCopies: rille.EnvCopies
---@field package code any the rille_env_definition
---@field package batch any
---@field package buffers any
---@field package randoms rille.EnvRandom[]
---@field package is_open boolean
---@field package guard userdata closes the copies when they are collected
local CCopies = {}
CCopies.__index = CCopies

--- Libraries stay loaded, since nothing counts the pointers into them.
local libraries = {}

---@param path string
---@return any definition
function CCopies.exported_by(path)
  local opened, library = pcall(ffi.load, path:find("/", 1, true) and path or "./" .. path)
  if not opened then
    errors.raise("it does not load: %s", library)
  end
  libraries[#libraries + 1] = library
  local exported, code = pcall(function()
    return library.rille_env
  end)
  return exported and code or errors.raise("the library must export a rille_env_definition named rille_env")
end

---@param message any
---@param what string
local function check_call(message, what)
  if message ~= nil then
    errors.raise("%s: %s", what, ffi.string(message))
  end
end

---@param code any
---@param randoms rille.EnvRandom[]
---@return rille.CCopies
local function new(code, randoms)
  local batch = ffi.new("void *[1]")
  check_call(code.create(batch, #randoms, code.user_data), "create")
  local self = setmetatable({ code = code, batch = batch[0], randoms = randoms, is_open = true }, CCopies)
  self.buffers = ffi.new("rille_env_buffers")
  -- Unlike ffi.gc's finalizers, a proxy's runs before the library is unloaded when the Lua state closes.
  self.guard = newproxy(true)
  getmetatable(self.guard).__gc = function()
    self:close()
  end
  return self
end

--- Checks a rille_env_definition, and gives its fields and a way to make copies of it.
---@param code any
---@return table
---@return fun(randoms: rille.EnvRandom[]): rille.EnvCopies
function CCopies.read(code)
  if code.abi ~= C.RILLE_ENV_ABI then
    errors.raise("abi is %d, but must be RILLE_ENV_ABI, which is %d in this Rille", code.abi, C.RILLE_ENV_ABI)
  elseif code.create == nil or code.destroy == nil or code.reset == nil or code.step == nil then
    errors.raise("create, destroy, reset and step must not be NULL")
  elseif (code.save == nil) ~= (code.load == nil) or (code.save == nil) ~= (code.state_size == nil) then
    errors.raise("give all of state_size, save and load, or none")
  elseif code.action_size ~= 0 and (code.action_low == nil or code.action_high == nil) then
    errors.raise("continuous actions need action_low and action_high")
  end
  local fields = { observation_size = code.observation_size, max_steps = code.max_steps }
  fields.action_count = code.action_count ~= 0 and code.action_count or nil
  if code.action_size ~= 0 then
    fields.action_low, fields.action_high = {}, {}
    for i = 1, code.action_size do
      fields.action_low[i], fields.action_high[i] = code.action_low[i - 1], code.action_high[i - 1]
    end
  end
  return fields, function(randoms)
    return new(code, randoms)
  end
end

---@param which integer[]
---@param observations rille.Tensor
function CCopies:reset(which, observations)
  local code, rows = self.code, handle.pointer(observations)
  for _, copy in ipairs(which) do
    local seed = self.randoms[copy]:integer(0, 2 ^ 53 - 1)
    check_call(code.reset(self.batch, copy - 1, seed, rows + (copy - 1) * code.observation_size), "reset")
  end
end

---@param actions rille.Tensor
---@param into rille.EnvStep
function CCopies:step(actions, into)
  local buffers = self.buffers
  buffers[actions._dtype == "i32" and "discrete_actions" or "continuous_actions"] = handle.pointer(actions)
  buffers.observations, buffers.rewards = handle.pointer(into.observations), handle.pointer(into.rewards)
  buffers.terminated, buffers.truncated = handle.pointer(into.terminated), handle.pointer(into.truncated)
  check_call(self.code.step(self.batch, buffers), "step")
end

---@return string? bytes
---@return string? obstacle
function CCopies:save()
  if self.code.save == nil then
    return nil, "it has no state_size, save and load"
  end
  local size = self.code.state_size(self.batch)
  local bytes = ffi.new("uint8_t[?]", size)
  check_call(self.code.save(self.batch, bytes), "save")
  return ffi.string(bytes, size)
end

---@param bytes string
function CCopies:load(bytes)
  if self.code.load == nil then
    errors.raise("the checkpoint holds its state, but it has no load")
  end
  check_call(self.code.load(self.batch, bytes, #bytes), "load")
end

function CCopies:close()
  if self.is_open then
    self.is_open = false
    self.code.destroy(self.batch)
  end
end

return CCopies
