--- The calls of rille.h. host/embed/entry.c calls this module with a call's name and arguments, from outside all tasks.
local BackgroundRun = require("rille.tools.background")
local app = require("rille.base.app")
local async = require("rille.base.async")
local callbacks = require("rille.tools.embed.callbacks")
local check = require("rille.base.check")
local definition = require("rille.tasks.control.env.definition")
local errors = require("rille.base.errors")
local ffi = require("ffi")
local gpu = require("rille.tensor.gpu")
local handle = require("rille.tensor.handle")
local native = require("rille.base.native")
local recipe = require("rille.tools.recipe")
local scheduler = require("rille.base.async.scheduler")
local terminal = require("rille.base.terminal")
local uv = require("luv")
local values = require("rille.tools.embed.values")

local C = native.C

--- How long the host keeps an attached loop from the application's other handles.
local TURN_SECONDS = 0.02

--- Each returns a status, or nothing for RILLE_OK.
---@type table<string, fun(...): integer?>
local calls = {}

---@type { metrics?: fun(line: table, run: string), message?: fun(line: string), result?: rille.Anchors }
local held = {}

---@param line string
local function on_line(line)
  if held.message then
    held.message(line)
  end
end

--- An interrupt from the callback stops the run after this very step.
---@param line table
---@param run? rille.BackgroundRun
local function on_metrics(line, run)
  if held.metrics then
    held.metrics(line, run and run._name or "")
  end
  if C.rille_interrupt_pending(native.host) > 0 then
    BackgroundRun.stop_all()
  end
end

---@generic T
---@param value T?
---@param what string
---@return T
local function given(value, what)
  return value or errors.usage("%s is NULL", what)
end

---@param name? string
---@return string
local function free_name(name)
  if app[given(name, "the name")] ~= nil then
    errors.usage('the name "%s" is taken; rille_host_remove frees it', name)
  end
  return name --[[@as string]]
end

---@param name? string
---@return rille.BackgroundRun
local function run_named(name)
  local run = app[given(name, "the name")]
  return getmetatable(run) == BackgroundRun and run or errors.usage('no run is named "%s"', name)
end

--- Gives the first result of `fn(...)`, which may wait.
---@param fn function
---@param ... any
---@return any
local function as_task(fn, ...)
  return scheduler.call(function(...)
    async.check_interrupt()
    local result = fn(...)
    gpu.block() -- or a later call would get the blame for this one's fault
    return result
  end, ...)
end

---@param code? string
function calls.eval(code)
  as_task(recipe.compile(given(code, "the code"), "=(chunk)", {}))
end

---@param path? string
---@param count integer
---@param arguments? lightuserdata
---@param result? lightuserdata
function calls.call(path, count, arguments, result)
  local fn, list = _G, {} ---@type any, any[]
  for key in given(path, "the function's name"):gmatch("[^.]+") do
    fn = type(fn) == "table" and fn[key] or nil
  end
  if type(fn) ~= "function" and not (type(fn) == "table" and (getmetatable(fn) or {}).__call) then
    errors.usage("%s is %s, not a function", path, check.describe(fn))
  end
  for i = 1, errors.as_usage(check.integer, count, "the count of arguments", 0, 1000) do
    list[i] =
      values.read(ffi.cast("rille_value *", given(arguments, "the list of arguments")) + i - 1, "argument " .. i)
  end
  as_task(function()
    local value, anchors = assert(fn)(unpack(list, 1, count)), {}
    if result then
      values.write(ffi.cast("rille_value *", result), value, anchors, path .. ": its result")
    end
    held.result = anchors
  end)
end

---@param name string
---@param path? string
---@param options? lightuserdata
---@return rille.BackgroundRun
local function start(name, path, options)
  local arguments, list = {}, ffi.cast("const char **", options) --[[@as any]]
  while options and list[#arguments] ~= nil do
    arguments[#arguments + 1] = ffi.string(list[#arguments])
  end
  return as_task(BackgroundRun.start, given(path, "the recipe"), arguments, name)
end

---@param run rille.BackgroundRun
---@return integer?
local function status_of(run)
  if run.status == "running" then
    return C.RILLE_RUNNING
  elseif run:await() == "stopped" then
    errors.interrupted(run.message)
  end
end

--- After an interrupt it waits on, for the checkpoint; after a second, it gives that up.
---@param run rille.BackgroundRun
---@return integer?
local function wait(run)
  local stop = BackgroundRun.stop_all ---@type function
  while run.status == "running" do
    local ok, err = xpcall(as_task, errors.trace, run._attend, run)
    if not ok and errors.status(err) ~= C.RILLE_INTERRUPTED then
      error(err, 0)
    elseif not ok then
      stop(run)
      stop = run.cancel
    end
  end
  return status_of(run)
end

---@param path? string
---@param options? lightuserdata
---@return integer?
function calls.run(path, options)
  return wait(start("", path, options))
end

---@param name string
---@param path? string
---@param options? lightuserdata
function calls.start(name, path, options)
  local old = app[given(name, "the name")]
  if getmetatable(old) ~= BackgroundRun or old.status == "running" then
    free_name(name)
  end
  app[name] = start(name, path, options)
end

---@param name? string
---@return integer?
function calls.status(name)
  return status_of(run_named(name))
end

---@param name? string
function calls.cancel(name)
  run_named(name):stop()
end

---@param name? string
---@return integer?
function calls.wait(name)
  return wait(run_named(name))
end

---@param seconds number
---@return boolean is_ready
local function work(seconds)
  if C.rille_interrupt_pending(native.host) > 0 then
    C.rille_interrupt_clear(native.host)
    BackgroundRun.stop_all()
  end
  local is_ready = scheduler.poll(seconds)
  scheduler.raise_unwatched()
  return is_ready
end

---@param seconds number
---@return integer?
function calls.poll(seconds)
  local is_ready = work(errors.as_usage(check.number, seconds, "poll: seconds", 0))
  return (is_ready or uv.loop_alive()) and C.RILLE_RUNNING or nil
end

--- For an attached loop, which has no caller to give a failure to.
---@param is_ready lightuserdata an int, to say whether the next turn should follow at once
function calls.take_turn(is_ready)
  uv.new_timer():close() -- a loop with no handle left would not turn, and its wake-up call would stay unread
  local ok, result = xpcall(work, errors.trace, TURN_SECONDS)
  ffi.cast("int *", is_ready)[0] = result and 1 or 0
  if not ok then
    terminal.alert("error: %s", errors.describe(result))
  end
end

---@param address? lightuserdata
---@param user_data? lightuserdata
function calls.on_metrics(address, user_data)
  held.metrics = address and callbacks.of_metrics(address, user_data)
end

---@param address? lightuserdata
---@param user_data? lightuserdata
function calls.on_message(address, user_data)
  held.message = address and callbacks.of_messages(address, user_data)
end

---@param name string
---@param address? lightuserdata
---@param user_data? lightuserdata
function calls.add_function(name, address, user_data)
  app[name] = callbacks.of_function(free_name(name), given(address, "the function"), user_data)
end

---@param name? string
---@param address? lightuserdata
---@param user_data? lightuserdata
function calls.add_reward(name, address, user_data)
  app[free_name(name)] = callbacks.of_reward(given(address, "the reward"), user_data)
end

---@param name string
---@param address? lightuserdata
function calls.add_env(name, address)
  local code = ffi.cast("const rille_env_definition *", given(address, "the definition")) --[[@as any]]
  app[name] = definition.of(ffi.new("rille_env_definition", code[0]), "the environment " .. free_name(name))
end

---@param name string
---@param buffer? lightuserdata
---@param release? lightuserdata
---@param owner? lightuserdata
function calls.lend(name, buffer, release, owner)
  local what = "lend: " .. free_name(name)
  app[name] = values.lent(ffi.cast("rille_buffer *", given(buffer, "the tensor")), what, release, owner):keep()
end

---@param name string
function calls.remove(name)
  local value = app[given(name, "the name")]
  if value == nil then
    errors.usage('nothing is named "%s"', name)
  elseif getmetatable(value) == BackgroundRun and value.status == "running" then
    errors.usage('"%s" is still running; cancel it and wait for it first', name)
  elseif handle.is_tensor(value) then
    value:free()
  end
  app[name], held.result = nil, nil
  collectgarbage() -- for views that are dropped but not yet freed
end

--- Takes the place of os.exit, since the process is the application's.
---@param status? boolean|integer
local function end_script(status)
  local is_success = status == nil or status == true or status == 0
  errors.repeat_here(is_success and "" or ("os.exit(%s)"):format(status), is_success and 0 or 1)
end

---@param name string
---@param ... any
---@return integer status
---@return string? error
return function(name, ...)
  local shared = async._shared()
  shared.on_line, shared.on_metrics = on_line, on_metrics
  _G.rille = require("rille")
  rawset(os, "exit", end_script)
  local ok, result = xpcall(calls[name], errors.trace, ...)
  if ok then
    return result or C.RILLE_OK
  end
  local status = errors.status(result) or C.RILLE_FAILED
  if status == C.RILLE_OK and result ~= "" then
    on_line(tostring(result)) -- as of --help
  elseif status == C.RILLE_INTERRUPTED and name ~= "status" and name ~= "wait" and name ~= "run" then
    C.rille_interrupt_clear(native.host)
    BackgroundRun.stop_all()
  end
  return status, errors.describe(result)
end
