--- The way into C: librille through the FFI, declared by the headers in host/include/ffi.
local errors = require("rille.base.errors")
local ffi = require("ffi")
local host = require("rille.host")

local native = {}

--- The functions and constants of the headers that are declared.
---@type any
native.C = setmetatable({}, {
  __index = function(C, name)
    C[name] = host.functions[name] and ffi.cast(name .. " *", host.functions[name]) or ffi.C[name]
    return C[name]
  end,
})

--- The path of a plug-in, or of a file in share/. Installed ones have a folder beside librille; in a build they lie
--- beside it themselves.
---@param file string
---@return string
function native.plugin_path(file)
  local beside = host.library:gsub("[^/]*$", "")
  local installed = require("luv").fs_realpath(beside .. "rille/")
  return (installed and installed .. "/" or beside) .. file
end

---@type table<string, boolean>
local declared = {}

--- The library does not export its private functions, so each becomes a type for its address to be cast to.
---@param start string of a declaration
---@param name string
---@return string?
local function as_type(start, name)
  return host.functions[name] and "\ntypedef " .. start
end

--- Declares a header and those of ours that it includes, each once.
---@param header string as an #include names it
local function include(header)
  if not declared[header] then
    declared[header] = true
    local text = host.files["host/include/" .. header] or host.files["kernels/include/" .. header]
    for included in text:gmatch('#include "([^"]+)"') do
      include(included)
    end
    text = text:gsub("#ifdef __cplusplus.-#endif", "")
    ffi.cdef((text:gsub("\n#[^\n]*", ""):gsub("\n(%l[^\n(]-(rille_[%w_]+)%()", as_type)))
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
