--- Lines from standard input, for the REPL and for `rille chat`: through the line editor, if that is a terminal.
local native = require("rille.base.native")
local terminal = require("rille.base.terminal")
local uv = require("luv")

local C = native.declare("line_editor")

local input = {}

--- Runs tasks until `is_over()`, and gives true; or until a SIGINT, and gives false.
---@alias rille.PromptWait fun(is_over: fun(): any): boolean

--- `read` gives a line, false for one that Ctrl-C dropped, or nil at the end; and whether a paste goes on after it.
---@class rille.LineSource
---@field read fun(self: rille.LineSource, prompt: string, wait: rille.PromptWait): string|false|nil, boolean?
---@field close fun(self: rille.LineSource)

local PIPE_MILLISECONDS = 10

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
      local is_ready = wait(function()
        return C.rille_input_is_ready() == 1
      end)
      timer:stop()
      io.stderr:write(is_ready and "" or "\n")
      return is_ready and io.stdin:read("*l")
    end,
    close = function()
      timer:close()
    end,
  }
end

---@param is_lua boolean the lines are code, which Tab completes and the history file keeps
---@return rille.LineSource
---@return boolean is_interactive
function input.open(is_lua)
  local is_interactive = uv.guess_handle(0) == "tty"
  if is_interactive and uv.guess_handle(1) == "tty" and terminal.is_live() then
    return require("rille.tools.repl.editor").open(is_lua), true
  end
  return plain_lines(is_interactive), is_interactive
end

return input
