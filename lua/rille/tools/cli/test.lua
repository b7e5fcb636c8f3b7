--- `rille test`: busted inside the host. The whole runner is one task, so specs can wait.
local errors = require("rille.base.errors")
local host = require("rille.host")

local test = {}

--- Busted forgets the modules that a spec file loaded, which would give each file its own copy of our state.
local function preload_modules()
  for path in pairs(host.files) do
    local name = path:match("^lua/(.*)%.lua$")
    if name then
      require((name:gsub("/init$", ""):gsub("/", ".")))
    end
  end
end

---@param arguments string[]
---@return integer status
function test.run(arguments)
  local found, compatibility = pcall(require, "busted.compatibility")
  if not found then
    errors.raise("rille test needs busted for Lua 5.1 (on Debian and Ubuntu: apt-get install lua-busted)")
  end
  preload_modules()
  -- Busted would memoise ffi.cdef, typeof and metatype, and end the process when it is done.
  package.loaded["busted.luajit"] = function() end
  local exit = {}
  compatibility.exit = function(failures)
    exit.status = failures == 0 and 0 or 1
    error(exit)
  end
  _G.arg = arguments
  local ok, err = pcall(require("busted.runner"), { standalone = false })
  if not ok and err ~= exit then
    error(err, 0)
  end
  return exit.status or 0
end

return test
