--- The way into C: librille through the FFI, declared by the headers in host/include/ffi.
local errors = require("rille.errors")
local ffi = require("ffi")
local host = require("rille.host")

local native = {}

---@type any
native.C = ffi.load(host.library)

--- The path of a plug-in. Installed ones have a folder beside librille; in a build they lie beside it themselves.
---@param file string
---@return string
function native.plugin_path(file)
  local beside = host.library:gsub("[^/]*$", "")
  local installed = require("luv").fs_realpath(beside .. "rille/")
  return (installed and installed .. "/" or beside) .. file
end

---@type table<string, boolean>
local declared = {}

--- Declares a header and those of ours that it includes, each once.
---@param header string as an #include names it
local function include(header)
  if not declared[header] then
    declared[header] = true
    local text = host.files["host/include/" .. header] or host.files["kernels/include/" .. header]
    for included in text:gmatch('#include "([^"]+)"') do
      include(included)
    end
    ffi.cdef((text:gsub("\n#[^\n]*", "")))
  end
end

--- Declares host/include/ffi/NAME.h.
---@param name string
---@return any C the library's namespace
function native.declare(name)
  include("ffi/" .. name .. ".h")
  return native.C
end

native.declare("runtime")
native.host = ffi.cast("rille_host *", host.pointer)

--- Raises the message that C left if `status` is negative; otherwise returns it as a Lua number.
---@param status integer|ffi.cdata*
---@return integer
function native.check(status)
  if status < 0 then
    errors.raise("%s", ffi.string(native.C.rille_host_error(native.host)))
  end
  return tonumber(status) --[[@as integer]]
end

return native
