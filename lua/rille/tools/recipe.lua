--- Finds a recipe, built in or in a file, and makes a function of it.
local async = require("rille.base.async")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local gpu = require("rille.tensor.gpu")
local host = require("rille.host")

local recipe = {}

---@param name string
---@return string source
function recipe.built_in(name)
  local source = host.files["recipes/" .. name .. ".lua"]
  if not source then
    local names = require("rille.train.run.built_in").names()
    local text = 'no file or built-in recipe named "%s"; did you mean "%s"? Built in: %s'
    errors.usage(text, name, check.nearest(name, names), table.concat(names, ", "))
  end
  return source
end

--- A function that runs the source with these arguments.
---@param source string
---@param chunk_name string
---@param arguments string[]
---@param globals? table
---@return fun()
function recipe.compile(source, chunk_name, arguments, globals)
  local chunk, message = load(source, chunk_name, nil, globals or _G)
  if not chunk then
    errors.raise("%s", message)
  end
  _G.rille = require("rille")
  return function()
    assert(chunk)(unpack(arguments))
    gpu.block() -- or a fault after the last read would be lost
  end
end

local function stop_python()
  local worker = async._shared().python
  if worker then
    worker:stop()
  end
end

--- Calls `fn(...)`, which may run a user's rewards and episodes. Their Lua finds `rille`; their Python ends with it.
---@param fn function
---@param ... any
---@return any ...
function recipe.with_user_code(fn, ...)
  _G.rille = require("rille")
  return errors.finally(stop_python, fn, ...)
end

--- As `compile`, for a file, or else the built-in recipe of that name.
---@param name string
---@param arguments string[] gets the name at 0
---@param globals? table
---@return fun()
function recipe.load(name, arguments, globals)
  arguments[0] = name
  local kind = fs.kind(name)
  local main
  if kind and kind ~= "directory" or name:find("/", 1, true) or name:match("%.lua$") then
    main = recipe.compile(fs.read(name), "@" .. name, arguments, globals)
  else
    main = recipe.compile(recipe.built_in(name), "=[rille] recipes/" .. name .. ".lua", arguments, globals)
  end
  return function()
    recipe.with_user_code(main)
  end
end

return recipe
