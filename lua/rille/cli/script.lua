--- `rille -e`, `rille run` and `rille new`.
local check = require("rille.check")
local errors = require("rille.errors")
local fs = require("rille.fs")
local gpu = require("rille.gpu")
local host = require("rille.host")

local script = {}

---@param name string
---@return string source
local function builtin_recipe(name)
  local source = host.files["recipes/" .. name .. ".lua"]
  if not source then
    local names = {}
    for path in pairs(host.files) do
      names[#names + 1] = path:match("^recipes/([%w_]+)%.lua$")
    end
    table.sort(names)
    errors.usage(
      'no file or built-in recipe named "%s"; did you mean "%s"? Built in: %s',
      name,
      check.nearest(name, names),
      table.concat(names, ", ")
    )
  end
  return source
end

---@param source string
---@param chunk_name string
---@param arguments string[]
local function execute(source, chunk_name, arguments)
  local chunk, message = load(source, chunk_name)
  if not chunk then
    return errors.raise("%s", message)
  end
  _G.rille, _G.arg = require("rille"), arguments
  chunk(unpack(arguments))
  gpu.block() -- or a fault after the last read would be lost
end

---@param arguments string[]
function script.evaluate(arguments)
  local code = table.remove(arguments, 1)
  if not code then
    errors.usage("-e needs a chunk of Lua, as in: rille -e 'print(rille.ones({ 2 }))'")
  end
  execute(code, "=(command line)", arguments)
end

---@param arguments string[]
---@return integer? status
function script.run(arguments)
  if arguments[1] == "-n" then
    local ranks = errors.as_usage(check.integer, tonumber(arguments[2] or "") or arguments[2], "-n", 1, 2 ^ 16)
    arguments = { unpack(arguments, 3) }
    if ranks > 1 and arguments[1] then
      return require("rille.dist.mpirun").run(ranks, arguments)
    end
  end
  local name = table.remove(arguments, 1)
  if not name or name:sub(1, 1) == "-" then
    errors.usage("run needs a Lua file or a built-in recipe first, as in: rille run grpo --help")
  end
  arguments[0] = name
  local kind = fs.kind(name)
  if kind and kind ~= "directory" or name:find("/", 1, true) or name:match("%.lua$") then
    execute(fs.read(name), "@" .. name, arguments)
  else
    execute(builtin_recipe(name), "=[rille] recipes/" .. name .. ".lua", arguments)
  end
end

---@param arguments string[]
function script.new(arguments)
  local name, path = arguments[1], arguments[2]
  if #arguments ~= 2 then
    errors.usage("new needs a built-in recipe and a file name, as in: rille new grpo mine.lua")
  end
  local source = builtin_recipe(name)
  if fs.kind(path) then
    errors.raise("%s exists already; choose another name", path)
  end
  fs.write(path, source)
  print(("Wrote %s. Run it with: rille run %s"):format(path, path))
end

return script
