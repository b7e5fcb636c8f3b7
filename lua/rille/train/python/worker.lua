--- The user's Python for one run. Its process starts with the first call, and again after it has died or been killed.
local Process = require("rille.train.python.process")
local Slots = require("rille.train.rewards.slots")
local async = require("rille.base.async")
local digest = require("rille.base.digest")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local user_code = require("rille.train.user_code")

--- What `FILE.py[:NAME]` names.
---@class rille.PythonTarget
---@field key string by which requests refer to it
---@field title string in messages, such as "the reward a.py:f"
---@field name string in its file
---@field is_async boolean
---@field is_factory boolean it is a class, or a function without arguments
---@field package request table that loads it

---@class rille.PythonRequest
---@field handler string a function of python/rille_worker, such as "rewards.call"
---@field arguments table
---@field lane? "main"|"loop"|"thread" by default the main thread
---@field seed? integer for Python's and NumPy's global generators
---@field target? rille.PythonTarget that must have been loaded
---@field process? rille.PythonProcess that holds the state which it needs; in any other the call is lost

---@class rille.PythonWorker
---@field package shared rille.Shared
---@field package current? rille.PythonProcess
---@field package main_thread rille.Slots
---@field package last_on_main? rille.PythonCall
---@field package holds integer
---@field package stops integer
---@field package hashes table<string, string> of the files that it has loaded
local Worker = {}
Worker.__index = Worker

--- The worker of the running task's command, REPL or background run.
---@return rille.PythonWorker
function Worker.get()
  local shared = async._shared()
  shared.python = shared.python
    or setmetatable({ shared = shared, main_thread = Slots.new(1), holds = 0, stops = 0, hashes = {} }, Worker)
  return shared.python
end

--- A seed for Python that follows from these values.
---@param ... any
---@return integer
function Worker.seed(...)
  return tonumber("0x" .. digest.of("sha256", json.encode({ ... })):sub(1, 8)) --[[@as integer]]
end

--- Calls `fn(...)` while the timeouts around the running task stand still: it waits for others' code, not its own.
---@param fn function
---@param ... any
---@return any ...
function Worker.off_the_clock(fn, ...)
  local listeners = async.state().queue_listeners or {}
  local function hold(is_held)
    for _, on_queue in ipairs(listeners) do
      on_queue(is_held)
    end
  end
  hold(true)
  return errors.finally(function()
    hold(false)
  end, fn, ...)
end

--- What a call that was given up has left running ends with the process, as soon as that loses nothing.
---@param self rille.PythonWorker
local function retire_if_spoiled(self)
  local process = self.current
  if process and process.is_spoiled and self.holds == 0 and not process:is_busy() then
    process:kill("was killed, to end a call in it")
  end
end

---@param self rille.PythonWorker
---@param process rille.PythonProcess
---@param request rille.PythonRequest
---@param on_send? fun(call: rille.PythonCall)
---@return rille.PythonReply
local function exchange(self, process, request, on_send)
  if process.has_ended or request.process and request.process ~= process then
    return { lost = "Python has been restarted" }
  end
  local lane = request.lane or "main"
  local call =
    process:send({ handler = request.handler, arguments = request.arguments, lane = lane, seed = request.seed })
  if lane == "main" then
    self.last_on_main = call
  end
  if on_send then
    on_send(call)
  end
  errors.finally(function()
    if not call.reply then
      process:give_up(call)
    end
  end, function()
    while not call.reply do
      async._wait_in(call.waiters)
    end
  end)
  return call.reply
end

--- Waits for the main thread, which a call that was given up may still have.
---@param self rille.PythonWorker
local function take_main_thread(self)
  self.main_thread:acquire()
  local ok, err = pcall(function()
    while self.last_on_main and not self.last_on_main.reply do
      async._wait_in(self.last_on_main.waiters)
    end
  end)
  if not ok then
    self.main_thread:release()
    error(err, 0)
  end
end

--- The running process, with the target loaded. Call it with the main thread.
---@param self rille.PythonWorker
---@param target? rille.PythonTarget
---@return rille.PythonProcess
local function prepare(self, target)
  if self.current and self.current.has_ended then
    self.current:await_end()
  end
  if not self.current or self.current.has_ended then
    self.current = Process.start(self.shared)
    self.current.on_answer = function()
      retire_if_spoiled(self)
    end
  end
  local process = self.current --[[@as rille.PythonProcess]]
  if target and not process.loaded[target.key] then
    local reply = exchange(self, process, target.request)
    if not reply.result then
      errors.raise("%s does not load: %s", target.title, reply.error or reply.lost)
    end
    process.loaded[target.key] = reply.result
  end
  return process
end

--- Calls `fn` with the process when the main thread is free.
---@param self rille.PythonWorker
---@param target? rille.PythonTarget
---@param fn fun(process: rille.PythonProcess): any
---@return any
local function on_main_thread(self, target, fn)
  local stops = self.stops
  Worker.off_the_clock(take_main_thread, self)
  return errors.finally(function()
    self.main_thread:release()
  end, function()
    if self.stops ~= stops then
      errors.interrupted()
    end
    return fn(Worker.off_the_clock(prepare, self, target))
  end)
end

--- The running process, which is started if need be, with the target loaded.
---@param target? rille.PythonTarget
---@return rille.PythonProcess
function Worker:process(target)
  local process = self.current
  if process and not process.has_ended and (not target or process.loaded[target.key]) then
    return process
  end
  return on_main_thread(self, target, function(started)
    return started
  end)
end

--- Makes a request and waits for its reply. Waiting for its turn, or for imports, counts towards no timeout.
--- Cancelling the task stops the call.
---@param request rille.PythonRequest
---@param on_send? fun(call: rille.PythonCall)
---@return rille.PythonReply
function Worker:call(request, on_send)
  local stops = self.stops
  local reply
  if (request.lane or "main") == "main" then
    reply = on_main_thread(self, request.target, function(process)
      return exchange(self, process, request, on_send)
    end)
  else
    reply = exchange(self, self:process(request.target), request, on_send)
  end
  if self.stops ~= stops then -- a task that has outlived its run must not try again
    errors.interrupted()
  end
  return reply
end

--- Says that the process holds state that is costly to build again, until the function that this gives is called.
---@return fun()
function Worker:hold()
  self.holds = self.holds + 1
  return function()
    self.holds = self.holds - 1
    retire_if_spoiled(self)
  end
end

--- Imports a file, and finds what is named in it.
---@param kind "reward"|"episode"
---@param text string as in `a.py:name`
---@return rille.PythonTarget
function Worker:load(kind, text)
  local shown, name = user_code.python_file(text)
  ---@cast shown -nil
  if fs.kind(shown) ~= "file" then
    errors.usage("--%s: there is no file %s", kind, shown)
  end
  local path = assert(fs.real_path(shown))
  local hash = digest.file(path)
  if (self.hashes[path] or hash) ~= hash then -- it was edited, as at the REPL, and Python imports a file only once
    self:stop()
  end
  self.hashes[path] = hash
  local key = ("%s %s:%s"):format(kind, path, name or "")
  local arguments = { key = key, path = path, shown = shown, kind = kind, name = name }
  local target = { key = key, title = ("the %s %s"):format(kind, text) }
  target.request = { handler = "files.load", arguments = arguments, seed = 0 }
  for field, value in pairs(self:process(target).loaded[key]) do
    target[field] = value
  end
  return target
end

--- Ends the process, and waits for that. A later call starts another.
function Worker:stop()
  local process = self.current
  self.stops = self.stops + 1
  if process then
    process:stop()
    async._shielded(process.await_end, process)
  end
end

--- As `stop`, unless something is under way or held, which would be another run's.
function Worker:stop_if_idle()
  if self.current and self.holds == 0 and not self.current:is_busy() then
    self:stop()
  end
end

return Worker
