--- Runs another program while other tasks go on. There is no shell, so no argument is ever taken for a command.
local async = require("rille.async")
local check = require("rille.check")
local errors = require("rille.errors")
local ffi = require("ffi")
local uv = require("luv")

local process = {}

local DEFAULT_LIMIT = 64 * 2 ^ 20

ffi.cdef("int waitpid(int id, int *status, int options);")
local waitpid = ffi.C.waitpid

--- The ids of the programs that run. A command may end while tasks still wait for some, and takes those along.
---@type table<integer, boolean>
local running = {}
process._reaper = newproxy(true)
getmetatable(process._reaper).__gc = function()
  for id in pairs(running) do
    uv.kill(id, "sigkill")
    waitpid(id, nil, 0) -- or it would stay a zombie for as long as an application lives
  end
end

---@class rille.ExecOptions
---@field input? string its standard input; empty by default
---@field cwd? string
---@field env? table<string, string|false> changes to the environment; false removes a variable
---@field limit? integer bytes of output, past which it is killed; 64 MiB by default

---@class rille.ExecResult
---@field status integer 128 + the signal, if one ended it
---@field stdout string
---@field stderr string
---@field truncated boolean its output passed the limit

---@param text any
---@param what string
---@return string
local function c_string(text, what)
  if check.type(text, "string", what):find("\0", 1, true) then
    errors.raise("%s holds a NUL byte, where it would be cut short", what)
  end
  return text
end

--- This process's variables with some changed, as uv.spawn takes them. False removes one.
---@param changes table<string, string|false>
---@return string[]
function process.environment(changes)
  local variables, list = uv.os_environ(), {}
  for name, value in pairs(changes) do
    variables[c_string(name, "exec: a variable's name")] = value and c_string(value, "exec: env." .. name) or nil
  end
  for name, value in pairs(variables) do
    list[#list + 1] = name .. "=" .. value
  end
  return list
end

---@param handle any
local function close(handle)
  if not handle:is_closing() then
    handle:close()
  end
end

--- Starts the program, and calls `done` with its result once it has ended and its output is read.
---@param program string
---@param settings table for uv.spawn
---@param input string
---@param limit integer
---@param done fun(result: rille.ExecResult)
---@return function stop
local function start(program, settings, input, limit, done)
  local pipes, output = { uv.new_pipe(), uv.new_pipe(), uv.new_pipe() }, { {}, {}, {} }
  local room = limit
  local status, child, failure
  local function finish_if_over()
    if status and pipes[2]:is_closing() and pipes[3]:is_closing() then
      close(pipes[1])
      local stdout, stderr = table.concat(output[2]), table.concat(output[3])
      done({ status = status, stdout = stdout, stderr = stderr, truncated = room < 0 })
    end
  end
  local function stop()
    if child and not status then
      child:kill("sigkill")
    end
    for _, pipe in ipairs(pipes) do
      close(pipe)
    end
  end

  settings.stdio = pipes
  child, failure = uv.spawn(program, settings, function(code, signal)
    status, running[child:get_pid()] = signal == 0 and code or 128 + signal, nil
    close(child)
    finish_if_over()
  end)
  if not child then
    stop()
    errors.raise("exec: cannot start %s%s: %s", program, settings.cwd and " in " .. settings.cwd or "", failure)
  end
  running[child:get_pid()] = true
  for stream = 2, 3 do
    pipes[stream]:read_start(function(_, text)
      if text then
        table.insert(output[stream], text:sub(1, room))
        room = room - #text
      else
        close(pipes[stream])
      end
      if room < 0 then
        stop()
      end
      finish_if_over()
    end)
  end
  pipes[1]:write(input, function()
    close(pipes[1])
  end)
  return stop
end

---@param command string[]
---@param options? rille.ExecOptions
---@return rille.ExecResult
function process.exec(command, options)
  options = check.options(options, { "input", "cwd", "env", "limit" }, "exec")
  local program, arguments = c_string(check.list(command, "exec: the command")[1], "exec: the program"), {}
  for i = 2, #command do
    arguments[i - 1] = c_string(command[i], "exec: argument " .. i - 1)
  end
  local settings = {
    args = arguments,
    cwd = options.cwd and c_string(options.cwd, "exec: cwd"),
    env = process.environment(check.type(options.env or {}, "table", "exec: env")),
    detached = not async._is_foreground(), -- out of reach of the terminal's Ctrl-C
  }
  local input = check.type(options.input or "", "string", "exec: input")
  local limit = check.integer(options.limit or DEFAULT_LIMIT, "exec: limit", 0)
  local was_stopping = async.interrupt_pending()
  local result = async.wait(function(done)
    return start(program, settings, input, limit, done)
  end)
  -- A terminal sends Ctrl-C to the program too, and a run that finishes its step must not learn from that failure.
  if result.status ~= 0 and async.interrupt_pending() and not was_stopping then
    errors.interrupted()
  end
  return result
end

return process
