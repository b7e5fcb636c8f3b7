--- What people see: results on stdout, and notes and one live status line on stderr. Control characters in model and
--- user text are shown as escapes, so they cannot steer the terminal. An application, a background run
--- or the REPL's prompt may take the lines in the terminal's place.
local async = require("rille.base.async")
local errors = require("rille.base.errors")
local utf8 = require("rille.base.utf8")
local uv = require("luv")

local terminal = {}

--- Returns to the start of the line and erases it. Empty while no status is shown.
local erase = ""
local is_muted = false

---@param format string
---@param ... any
---@return string
local function harmless(format, ...)
  local function escape(character)
    return ("\\x%02x"):format(character:byte(-1))
  end
  return (utf8.repair(format:format(...)):gsub("[%z\1-\8\11-\31\127]", escape):gsub("\194[\128-\159]", escape))
end

--- Whether stderr is a terminal that can redraw a line.
---@return boolean
function terminal.is_live()
  return not async._shared().on_line and uv.guess_handle(2) == "tty" and os.getenv("TERM") ~= "dumb"
end

--- Takes the status line off the screen.
function terminal.clear()
  if erase ~= "" then
    io.stderr:write(erase)
    erase = ""
  end
end

---@param shared rille.Shared
---@param stream file*
---@param line string
local function show(shared, stream, line)
  if shared.on_line then
    return shared.on_line(line)
  end
  terminal.clear()
  stream:write(line .. "\n")
  if stream == io.stdout then
    stream:flush()
  end
end

--- Shows a background run's line where its starter's notes go.
---@param shared rille.Shared the starter's
---@param line string
function terminal._relay(shared, line)
  show(shared, io.stderr, harmless("%s", line))
end

--- From now on only `alert` shows anything. For the ranks that leave the talking to another.
function terminal.mute()
  terminal.clear()
  is_muted = true
end

--- Replaces the status line, on a live terminal only. Wrapping is off, since a wrapped line could not be erased.
---@param format string
---@param ... any
function terminal.status(format, ...)
  if not is_muted and terminal.is_live() then
    erase = "\r\27[K"
    io.stderr:write(erase .. "\27[?7l" .. harmless(format, ...) .. "\27[?7h")
  end
end

--- A line on stderr, even after `mute`.
---@param format string
---@param ... any
function terminal.alert(format, ...)
  show(async._shared(), io.stderr, harmless(format, ...))
end

--- A line on stderr.
---@param format string
---@param ... any
function terminal.say(format, ...)
  if not is_muted then
    terminal.alert(format, ...)
  end
end

--- A line on stdout.
---@param format string
---@param ... any
function terminal.print(format, ...)
  if not is_muted then
    show(async._shared(), io.stdout, harmless(format, ...))
  end
end

--- A piece of a line on stdout, shown at once. It raises if nobody reads that any more.
---@param text string of whole characters
function terminal.write(text)
  terminal.clear()
  io.stdout:write(harmless("%s", text))
  local ok, cause = io.stdout:flush()
  if not ok then
    errors.raise("cannot write the output: %s", cause)
  end
end

--- "1:05", or "2:01:05".
---@param seconds number
---@return string
function terminal.duration(seconds)
  seconds = math.ceil(seconds)
  local minutes = math.floor(seconds / 60)
  return minutes < 60 and ("%d:%02d"):format(minutes, seconds % 60)
    or ("%d:%02d:%02d"):format(minutes / 60, minutes % 60, seconds % 60)
end

--- The text in quotes on one line, cut to about `bytes`.
---@param text string
---@param bytes integer
---@return string
function terminal.quoted(text, bytes)
  return '"' .. utf8.shortened(text, bytes):gsub("\n", "\\n") .. '"'
end

return terminal
