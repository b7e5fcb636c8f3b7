--- The REPL. Each entry runs as a task, so it can wait, and an error or Ctrl-C returns to the prompt. Other tasks run
--- while a line is awaited.
local async = require("rille.base.async")
local errors = require("rille.base.errors")
local gpu = require("rille.tensor.gpu")
local input = require("rille.tools.repl.input")
local native = require("rille.base.native")
local scheduler = require("rille.base.async.scheduler")
local show = require("rille.tools.repl.show")
local terminal = require("rille.base.terminal")

local C = native.declare("repl_signals")

local repl = {}

local INSTRUCTIONS_PER_LOOK = 10000

--- An expression if it can be one. A leading `local` is dropped, or its names would be gone by the next entry.
---@param source string
---@return function? chunk
---@return string? syntax_error
---@return boolean? is_unfinished
local function compile(source)
  local chunk, as_expression = load("return " .. source:gsub("^=", ""), "=stdin")
  local statements, message = load(source, "=stdin")
  chunk = chunk or statements and (load((source:gsub("^%s*local%s+", "")), "=stdin") or statements)
  return chunk, message, not chunk and ((as_expression .. "\n" .. message .. "\n"):find("'<eof>'\n") ~= nil)
end

--- Reads lines until they make an entry. Returns nil at the end of input.
---@param read fun(prompt: string): string|false|nil
---@return function? chunk
---@return string? syntax_error
local function read_entry(read)
  local source = nil
  while true do
    local line = read(source and ">> " or "> ")
    if line == nil then
      return nil, source and select(2, compile(source))
    end
    if line then
      source = source and source .. "\n" .. line or line
      local chunk, message, is_unfinished = compile(source)
      if not is_unfinished then
        return chunk, not chunk and message or nil
      end
    else
      source = nil -- Ctrl-C drops the whole entry
    end
  end
end

---@param ... any
local function print_results(...)
  local texts = {}
  for i = 1, select("#", ...) do
    texts[i] = show((select(i, ...)))
  end
  if texts[1] then
    terminal.print("%s", table.concat(texts, table.concat(texts):find("\n") and "\n" or "\t"))
  end
end

--- Lets Ctrl-C into a loop that neither waits nor computes with tensors. Rille's own code stops only where it chooses.
local function look_for_interrupt()
  if coroutine.running() and debug.getinfo(2, "S").source:sub(1, 8) ~= "=[rille]" then
    async.check_interrupt()
    if scheduler.current()._group.was_interrupted then
      -- A pcall in the loop has caught it, so it is raised at every instruction from now on.
      debug.sethook(look_for_interrupt, "", 1)
      errors.interrupted()
    end
  end
end

---@param chunk function
---@param is_interactive boolean
local function evaluate(chunk, is_interactive)
  if is_interactive then
    jit.off(chunk, true) -- compiled code calls no hook
    debug.sethook(look_for_interrupt, "", INSTRUCTIONS_PER_LOOK)
  end
  local ok, err = pcall(scheduler.call, function()
    print_results(chunk())
    gpu.block() -- or a later entry would get the blame for this one's fault
  end)
  scheduler.run_ready() -- its new tasks start, and its cancelled ones end
  debug.sethook()
  C.rille_interrupt_clear(native.host)
  if not ok then
    error(err, 0)
  end
end

--- Prints what the annotations say of a function, a module, an object or a name.
---@param ... any the topic, if there is one
local function help(...)
  local topic = ...
  if topic == nil and select("#", ...) > 0 then
    errors.raise('help: that value is nil; a class goes by its name, as in help("Trainer")')
  end
  terminal.print("%s", require("rille.tools.help").text(topic))
end

---@class rille.ReplState
---@field is_interactive boolean
---@field status integer
---@field has_exited? boolean

---@param state rille.ReplState
---@param err any
---@param place? string
local function report(state, err, place)
  if errors.status(err) == 0 and err ~= "" then
    terminal.print("%s", err) -- as of --help
  elseif errors.status(err) ~= 0 then
    terminal.alert("%s%s", place or "", (errors.describe(err):gsub("\n\t%[[Cr][^\n]*", "")))
    state.status = state.is_interactive and state.status or 1
  end
end

--- Ends the REPL after os.exit, and after a signal that is not a person's Ctrl-C.
---@param state rille.ReplState
---@param err any
local function leave_if_asked(state, err)
  if state.has_exited then
    errors.finished("")
  elseif C.rille_repl_is_terminated() ~= 0 or errors.status(err) == 130 and not state.is_interactive then
    errors.interrupted(errors.status(err) == 130 and err or nil)
  end
end

---@param state rille.ReplState
---@param lines rille.LineSource
local function converse(state, lines)
  local function wait(is_over)
    while true do
      local ok, err = pcall(scheduler.turn_until, function()
        scheduler.raise_unwatched()
        return state.has_exited or is_over()
      end)
      leave_if_asked(state, err)
      if ok or errors.status(err) == 130 then
        return ok
      end
      report(state, err, "in the background: ")
    end
  end
  while true do
    local chunk, message = read_entry(function(prompt)
      return lines:read(prompt, wait)
    end)
    if not chunk and not message then
      return
    end
    local ok, err = false, message
    if chunk then
      ok, err = pcall(evaluate, chunk, state.is_interactive)
    end
    leave_if_asked(state, err)
    if not ok then
      report(state, err, errors.status(err) == 130 and "\n" or nil)
    end
  end
end

--- A person's os.exit and signals leave by the ordinary way, which saves the runs and restores the terminal.
---@param state rille.ReplState
---@return fun() undo
local function guard_exits(state)
  local plain_exit = os.exit
  rawset(os, "exit", function(status)
    state.has_exited = true
    state.status = status == false and 1 or tonumber(status) or 0
    errors.finished("")
  end)
  C.rille_repl_take_signals(native.host)
  return function()
    C.rille_repl_return_signals()
    rawset(os, "exit", plain_exit)
  end
end

---@return integer status 1 if piped input had an error
function repl.run()
  _G.rille, _G.help = require("rille"), help
  local lines, is_interactive = input.open(true)
  local state = { is_interactive = is_interactive, status = 0 }
  local undo = state.is_interactive and guard_exits(state)
  if state.is_interactive then
    terminal.say("Rille %s. `rille` is loaded; try help(). Tab completes, and Ctrl-D leaves.", _G.rille.version)
  end
  local ok, err = xpcall(converse, errors.trace, state, lines)
  lines:close()
  if undo then
    undo()
  end
  C.rille_interrupt_clear(native.host)
  if not (ok or state.has_exited) then
    error(err, 0)
  end
  return state.status
end

return repl
