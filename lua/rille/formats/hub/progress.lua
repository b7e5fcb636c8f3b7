--- What a download shows on stderr: a bar on a terminal, and a plain line now and then anywhere else.
local terminal = require("rille.base.terminal")
local uv = require("luv")

local progress = {}

local BAR_CELLS = 20
local BAR_SECONDS, LINE_SECONDS = 0.1, 10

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
  terminal.say("Downloading %s%s%s", label, size, first > 0 and ", resuming at " .. progress.size(first) or "")
  local is_terminal = terminal.is_live()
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
      text = ("%3d%%  %s, %s left"):format(100 * bytes / total, text, terminal.duration((total - bytes) / rate))
    end
    if not is_terminal then
      return terminal.say("  %s", text)
    end
    local filled = total and math.floor(BAR_CELLS * bytes / total) or 0
    terminal.status("  [%s%s] %s", ("="):rep(filled), (" "):rep(BAR_CELLS - filled), text)
  end
end

return progress
