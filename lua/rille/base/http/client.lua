--- The host's one libcurl client on the loop. Its handles are luv's, so they close with the host, and they are active
--- only while a task waits, so an idle connection keeps no program alive.
local async = require("rille.base.async")
local ffi = require("ffi")
local native = require("rille.base.native")
local uv = require("luv")

local C = native.declare("http")

local client = {}

---@type ffi.cdata*, uv.uv_poll_t, uv.uv_timer_t
local handle, poll, timer
--- Transfers whose tasks wait, in the order in which they began to.
---@type { transfer: ffi.cdata*, done: function? }[]
local waiting = {}
--- Keeps a request's strings alive while C reads them; a struct's pointers do not.
local anchor = {} -- luacheck: ignore 241

local function drive()
  local milliseconds = C.rille_http_client_drive(handle)
  local still_waiting = {}
  for _, entry in ipairs(waiting) do
    if entry.done and C.rille_http_has_news(entry.transfer) then
      entry.done()
    elseif entry.done then
      still_waiting[#still_waiting + 1] = entry
    end
  end
  waiting = still_waiting
  timer:stop()
  if #waiting == 0 then
    poll:stop()
  elseif milliseconds >= 0 then
    timer:start(milliseconds, 0, drive)
  end
end

local function open()
  local result = ffi.new("rille_http_client *[1]")
  native.check(C.rille_http_client_create(native.host, result))
  handle = ffi.gc(result[0], C.rille_http_client_free)
  poll, timer = assert(uv.new_poll(C.rille_http_client_descriptor(handle))), assert(uv.new_timer())
end

--- The transfer must be given to rille_http_free.
---@param fields table those of a rille_http_request
---@return ffi.cdata* transfer
function client.start(fields)
  if not handle then
    open()
  end
  local result = ffi.new("rille_http_transfer *[1]")
  anchor[1] = fields
  local status = C.rille_http_start(native.host, result, handle, ffi.new("rille_http_request", fields))
  anchor[1] = nil
  native.check(status)
  return result[0]
end

--- Waits until the transfer has ended or has more of its body.
---@param transfer ffi.cdata*
function client.wait(transfer)
  async.wait(function(done)
    local entry = { transfer = transfer, done = done }
    waiting[#waiting + 1] = entry
    poll:start("r", drive)
    timer:start(0, 0, drive)
    return function()
      entry.done = nil
      timer:start(0, 0, drive)
    end
  end)
end

return client
