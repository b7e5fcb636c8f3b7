--- The REPL. Each entry runs as a task, so it can wait, and an error or Ctrl-C returns to the prompt. Other tasks run
--- while a line is awaited.
local Family = require("rille.async.family")
local async = require("rille.async")
local errors = require("rille.errors")
local gpu = require("rille.gpu")
local native = require("rille.native")
local scheduler = require("rille.async.scheduler")
local show = require("rille.repl.show")
local terminal = require("rille.terminal")
local uv = require("luv")

local C = native.declare("line_editor")

local repl = {}

--- `read` gives a line, false for one that Ctrl-C dropped, or nil at the end. It waits by calling `wait`.
---@class rille.LineSource
---@field read fun(self: rille.LineSource, prompt: string, wait: fun(is_over: fun(): any)): string|false|nil
---@field close fun(self: rille.LineSource)

local INSTRUCTIONS_PER_LOOK, PIPE_MILLISECONDS = 10000, 10

--- Lines from a pipe or a file. The loop does not watch it, as that would make it non-blocking for all who share it.
---@param prompts boolean
---@return rille.LineSource
local function plain_lines(prompts)
  local timer = assert(uv.new_timer())
  io.stdin:setvbuf("no")
  return {
    read = function(_, prompt, wait)
      io.stderr:write(prompts and prompt or "")
      timer:start(PIPE_MILLISECONDS, PIPE_MILLISECONDS, uv.stop)
      wait(function()
        return C.rille_input_is_ready() == 1
      end)
      timer:stop()
      return io.stdin:read("*l")
    end,
    close = function()
      timer:close()
    end,
  }
end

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
    source = line and (source and source .. "\n" .. line or line) or nil
    local chunk, message, is_unfinished = compile(source or "")
    if source and not is_unfinished then
      return chunk, not chunk and message or nil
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
  if async._is_foreground() and coroutine.running() and debug.getinfo(2, "S").source:sub(1, 8) ~= "=[rille]" then
    async.check_interrupt()
    if Family.foreground.was_interrupted and not async.is_cancelled() then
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
  debug.sethook()
  C.rille_interrupt_clear(native.host)
  if not ok then
    error(err, 0)
  end
end

--- Prints what the annotations say of a function, a module, an object or a name.
---@param topic any
local function help(topic)
  terminal.print("%s", require("rille.help").text(topic))
end

---@param lines rille.LineSource
---@param is_interactive boolean
---@return integer status
local function converse(lines, is_interactive)
  local status = 0
  local function report(err, place)
    terminal.alert("%s%s", place or "", (errors.describe(err):gsub("\n\t%[[Cr][^\n]*", "")))
    status = is_interactive and 0 or 1
  end
  local function wait(is_over)
    repeat
      local ok, err = pcall(scheduler.turn_until, function()
        scheduler.raise_unwatched()
        return is_over()
      end)
      if not ok and Family.foreground.was_interrupted then
        error(err, 0) -- a signal, not a key
      elseif not ok then
        report(err, "in the background: ")
      end
    until ok
  end
  while true do
    local chunk, message = read_entry(function(prompt)
      return lines:read(prompt, wait)
    end)
    if not chunk and not message then
      return status
    end
    local ok, err = false, message
    if chunk then
      ok, err = pcall(evaluate, chunk, is_interactive)
    end
    if not ok and errors.status(err) == 130 and not is_interactive then
      error(err, 0)
    elseif not ok and errors.status(err) == 0 then
      terminal.print("%s", err) -- as of --help
    elseif not ok then
      report(err, errors.status(err) == 130 and "\n" or nil)
    end
  end
end

---@return integer status 1 if piped input had an error
function repl.run()
  _G.rille, _G.help = require("rille"), help
  local is_interactive = uv.guess_handle(0) == "tty"
  local has_editor = is_interactive and uv.guess_handle(1) == "tty" and terminal.is_live()
  if is_interactive then
    terminal.say("Rille %s. `rille` is loaded; try help(). Tab completes, and Ctrl-D leaves.", _G.rille.version)
  end
  local lines = has_editor and require("rille.repl.editor").open() or plain_lines(is_interactive)
  local ok, result = xpcall(converse, errors.trace, lines, is_interactive)
  lines:close()
  return ok and result or error(result, 0)
end

return repl
