---@meta luv
--- The language server ships luv's types as the class `uv` (see .luarc.json). This gives them the module's name and
--- corrects those that are wrong.

---@class luv: uv
---@field fs_lstat fun(path: string): uv.fs_stat.result?, string?
local uv = {}

return uv
