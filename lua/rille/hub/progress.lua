--- What a download shows on stderr: a bar on a terminal, and a plain line now and then anywhere else.
local uv = require("luv")

local progress = {}

local BAR_CELLS = 20
local BAR_SECONDS, LINE_SECONDS = 0.1, 10

--- Returns to the start of the line and erases it. Empty while no bar is drawn.
local erase = ""

---@param format string
---@param ... any
function progress.say(format, ...)
  io.stderr:write(erase .. format:format(...) .. "\n")
  erase = ""
end

--- Takes the bar off the screen.
function progress.clear()
  io.stderr:write(erase)
  erase = ""
end

---@param bytes number
---@return string
function progress.size(bytes)
  if bytes < 1e6 then
    return bytes < 1e3 and ("%d B"):format(bytes) or ("%.1f kB"):format(bytes / 1e3)
  end
  return bytes < 1e9 and ("%.1f MB"):format(bytes / 1e6) or ("%.2f GB"):format(bytes / 1e9)
end

--- Announces a download, and returns the function that is told how many bytes are there.
---@param label string
---@param first integer bytes that an earlier download left
---@param total? integer
---@return fun(bytes: integer)
function progress.start(label, first, total)
  local size = total and (" (%s)"):format(progress.size(total)) or ""
  progress.say("Downloading %s%s%s", label, size, first > 0 and ", resuming at " .. progress.size(first) or "")
  local is_terminal = uv.guess_handle(2) == "tty" and os.getenv("TERM") ~= "dumb"
  local started = uv.hrtime() / 1e9
  local shown = started
  return function(bytes)
    local now = uv.hrtime() / 1e9
    if now - shown < (is_terminal and BAR_SECONDS or LINE_SECONDS) then
      return
    end
    shown = now
    local rate = math.max(bytes - first, 1) / (now - started)
    local text = ("%s, %s/s"):format(progress.size(bytes), progress.size(rate))
    if total then
      local left = math.ceil((total - bytes) / rate)
      text = ("%3d%%  %s, %d:%02d left"):format(100 * bytes / total, text, left / 60, left % 60)
    end
    if not is_terminal then
      return progress.say("  %s", text)
    end
    local filled = total and math.floor(BAR_CELLS * bytes / total) or 0
    erase = "\r\27[K"
    io.stderr:write(("%s  [%s%s] %s"):format(erase, ("="):rep(filled), (" "):rep(BAR_CELLS - filled), text))
  end
end

return progress
