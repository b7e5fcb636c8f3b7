--- One process of the user's Python, which runs python/rille_worker. It has a session of its own, so Ctrl-C does not
--- reach it, and it is ended with its children. Requests go over a socket, so what it prints is only shown.
local async = require("rille.base.async")
local errors = require("rille.base.errors")
local ffi = require("ffi")
local fs = require("rille.base.fs")
local host = require("rille.host")
local json = require("rille.base.json")
local programs = require("rille.base.async.process")
local terminal = require("rille.base.terminal")
local uv = require("luv")
local watchdog = require("rille.base.async.watchdog")

--- One of `result`, `error` and `lost`.
---@class rille.PythonReply
---@field result? any
---@field error? string an exception with its traceback
---@field summary? string the exception alone
---@field lost? string how the process ended before it answered
---@field was_alone? boolean no other call was lost with it

---@class rille.PythonCall
---@field id integer
---@field lane "main"|"loop"|"thread"
---@field reply? rille.PythonReply
---@field waiters function[]
---@field is_given_up? boolean
---@field is_alive? boolean the process answered after the call was given up, so the call does not block it

---@class rille.PythonProcess
---@field has_ended? boolean or is being ended
---@field is_spoiled? boolean a call that was given up may have left threads or programs running
---@field on_answer? fun() called whenever it has sent something
---@field loaded table<string, any> what it has imported
---@field package id integer
---@field package child any libuv's handle, until the process has been waited for
---@field package socket any
---@field package their_end integer the socket's other descriptor
---@field package calls table<integer, rille.PythonCall> that have no reply
---@field package count integer of calls so far
---@field package killed_for? string
---@field package waiters function[] for its end
local Process = {}
Process.__index = Process

--- For a call to end once it is told to, and for the process to run its `atexit` functions.
local STOP_SECONDS, EXIT_SECONDS = 1, 5
local LONGEST_LINE = 2 ^ 16

ffi.cdef("int usleep(unsigned microseconds);")
local WNOHANG = 1

--- A host may be closed while a process runs. Its socket is closed by then, which tells it to end.
---@type table<integer, rille.PythonProcess> by id
local running = {}
Process._reaper = newproxy(true)
getmetatable(Process._reaper).__gc = function()
  for id, process in pairs(running) do
    ffi.C.close(process.their_end)
    local deadline = uv.hrtime() + (next(process.calls) and 0 or EXIT_SECONDS * 1e9)
    while ffi.C.waitpid(id, nil, WNOHANG) == 0 and uv.hrtime() < deadline do
      ffi.C.usleep(2000)
    end
    uv.kill(-id, "sigkill")
    ffi.C.waitpid(id, nil, 0)
  end
end

--- Reads a stream line by line. Gives a function that passes on an unfinished last line.
---@param stream any
---@param longest number bytes after which a line is passed on unfinished
---@param on_line fun(line: string)
---@return fun()
local function read_lines(stream, longest, on_line)
  local parts, length = {}, 0
  local function pass_on()
    local line = table.concat(parts)
    parts, length = {}, 0
    on_line(line)
  end
  stream:read_start(function(_, text)
    for part, ending in (text or ""):gmatch("([^\n]*)(\n?)") do
      table.insert(parts, part)
      length = length + #part
      if ending ~= "" or length > longest then
        pass_on()
      end
    end
  end)
  stream:unref()
  return function()
    if length > 0 then
      pass_on()
    end
  end
end

---@param descriptor integer
---@return any
local function stream_of(descriptor)
  local stream = assert(uv.new_pipe())
  stream:open(descriptor)
  return stream
end

--- Calls `fn` after that long, unless the process has ended.
---@param self rille.PythonProcess
---@param seconds number
---@param fn function
local function after(self, seconds, fn)
  local timer = assert(uv.new_timer())
  uv.update_time()
  timer:start(seconds * 1000, 0, function()
    -- Timers come before input in a turn of the loop, so a reply may be waiting.
    timer:start(10, 0, function()
      timer:close()
      if self.child then
        fn()
      end
    end)
  end)
  timer:unref()
end

---@param self rille.PythonProcess
---@param line string
local function hear(self, line)
  local is_json, reply = pcall(json.decode, line)
  local call = is_json and type(reply) == "table" and self.calls[reply.id]
  if not is_json then
    self:kill("wrote to its connection, on descriptor 3")
  elseif call and reply.is_alive then
    call.is_alive = true
    async._wake_all(call.waiters)
  elseif call then
    self.calls[reply.id] = nil
    call.reply = reply
    async._wake_all(call.waiters)
    if not (self.has_ended or next(self.calls)) then
      self.child:unref() -- or an idle process would hide a deadlock
    end
  end
end

---@param self rille.PythonProcess
---@param cause string
local function lose_calls(self, cause)
  local calls = self.calls
  self.calls = {}
  local was_alone = next(calls, (next(calls))) == nil
  for _, id in ipairs(json.keys(calls)) do
    calls[id].reply = { lost = cause, was_alone = was_alone }
    async._wake_all(calls[id].waiters)
  end
end

--- The worker's modules, by name.
---@return table<string, string>
local function sources()
  local found = {}
  for path, text in pairs(host.files) do
    local name = path:match("^python/rille_worker/(.*)%.py$")
    if name then
      found["rille_worker." .. name] = text
    end
  end
  return found
end

---@param shared rille.Shared whose folder it starts in, and where its output goes
---@return rille.PythonProcess
function Process.start(shared)
  watchdog.start()
  local interpreter = os.getenv("RILLE_PYTHON") or ""
  interpreter = interpreter == "" and "python3" or interpreter
  local self = setmetatable({ calls = {}, count = 0, loaded = {}, waiters = {} }, Process)
  local ends, printed = assert(uv.socketpair()), assert(uv.pipe({ nonblock = false }, { nonblock = false }))
  local output = stream_of(printed.read)
  self.socket, self.their_end = stream_of(ends[1]), ends[2]
  local function close_streams()
    for _, stream in ipairs({ output, self.socket }) do
      if not stream:is_closing() then
        stream:close()
      end
    end
    uv.fs_close(ends[2]) -- only now, so that writing to a process that has died raises no SIGPIPE
  end
  local flush = read_lines(output, LONGEST_LINE, function(line)
    terminal._relay(shared, line:gsub("\r+$", ""):match("[^\r]*$")) -- of a progress bar, its last state
  end)
  read_lines(self.socket, math.huge, function(line)
    hear(self, line)
    if self.on_answer then
      self.on_answer()
    end
  end)

  local no_input = assert(uv.fs_open("/dev/null", "r", 0))
  local settings = {
    args = { "-u", "-c", host.files["python/start.py"] },
    cwd = shared.folder,
    -- With another seed in each run, a set of strings would come in another order.
    env = programs.environment({ PYTHONHASHSEED = os.getenv("PYTHONHASHSEED") or "0" }),
    stdio = { no_input, printed.write, printed.write, ends[2] },
    detached = true,
  }
  local path, forget = interpreter:find("/") and fs.locate(interpreter) or interpreter, nil
  local child, id = uv.spawn(path, settings, function(status, signal)
    uv.kill(-self.id, "sigkill")
    assert(forget)()
    self.child:close()
    self.has_ended, self.child, running[self.id] = true, nil, nil
    flush()
    close_streams()
    local how = signal == 0 and "ended with status " .. status or "was ended by signal " .. signal
    lose_calls(self, ("%s %s"):format(interpreter, self.killed_for or how))
    async._wake_all(self.waiters)
  end)
  uv.fs_close(no_input)
  uv.fs_close(printed.write)
  if not child then
    close_streams()
    errors.raise("cannot start %s: %s; name your Python in RILLE_PYTHON", interpreter, id)
  end
  self.child = child
  self.id = id --[[@as integer]]
  running[self.id] = self
  forget = watchdog.watch(self.id, false)
  self.socket:write(json.encode(sources()) .. "\n")
  return self
end

--- Sends a request, as python/rille_worker/server.py describes it.
---@param request table
---@return rille.PythonCall
function Process:send(request)
  self.count = self.count + 1
  request.id = self.count
  self.socket:write(json.encode(request) .. "\n")
  local call = { id = request.id, lane = request.lane, waiters = {} }
  self.calls[call.id] = call
  self.child:ref()
  return call
end

--- Whether any call is under way, but for those that are given up and known to block nothing.
---@return boolean
function Process:is_busy()
  for _, call in pairs(self.calls) do
    if not call.is_alive then
      return true
    end
  end
  return false
end

--- Tells a call to end, and kills the process if the call blocks it. A thread cannot be ended, but blocks no other.
---@param call rille.PythonCall
function Process:give_up(call)
  call.is_given_up, self.is_spoiled = true, true
  if self.has_ended then
    return
  end
  self.socket:write(json.encode({ cancel = call.id, lane = call.lane }) .. "\n")
  after(self, STOP_SECONDS, function()
    if not (call.reply or call.is_alive) then
      self:kill("was killed, since a call in it did not stop")
    end
  end)
end

---@param cause string follows the interpreter's name in a message
function Process:kill(cause)
  if self.child then
    self.has_ended, self.killed_for = true, self.killed_for or cause
    self.child:ref()
    uv.kill(-self.id, "sigkill")
  end
end

--- Lets it end as after a script, or kills it if it is in a call.
function Process:stop()
  if next(self.calls) then
    self:kill("was stopped")
  elseif not self.has_ended then
    self.has_ended = true
    self.child:ref()
    self.socket:close()
    after(self, EXIT_SECONDS, function()
      self:kill("was stopped")
    end)
  end
end

--- Waits until it is gone.
function Process:await_end()
  while self.child do
    async._wait_in(self.waiters)
  end
end

return Process
