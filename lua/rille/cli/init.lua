--- The `rille` command: picks the subcommand, runs it as a task, and turns its outcome into an exit status.
local async = require("rille.async")
local check = require("rille.check")
local errors = require("rille.errors")
local terminal = require("rille.terminal")

local cli = {}

local USAGE = [[
Usage:
  rille                         start the REPL
  rille -e CODE                 run a chunk of Lua
  rille run RECIPE [options]    run a Lua file, or a built-in recipe (add --help for its options)
  rille run -n RANKS FILE ...   run a Lua file as several processes
  rille new RECIPE FILE         copy a built-in recipe for editing
  rille test [busted options]   run busted inside the host
  rille doctor                  show the kernels, threads and devices found
  rille --version]]

---@param module string
---@param name string
---@return fun(arguments: string[]): integer?
local function lazily(module, name)
  return function(arguments)
    return require(module)[name](arguments)
  end
end

local function show_usage()
  print(USAGE)
end

---@type table<string, fun(arguments: string[]): integer?>
local COMMANDS = {
  ["-e"] = lazily("rille.cli.script", "evaluate"),
  run = lazily("rille.cli.script", "run"),
  new = lazily("rille.cli.script", "new"),
  test = lazily("rille.cli.test", "run"),
  doctor = lazily("rille.cli.doctor", "run"),
  ["--version"] = function()
    print("rille " .. require("rille.host").version)
  end,
  ["--help"] = show_usage,
  ["-h"] = show_usage,
  help = show_usage,
}

---@param arguments string[]
---@return integer?
local function dispatch(arguments)
  local name = table.remove(arguments, 1)
  if not name then
    return require("rille.cli.repl").run()
  end
  if not COMMANDS[name] then
    local nearest = check.nearest(name, { "run", "new", "test", "doctor", "-e", "--version", "--help" })
    errors.usage('unknown command "%s"; did you mean "%s"?\n%s', name, nearest, USAGE)
  end
  return async.run(COMMANDS[name], arguments)
end

--- Ranks end together. One that has failed leaves at once, and the launcher then ends the others.
---@param ok boolean
---@param result any
---@return boolean ok
---@return any result
---@return string label for a message
local function leave_job(ok, result)
  local mpi = package.loaded["rille.dist.mpi"]
  if not (mpi and mpi.rank) then
    return ok, result, ""
  end
  local is_well = ok or errors.status(result) == 0
  if is_well then
    local has_ended, failure = xpcall(async.run, errors.trace, mpi.finish)
    is_well, ok, result = has_ended, ok and has_ended, failure or result
  end
  mpi.close(is_well)
  return ok, result, ("rank %d: "):format(mpi.rank)
end

---@param arguments string[]
---@return integer status
function cli.main(arguments)
  local ok, result, label = leave_job(xpcall(dispatch, errors.trace, arguments))
  local flushed, cause = io.stdout:flush()
  if ok and not flushed then
    terminal.alert("rille: cannot write the output: %s", cause)
    return 1
  elseif ok then
    return result or 0
  elseif errors.status(result) == 0 then
    if result ~= "" and require("rille.dist.launch").rank() == 0 then
      print(result)
    end
    return 0
  end
  terminal.alert("rille: %s%s", label, errors.describe(result))
  return errors.status(result) or 1
end

return cli
