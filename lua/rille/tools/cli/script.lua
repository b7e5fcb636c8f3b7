--- `rille -e`, `rille run` and `rille new`.
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local recipe = require("rille.tools.recipe")

local script = {}

---@param arguments string[]
function script.evaluate(arguments)
  local code = table.remove(arguments, 1)
  if not code then
    errors.usage("-e needs a chunk of Lua, as in: rille -e 'print(rille.ones({ 2 }))'")
  end
  _G.arg = arguments
  recipe.compile(code, "=(command line)", arguments)()
end

---@param arguments string[]
---@return integer? status
function script.run(arguments)
  if arguments[1] == "-n" then
    local ranks = errors.as_usage(check.integer, tonumber(arguments[2] or "") or arguments[2], "-n", 1, 2 ^ 16)
    arguments = { unpack(arguments, 3) }
    if ranks > 1 and arguments[1] then
      return require("rille.comm.mpirun").run(ranks, arguments)
    end
  end
  local name = table.remove(arguments, 1)
  if not name or name:sub(1, 1) == "-" then
    errors.usage("run needs a Lua file or a built-in recipe first, as in: rille run grpo --help")
  end
  _G.arg = arguments
  recipe.load(name, arguments)()
end

---@param arguments string[]
function script.new(arguments)
  local name, path = arguments[1], arguments[2]
  if #arguments ~= 2 then
    errors.usage("new needs a built-in recipe and a file name, as in: rille new grpo mine.lua")
  end
  local source = recipe.built_in(name)
  if fs.kind(path) then
    errors.raise("%s exists already; choose another name", path)
  end
  fs.write(path, source)
  print(("Wrote %s. Run it with: rille run %s"):format(path, path))
end

return script
