--- `rille.app`: things that go by a name. `--reward NAME` and `--env NAME` look here first. An embedding application's
--- functions, rewards, environments, lent tensors and runs appear here, and Lua may add its own.
---@type table<string, any>
local app = {}

return app
