--- Runs another program while other tasks go on. There is no shell, so no argument is ever taken for a command.
local JobQueue = require("rille.base.async.job_queue")
local async = require("rille.base.async")
local check = require("rille.base.check")
local errors = require("rille.base.errors")
local ffi = require("ffi")
local fs = require("rille.base.fs")
local tables = require("rille.base.tables")
local uv = require("luv")
local watchdog = require("rille.base.async.watchdog")

local process = {}

local DEFAULT_LIMIT = 64 * 2 ^ 20

--- A reward's or an episode's program may run the model's code, whose output goes into the run's logs.
local WITHOUT_HUB_TOKEN = { HF_TOKEN = false, HUGGING_FACE_HUB_TOKEN = false }

local PIPES_PER_PROGRAM = 3
--- What a program that ends would give back: descriptors, or a place under the limit on processes.
local SHORTAGES = { EMFILE = true, ENFILE = true, EAGAIN = true }

ffi.cdef("int waitpid(int id, int *status, int options); int getdtablesize(void);")
local waitpid = ffi.C.waitpid

--- Half of the descriptors stay free for connections and checkpoints.
local queue = JobQueue.new(math.max(1, math.floor(ffi.C.getdtablesize() / 2 / PIPES_PER_PROGRAM)))

--- How to kill each program that runs, by its id. A command may end while tasks still wait for some.
---@type table<integer, fun(): boolean>
local running = {}
process._reaper = newproxy(true)
getmetatable(process._reaper).__gc = function()
  for id, kill in pairs(running) do
    if kill() then
      waitpid(id, nil, 0) -- or it would stay a zombie for as long as an application lives
    end
  end
end

---@class rille.ExecOptions
---@field input? string its standard input; empty by default
---@field cwd? string
---@field env? table<string, string|false> changes to the environment; false removes a variable
---@field limit? integer bytes of output, past which it is killed; 64 MiB by default
---@field terminal? boolean lets it open the terminal, to ask for a password; its children are then not killed with it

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

---@class rille.Program
---@field path string
---@field settings table for uv.spawn
---@field input string
---@field limit integer
---@field is_foreground boolean
---@field receive? fun(bytes: string)

--- Starts the program, and calls `done` with its result once it has ended and its output is read.
---@param program rille.Program
---@param done fun(result: rille.ExecResult)
---@return function? stop
---@return string? failure libuv's message
local function start(program, done)
  local pipes, output = { uv.new_pipe(), uv.new_pipe(), uv.new_pipe() }, { {}, {}, {} }
  local settings, room = program.settings, program.limit
  local status, child, id, forget
  local function finish_if_over()
    if running[id] and status and pipes[2]:is_closing() and pipes[3]:is_closing() then
      running[id] = nil
      close(pipes[1])
      if forget then
        forget()
      end
      local stdout, stderr = table.concat(output[2]), table.concat(output[3])
      done({ status = status, stdout = stdout, stderr = stderr, truncated = room < 0 })
    end
  end
  --- The group may outlive its leader. Gives whether that has yet to be waited for.
  local function kill()
    if settings.detached then
      uv.kill(-id, "sigkill")
    elseif not status then
      uv.kill(id, "sigkill")
    end
    return not status
  end
  local function stop()
    if running[id] then
      kill()
    end
    for _, pipe in ipairs(pipes) do
      close(pipe)
    end
    finish_if_over()
  end

  settings.stdio = pipes
  child, id = uv.spawn(program.path, settings, function(code, signal)
    status = signal == 0 and code or 128 + signal
    close(child)
    finish_if_over()
  end)
  if not child then
    stop()
    return nil, id --[[@as string]]
  end
  running[id] = kill
  forget = settings.detached and watchdog.watch(id --[[@as integer]], program.is_foreground)
  for stream = 2, 3 do
    pipes[stream]:read_start(function(_, text)
      if text and stream == 2 and program.receive then
        program.receive(text)
      elseif text then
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
  pipes[1]:write(program.input, function()
    close(pipes[1])
  end)
  return stop
end

--- Waits for the program's turn, and then for its end.
---@param program rille.Program
---@return rille.ExecResult
local function run(program)
  watchdog.start()
  local result, failure = async.wait(function(done)
    return queue:submit(function(release)
      local stop, message = start(program, function(result)
        done(result)
        release()
      end)
      if message and SHORTAGES[message:match("^%u+")] and queue.running > 0 then
        return nil
      end
      return stop, message
    end, function(message)
      done(nil, message)
    end)
  end)
  if not result then
    local folder = program.settings.cwd
    errors.raise("exec: cannot start %s%s: %s", program.path, folder and " in " .. folder or "", failure)
  end
  return result
end

---@param command string[]
---@param options? rille.ExecOptions
---@param receive? fun(bytes: string) takes the standard output piece by piece, without limit; it must not raise or wait
---@return rille.ExecResult
function process.exec(command, options, receive)
  options = check.options(options, { "input", "cwd", "env", "limit", "terminal" }, "exec")
  local path = c_string(check.list(command, "exec: the command")[1], "exec: the program")
  local arguments = {}
  for i = 2, #command do
    arguments[i - 1] = c_string(command[i], "exec: argument " .. i - 1)
  end
  local changes = check.type(options.env or {}, "table", "exec: env")
  if async.state().user_call then
    changes = tables.overlay(tables.overlay({}, WITHOUT_HUB_TOKEN), changes)
  end
  local was_stopping = async.interrupt_pending()
  local result = run({
    path = path,
    settings = {
      args = arguments,
      cwd = options.cwd and fs.locate(c_string(options.cwd, "exec: cwd")) or async._shared().folder,
      env = process.environment(changes),
      detached = not check.type(options.terminal or false, "boolean", "exec: terminal"),
    },
    input = check.type(options.input or "", "string", "exec: input"),
    limit = check.integer(options.limit or DEFAULT_LIMIT, "exec: limit", 0),
    is_foreground = async._is_foreground(),
    receive = receive,
  })
  -- Ctrl-C reaches the program too, and a run that finishes its step must not learn from that failure.
  if result.status ~= 0 and async.interrupt_pending() and not was_stopping then
    errors.interrupted()
  end
  return result
end

return process
