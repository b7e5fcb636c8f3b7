--- `require "rille"`: every public name. Submodules load on first use, which keeps start-up short.
---@class rille
local rille = { version = require("rille.host").version }

local SUBMODULES = { async = true, data = true, hub = true, json = true, template = true, tokenizer = true }

return setmetatable(rille, {
  __index = function(_, name)
    if SUBMODULES[name] then
      rille[name] = require("rille." .. name)
      return rille[name]
    end
  end,
})
