---@meta rille.host
--- Built by host/embed/modules.c.

---@class rille.HostModule
---@field pointer lightuserdata the `rille_host *` that owns this Lua state
---@field version string
---@field library string the path of librille
---@field files table<string, string> the text of each embedded file, by its path in the source tree
---@field functions table<string, lightuserdata> the address of each function that host/include/ffi declares
---@field callback_error? any what a callback of the loop has raised
local host = {}

return host
