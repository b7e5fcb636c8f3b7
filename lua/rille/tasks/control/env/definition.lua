--- Finds an environment by name, in a Lua file, in a shared library or in Gymnasium, and checks what it says of itself.
local CCopies = require("rille.tasks.control.env.c_copies")
local LuaCopies = require("rille.tasks.control.env.lua_copies")
local app = require("rille.base.app")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local spaces = require("rille.tasks.control.env.spaces")

---@class rille.EnvDefinition: rille.Spaces
---@field name string
---@field max_steps integer
---@field new_copies fun(randoms: rille.EnvRandom[], timeout: number?): rille.EnvCopies
local Definition = { __name = "definition of an environment" }

local definition = { NAMES = { "CartPole-v1", "Acrobot-v1", "Pendulum-v1" } }

local MODULES = { ["CartPole-v1"] = "cartpole", ["Acrobot-v1"] = "acrobot", ["Pendulum-v1"] = "pendulum" }

---@param path string
---@return table
local function run_file(path)
  local ok, result = fs.run_lua(path)
  if not ok then
    errors.raise("it does not load: %s", tostring(result))
  elseif type(result) ~= "table" then
    errors.raise("the file must return a table with reset and step, but returns %s", check.describe(result))
  end
  return result --[[@as table]]
end

---@param source any
---@return rille.EnvDefinition
local function read(source)
  local fields, new_copies
  if type(source) == "table" then
    fields, new_copies = LuaCopies.read(source)
  elseif type(source) == "cdata" then
    fields, new_copies = CCopies.read(source)
  elseif MODULES[source] then
    fields, new_copies = LuaCopies.read(require("rille.tasks.control.env." .. MODULES[source]))
  elseif source:find("^gym:") then
    fields, new_copies = require("rille.tasks.control.env.gym_copies").read(source:sub(5))
  elseif source:match("%.so[.%d]*$") then
    fields, new_copies = CCopies.read(CCopies.exported_by(source))
  else
    fields, new_copies = LuaCopies.read(run_file(source))
  end
  local self = spaces.of(fields) --[[@as rille.EnvDefinition]]
  self.max_steps = check.integer(fields.max_steps, "max_steps, an episode's time limit,", 1)
  self.new_copies = new_copies
  return setmetatable(self, Definition)
end

--- `source` is anything that `load` takes, or a rille_env_definition.
---@param source any
---@param name string for messages
---@return rille.EnvDefinition
function definition.of(source, name)
  if getmetatable(source) == Definition then
    return source
  end
  local self = errors.at(name, read, source)
  self.name = name
  return self
end

--- `source` is a name in `rille.app` or a built-in one, `gym:ID`, the path of a Lua file or a shared library, or a
--- table such as a file returns.
---@param source string|table
---@return rille.EnvDefinition
function definition.load(source)
  if type(source) == "table" then
    return definition.of(source, "the environment")
  elseif type(source) ~= "string" then
    errors.raise("an environment is a name, a path or a table, got %s", check.describe(source))
  end
  local name = "the environment " .. source
  if app[source] ~= nil then
    return definition.of(check.type(app[source], "table", "the environment rille.app." .. source), name)
  elseif not (MODULES[source] or source:find("^gym:")) and fs.kind(source) ~= "file" then
    local names = table.concat(definition.NAMES, ", ")
    errors.raise('no file or built-in environment named "%s"; built in: %s; for Gymnasium, write gym:ID', source, names)
  end
  return definition.of(source, name)
end

return definition
