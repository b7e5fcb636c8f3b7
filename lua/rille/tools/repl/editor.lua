--- Lines from a terminal: Lua's side of host/cli/line_editor.c.
local address = require("rille.base.http.address")
local async = require("rille.base.async")
local completion = require("rille.tools.repl.completion")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local native = require("rille.base.native")
local terminal = require("rille.base.terminal")
local uv = require("luv")

local C = native.declare("line_editor")

---@class rille.LineEditor: rille.LineSource
---@field package editor any
---@field package is_lua boolean
---@field package socket integer
---@field package watch any
---@field package packets string[] that are not yet handled
local Editor = {}
Editor.__index = Editor

--- Nil if there is no place for it.
---@return string?
local function history_path()
  local home = os.getenv("HOME")
  local state = (os.getenv("XDG_STATE_HOME") or ""):match("^/.*") or home and home .. "/.local/state"
  local path = os.getenv("RILLE_HISTORY") or state and state .. "/rille/history" or ""
  return path ~= "" and pcall(fs.make_folder, path:match("^(.+)/") or ".") and path or nil
end

--- Such a line can be recalled until the REPL ends, but is not saved: it has a URL with more than a host and a port, a
--- request's credentials or a token of the hub.
---@param line string
---@return boolean
local function may_hold_secret(line)
  local lower = line:lower()
  local has_token = lower:find("authorization") or lower:find("bearer ") or line:find("%f[%w]hf_" .. ("%w"):rep(20))
  local words = line:gsub("['%[%]]", '"') -- Lua has three kinds of quotes
  return has_token ~= nil or address.hide_secrets(words) ~= words
end

---@param is_lua boolean the lines are code, which Tab completes and the history file keeps
---@return rille.LineEditor
function Editor.open(is_lua)
  local editor = C.rille_editor_open(is_lua and history_path() or nil)
  if editor == nil then
    errors.raise("cannot start the line editor: out of memory, file descriptors or threads")
  end
  local socket = C.rille_editor_socket(editor)
  local fields = { editor = editor, is_lua = is_lua, socket = socket, watch = uv.new_poll(socket), packets = {} }
  return setmetatable(fields, Editor)
end

--- The socket does not block, and is full only while the terminal is slow.
---@param self rille.LineEditor
---@param kind integer
---@param text string
local function send(self, kind, text)
  local packet = string.char(kind) .. text:sub(1, C.RILLE_EDITOR_PACKET_BYTES - 1)
  while select(3, uv.fs_write(self.socket, packet)) == "EAGAIN" do
    uv.sleep(1)
  end
end

--- Shows what tasks print above the line that is being typed.
---@param self rille.LineEditor
---@return fun() undo
local function take_output(self)
  local shared, plain_print = async._shared(), _G.print
  function shared.on_line(line)
    send(self, C.RILLE_EDITOR_SHOW, line)
  end
  rawset(_G, "print", function(...)
    if not shared.on_line then
      return plain_print(...) -- someone has kept this function
    end
    local texts = { ... }
    for i = 1, select("#", ...) do
      texts[i] = tostring(texts[i])
    end
    shared.on_line(table.concat(texts, "\t"))
  end)
  return function()
    shared.on_line = nil
    rawset(_G, "print", plain_print)
  end
end

---@param self rille.LineEditor
---@param wait rille.PromptWait
---@return string packet that ends the line
local function answer_tabs(self, wait)
  while true do
    repeat -- a SIGINT is from before the editor took Ctrl-C as a key
    until wait(function()
      return self.packets[1]
    end)
    local packet = table.remove(self.packets, 1)
    if packet:byte() ~= C.RILLE_EDITOR_TAB then
      return packet
    end
    local ok, insertion, choices = true, "\t", nil
    if self.is_lua then
      ok, insertion, choices = pcall(completion.complete, packet:sub(2))
    end
    if ok and choices then
      terminal.alert("%s", choices)
    end
    send(self, C.RILLE_EDITOR_INSERT, ok and insertion or "")
  end
end

---@param prompt string
---@param wait rille.PromptWait
---@return string|false|nil
---@return boolean? is_pasting
function Editor:read(prompt, wait)
  terminal.clear()
  io.stdout:flush()
  self.watch:start("r", function()
    table.insert(self.packets, uv.fs_read(self.socket, C.RILLE_EDITOR_PACKET_BYTES) or nil)
  end)
  local undo = take_output(self)
  send(self, C.RILLE_EDITOR_READ, prompt)
  local ok, packet = xpcall(answer_tabs, errors.trace, self, wait)
  undo()
  self.watch:stop()
  if not ok then
    error(packet, 0)
  elseif packet:byte() == C.RILLE_EDITOR_DROPPED then
    return false
  elseif packet:byte() ~= C.RILLE_EDITOR_LINE and packet:byte() ~= C.RILLE_EDITOR_PASTED then
    return nil
  end
  local line = packet:sub(2)
  if line ~= "" and not may_hold_secret(line) then
    send(self, C.RILLE_EDITOR_SAVE, line)
  end
  return line, packet:byte() == C.RILLE_EDITOR_PASTED
end

function Editor:close()
  self.watch:close()
  C.rille_editor_close(self.editor)
end

return Editor
