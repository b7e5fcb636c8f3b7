--- The methods of a model that need the layers above this one. lua/rille.lua fills them in.
---@type { chat: function }
local hooks = {} ---@diagnostic disable-line: missing-fields

return hooks
