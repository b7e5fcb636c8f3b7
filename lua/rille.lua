--- `require "rille"`: tensors, and the functions that make them. The other modules are its fields.
local autograd = require("rille.autograd")
local device = require("rille.device")
local gpu = require("rille.gpu")
local tensors = require("rille.tensor")

--- Submodules load on first use, which keeps start-up short.
-- stylua: ignore
local SUBMODULES = {
  app = true, async = true, autograd = true, control = true, data = true, dist = true, env = true, flow = true,
  hub = true, image = true, json = true, kernels = true, models = true, nn = true, ops = true, optim = true, rl = true,
  rollout = true, run = true, safetensors = true, sft = true, template = true, tokenizer = true,
}

--- Waits for the GPU's work so far while other tasks run, and raises what went wrong in it.
local function synchronize()
  gpu.wait()
  gpu.block()
end

local rille = {
  synchronize = synchronize,
  --- Of this release, such as "0.1.0".
  version = require("rille.host").version,
  device = device.default,
  isa = device.isa,
  threads = device.threads,
  scope = require("rille.scope"),
  no_grad = autograd.no_grad,
}
for name, fn in pairs(tensors) do
  rille[name] = fn
end

---@type table<string, any>
return setmetatable(rille, {
  __index = function(_, name)
    if SUBMODULES[name] then
      rille[name] = require("rille." .. name)
      return rille[name]
    end
  end,
})
