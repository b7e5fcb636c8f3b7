--- The `rille` command: picks the subcommand, runs it as a task, and turns its outcome into an exit status.
local async = require("rille.async")
local check = require("rille.check")
local errors = require("rille.errors")
local launch = require("rille.dist.launch")
local terminal = require("rille.terminal")

local cli = {}

local USAGE = [[
Usage:
  rille                         start the REPL
  rille -e CODE                 run a chunk of Lua
  rille run RECIPE [options]    run a Lua file, or a built-in recipe (add --help for its options)
  rille run -n N RECIPE ...     run either as N ranks on this machine
  rille new RECIPE FILE         copy a built-in recipe for editing
  rille report RUN...           write report.html in the first run folder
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
  report = lazily("rille.report", "run"),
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
    return require("rille.repl").run()
  end
  if not COMMANDS[name] then
    local nearest = check.nearest(name, { "run", "new", "report", "test", "doctor", "-e", "--version", "--help" })
    errors.usage('unknown command "%s"; did you mean "%s"?\n%s', name, nearest, USAGE)
  end
  return async.run(COMMANDS[name], arguments)
end

--- How a command ended. With status 0 the text is for stdout.
---@alias rille.Ending { status: integer, text: string }

---@param ok boolean
---@param result any
---@return rille.Ending
local function ending_of(ok, result)
  local flushed, cause = io.stdout:flush()
  if not ok then
    return { status = errors.status(result) or 1, text = errors.describe(result) }
  elseif not flushed then
    return { status = 1, text = "cannot write the output: " .. cause }
  end
  return { status = result or 0, text = "" }
end

---@param ending rille.Ending
local function show(ending)
  if ending.text ~= "" and ending.status == 0 then
    print(ending.text)
    io.stdout:flush()
  elseif ending.text ~= "" then
    terminal.alert("rille: %s", ending.text)
  end
end

--- Has the runs that are still in the background save their steps.
local function stop_background_runs()
  local BackgroundRun = package.loaded["rille.run.background"]
  for _, run in ipairs(BackgroundRun and BackgroundRun.stop_all() or {}) do
    run:await()
  end
end

---@param arguments string[]
---@return integer status
function cli.main(arguments)
  launch.claim_rank()
  async._shared().on_line = nil -- an application that runs the command asks for its printing
  async.defer_interrupts(nil)
  local ending = ending_of(xpcall(dispatch, errors.trace, arguments))
  local after = ending_of(xpcall(stop_background_runs, errors.trace))
  ending = ending.status == 0 and after.status ~= 0 and after or ending
  if launch.is_rank() then
    return require("rille.dist.farewell").leave(ending, show)
  end
  show(ending)
  return ending.status
end

return cli
