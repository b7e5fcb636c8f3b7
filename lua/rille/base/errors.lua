--- Errors for bad input. They are plain strings that point at the caller's line. The command prints them without a
--- traceback, which is kept for faults in code. No error shows more of a URL than its scheme, host and port.
local errors = {}

---@alias rille.ExitStatus 0|1|2|130
---@alias rille.ErrorNote { status: rille.ExitStatus?, traceback: string? }

-- Strings carry no tag, so recent messages are remembered in two generations.
local GENERATION_SIZE = 256
---@type table<string, rille.ErrorNote>, table<string, rille.ErrorNote>
local recent, older = {}, {}
local recent_count = 0

---@param message string
---@param note rille.ErrorNote
local function remember(message, note)
  if recent_count == GENERATION_SIZE then
    recent, older, recent_count = {}, recent, 0
  end
  recent[message] = note
  recent_count = recent_count + 1
end

---@param err any
---@return rille.ErrorNote
local function recall(err)
  return recent[err] or older[err] or {}
end

--- Here, and not where each message is made, since a URL can be given in the place of any name, path or value.
---@param message string
---@return string
local function without_secrets(message)
  return require("rille.base.http.address").hide_secrets(message) -- that module needs this one
end

---@param message string
---@param status rille.ExitStatus
local function throw(message, status)
  message = status == 0 and message or without_secrets(message)
  remember(message, { status = status })
  error(message, 0)
end

--- "file:line: " of the nearest frame outside Rille's own Lua.
---@return string
local function caller_position()
  local level = 3
  local frame = debug.getinfo(level, "Sl")
  while frame do
    if frame.currentline > 0 and frame.source:sub(1, 8) ~= "=[rille]" then
      return ("%s:%d: "):format(frame.short_src, frame.currentline)
    end
    level = level + 1
    frame = debug.getinfo(level, "Sl")
  end
  return ""
end

--- Raises a message that names the place and the cause, and if possible what to do.
---@param format string
---@param ... any
function errors.raise(format, ...)
  throw(caller_position() .. format:format(...), 1)
end

--- Raises a wrong use of the command line.
---@param format string
---@param ... any
function errors.usage(format, ...)
  throw(format:format(...), 2)
end

--- Raises the end of work that Ctrl-C asked for.
---@param message? string
function errors.interrupted(message)
  throw(message or "interrupted", 130)
end

--- Ends the command with success, after it prints `text`. The library never exits, so --help goes this way.
---@param text string
function errors.finished(text)
  throw(text, 0)
end

--- Raises what `describe` and `status` gave for an error in another process.
---@param description string
---@param status? rille.ExitStatus
function errors.repeat_here(description, status)
  throw(description, status or 1)
end

--- The exit status for an error raised by this module; nil for a fault in code.
---@param err any
---@return rille.ExitStatus?
function errors.status(err)
  return recall(err).status
end

--- A message without the position that `raise` would give it here.
---@param message string
---@return string
local function cause_of(message)
  local position = caller_position()
  return message:sub(1, #position) == position and message:sub(#position + 1) or message
end

--- The first result of `fn`, or nil and the cause if it raises bad input. Other errors pass through.
---@param fn function
---@param ... any
---@return any
---@return string?
function errors.attempt(fn, ...)
  local ok, result = xpcall(fn, errors.trace, ...)
  if ok then
    return result
  elseif errors.status(result) ~= 1 then
    error(result, 0)
  end
  return nil, cause_of(result)
end

--- Calls `fn`. If that raises bad input, raises it again with `place` in front of the cause.
---@param place string
---@param fn function
---@param ... any
---@return any result the first result of `fn`
function errors.at(place, fn, ...)
  local result, cause = errors.attempt(fn, ...)
  return cause and errors.raise("%s: %s", place, cause) or result
end

--- Calls `fn`. If that raises bad input, raises it again as wrong usage.
---@param fn function
---@param ... any
---@return any result the first result of `fn`
function errors.as_usage(fn, ...)
  local result, cause = errors.attempt(fn, ...)
  return cause and errors.usage("%s", cause) or result
end

---@param clean_up function
---@param ok boolean
---@param ... any
---@return any ...
local function conclude(clean_up, ok, ...)
  clean_up()
  if not ok then
    error((...), 0)
  end
  return ...
end

--- Calls `fn(...)`, and then `clean_up` however that ends, as try and finally do in Python.
---@param clean_up function
---@param fn function
---@param ... any
---@return any ...
function errors.finally(clean_up, fn, ...)
  return conclude(clean_up, xpcall(fn, errors.trace, ...))
end

--- A message handler for xpcall. It leaves the error as it is, and notes where a fault in code was first raised.
---@param err any
---@return any
function errors.trace(err)
  if type(err) == "string" and next(recall(err)) == nil then
    remember(err, { traceback = debug.traceback("", 2) })
  end
  return err
end

--- The error as people should see it: with its traceback if it is a fault in code.
---@param err any
---@return string
function errors.describe(err)
  local note = recall(err)
  return note.status and err or without_secrets(tostring(err)) .. (note.traceback or "")
end

return errors
