--- An HTTP server on the loop. Each request is a task, which is cancelled when its client leaves.
local async = require("rille.base.async")
local errors = require("rille.base.errors")
local ffi = require("ffi")
local native = require("rille.base.native")
local terminal = require("rille.base.terminal")
local uv = require("luv")

native.declare("server")

---@class rille.HttpServer
---@field url string
---@field package handle? ffi.cdata* nil once it is closed
---@field package answer fun(request: rille.HttpRequest)
---@field package requests table<number, rille.HttpRequest> by the address of their exchange
---@field package draining table<uv.uv_tcp_t, uv.uv_timer_t>
---@field package drains integer
---@field package poll uv.uv_poll_t
---@field package timer uv.uv_timer_t
---@field package wake function the task that drives it
---@field package shared rille.Shared
local Server = { MOST_BODY_BYTES = 4 * 2 ^ 20 }
Server.__index = Server

---@class rille.HttpRequest
---@field method string
---@field path string
---@field has_responded? boolean
---@field package server rille.HttpServer
---@field package exchange? any nil once the server is closed
---@field package task rille.Task
---@field package wake? function
local Request = {}
Request.__index = Request

local IDLE_SECONDS = 120
local DRAIN_SECONDS, MOST_DRAINS = 5, 64

---@type any
local C

---@param exchange ffi.cdata*
---@return number
local function address_of(exchange)
  return tonumber(ffi.cast("uintptr_t", exchange)) --[[@as number]]
end

---@type fun(request: rille.HttpRequest)
local serve

---@param self rille.HttpServer
---@param exchange any
local function take_news(self, exchange)
  local request = self.requests[address_of(exchange)]
  if not request and exchange.is_closed then
    C.rille_server_finish(exchange, false)
  elseif not request then
    request = setmetatable({ server = self, exchange = exchange }, Request)
    request.method, request.path = ffi.string(exchange.method), ffi.string(exchange.path)
    request.task = async._spawn_apart(self.shared, serve, request)
    self.requests[address_of(exchange)] = request
  else
    if exchange.has_body and request.wake then
      request.wake()
    end
    if exchange.has_left or exchange.is_closed then
      -- As a task, so that the request has its turn first: a client that has only stopped sending gets a quick answer.
      async._spawn_apart(self.shared, request.task.cancel, request.task)
    end
  end
end

--- Does what is due, and never waits.
---@param self rille.HttpServer
local function drive(self)
  local milliseconds = C.rille_server_drive(self.handle)
  local exchange = C.rille_server_next(self.handle)
  while exchange ~= nil do
    take_news(self, exchange)
    exchange = C.rille_server_next(self.handle)
  end
  self.timer:stop()
  if milliseconds >= 0 then
    self.timer:start(milliseconds, 0, self.wake)
  end
end

function serve(request)
  local server = request.server
  local ok, err = false, nil
  if request.exchange and not request.exchange.is_closed then
    ok, err = xpcall(server.answer, errors.trace, request)
  end
  if err and not async.is_cancelled() then
    terminal.alert("warning: a request failed: %s", errors.describe(err))
  end
  if request.exchange then
    server.requests[address_of(request.exchange)] = nil
    C.rille_server_finish(request.exchange, ok and request.has_responded == true)
    drive(server)
  end
end

---@param name string
---@return string?
function Request:header(name)
  local value = self.exchange and C.rille_server_header(self.exchange, name)
  return value ~= nil and ffi.string(value) or nil
end

--- Waits for the body. One that is over the limit gives nil, and if its length is announced it is not read.
---@return string?
function Request:read()
  if (tonumber(self:header("Content-Length")) or 0) > Server.MOST_BODY_BYTES then
    return nil
  end
  C.rille_server_read_body(self.exchange)
  drive(self.server)
  while not self.exchange.has_body do
    async.wait(function(done)
      self.wake = done
    end)
  end
  local size = self.exchange.body_size
  if size <= Server.MOST_BODY_BYTES then
    return size > 0 and ffi.string(self.exchange.body, size) or ""
  end
end

---@param server rille.HttpServer
---@param socket uv.uv_tcp_t
local function end_drain(server, socket)
  server.draining[socket]:close()
  server.draining[socket] = nil
  server.drains = server.drains - 1
  socket:close()
end

--- Discards what a client still sends. Closing would reset its connection, and it would never read the response.
---@param self rille.HttpRequest
local function drain(self)
  local server = self.server
  local descriptor = server.drains < MOST_DRAINS and C.rille_server_copy_socket(self.exchange) or -1
  if descriptor < 0 then
    return
  end
  local socket, timer = assert(uv.new_tcp()), assert(uv.new_timer())
  server.draining[socket] = timer
  server.drains = server.drains + 1
  socket:open(descriptor)
  socket:read_start(function(_, bytes)
    if not bytes then
      end_drain(server, socket)
    end
  end)
  timer:start(1000 * DRAIN_SECONDS, 0, function()
    end_drain(server, socket)
  end)
end

--- Sends the response. Without a body it is a stream, which `write` adds to and which ends with the task.
---@param status integer
---@param headers string[] names and values in turn
---@param body? string
function Request:respond(status, headers, body)
  self.has_responded = true
  if not self.exchange then
    return
  elseif not self.exchange.has_body then
    drain(self)
  end
  local list = ffi.new("const char *[?]", #headers + 1)
  for i, text in ipairs(headers) do
    list[i - 1] = text
  end
  C.rille_server_respond(self.exchange, status, list, body and #body or -1)
  self:write(body or "")
end

---@param text string
function Request:write(text)
  if self.exchange then
    C.rille_server_write(self.exchange, text, #text)
    drive(self.server)
  end
end

local function load_plugin()
  local is_loaded, result = pcall(ffi.load, native.plugin_path("librille_server.so"))
  return is_loaded and result or errors.raise("the HTTP server's plug-in does not load: %s", result)
end

--- Starts to listen. It serves whenever the caller waits, until it is closed.
---@param address string numeric
---@param port integer 0 for any that is free
---@param answer fun(request: rille.HttpRequest)
---@return rille.HttpServer
function Server.open(address, port, answer)
  C = C or load_plugin()
  local bound = ffi.new("int[1]", port)
  local handle = C.rille_server_open(address, bound, Server.MOST_BODY_BYTES, IDLE_SECONDS)
  if handle == nil then
    local cause = uv.translate_sys_error(ffi.errno()):gsub("^%u+: ", "")
    errors.raise("cannot listen on port %d of %s: %s", port, address, cause)
  end
  local self = setmetatable({ answer = answer, requests = {}, draining = {}, drains = 0 }, Server)
  self.handle = ffi.gc(handle --[[@as ffi.cdata*]], C.rille_server_close)
  self.url = (address:find(":") and "http://[%s]:%d" or "http://%s:%d"):format(address, bound[0])
  self.shared = async._shared()
  self.poll, self.timer = assert(uv.new_poll(C.rille_server_descriptor(handle))), assert(uv.new_timer())
  local waiters = {}
  function self.wake()
    async._wake_all(waiters)
  end
  self.poll:start("r", self.wake)
  async._spawn_apart(self.shared, function()
    while self.handle do
      drive(self)
      async._wait_in(waiters)
    end
  end)
  return self
end

--- Cuts every connection, and cancels the tasks of their requests.
function Server:close()
  for _, request in pairs(self.requests) do
    request.exchange = nil
    request.task:cancel()
  end
  for socket in pairs(self.draining) do
    end_drain(self, socket)
  end
  self.poll:close()
  self.timer:close()
  C.rille_server_close(ffi.gc(self.handle, nil))
  self.handle = nil
  self.wake()
end

return Server
