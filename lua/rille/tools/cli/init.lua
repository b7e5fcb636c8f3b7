--- The `rille` command: picks the subcommand, runs it as a task, and turns its outcome into an exit status.
local async = require("rille.base.async")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local launch = require("rille.base.launch")
local terminal = require("rille.base.terminal")

local cli = {}

local USAGE = [[
Usage:
  rille                         start the REPL
  rille -e CODE                 run a chunk of Lua
  rille run RECIPE [options]    run a Lua file, or a built-in recipe (add --help for its options)
  rille run -n N RECIPE ...     run either as N ranks on this machine
  rille new RECIPE FILE         copy a built-in recipe for editing
  rille report RUN...           write report.html in the first run folder
  rille eval MODEL... [options] score models side by side
  rille chat MODEL              talk to a model
  rille serve MODEL             serve a model over OpenAI's API
  rille export MODEL FILE.gguf  write a model for llama.cpp and Ollama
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
  ["-e"] = lazily("rille.tools.cli.script", "evaluate"),
  run = lazily("rille.tools.cli.script", "run"),
  new = lazily("rille.tools.cli.script", "new"),
  report = lazily("rille.tools.report", "run"),
  eval = lazily("rille.tools.eval", "run"),
  chat = lazily("rille.tools.cli.chat", "run"),
  serve = lazily("rille.tools.cli.serve", "run"),
  export = lazily("rille.tools.cli.export", "run"),
  test = lazily("rille.tools.cli.test", "run"),
  doctor = lazily("rille.tools.cli.doctor", "run"),
  ["--version"] = function()
    print("rille " .. require("rille.host").version)
  end,
  ["--help"] = show_usage,
  ["-h"] = show_usage,
  help = show_usage,
}

local NAMES =
  { "run", "new", "report", "eval", "chat", "serve", "export", "test", "doctor", "-e", "--version", "--help" }

---@param arguments string[]
---@return integer?
local function dispatch(arguments)
  local name = table.remove(arguments, 1)
  if not name then
    return require("rille.tools.repl").run()
  end
  if not COMMANDS[name] and (name:match("%.lua$") or require("rille.host").files["recipes/" .. name .. ".lua"]) then
    errors.usage('unknown command "%s"; did you mean "rille run %s"?', name, name)
  elseif not COMMANDS[name] then
    local nearest = check.nearest(name, NAMES)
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

---@return table<rille.BackgroundRun, boolean>
local function background_runs()
  local BackgroundRun = package.loaded["rille.tools.background"]
  return BackgroundRun and BackgroundRun._running() or {}
end

--- Has the runs that the command leaves in the background save their steps, all of them though one fails.
---@param others table<rille.BackgroundRun, boolean> from before the command
---@param ending rille.Ending
---@return rille.Ending
local function stop_background_runs(others, ending)
  local own = {}
  for run in pairs(background_runs()) do
    if not others[run] then
      own[#own + 1] = run
      run:stop()
    end
  end
  for _, run in ipairs(own) do
    local ok, err = xpcall(run.await, errors.trace, run)
    if not ok and ending.status == 0 then
      ending = ending_of(ok, err)
    elseif not ok then
      show(ending_of(ok, err))
    end
  end
  return ending
end

---@param arguments string[]
---@return integer status
function cli.main(arguments)
  launch.claim_rank()
  async._shared().on_line = nil -- an application that runs the command asks for its printing
  async.defer_interrupts(nil)
  local others = background_runs()
  local ending = stop_background_runs(others, ending_of(xpcall(dispatch, errors.trace, arguments)))
  if launch.is_rank() then
    return require("rille.comm.shutdown").leave(ending, show)
  end
  show(ending)
  return ending.status
end

return cli
