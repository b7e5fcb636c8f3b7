--- `require "rille"`: tensors, and the functions that make them. The other modules are its fields.
local autograd = require("rille.tensor.autograd")
local check = require("rille.base.check")
local device = require("rille.tensor.device")
local gpu = require("rille.tensor.gpu")
local model_hooks = require("rille.models.hooks")
local tensors = require("rille.tensor")

--- The public modules, and where each lives among the layers. They load on first use, which keeps start-up short.
local MODULES = {
  app = "base.app",
  async = "base.async",
  autograd = "tensor.autograd",
  control = "tasks.control",
  data = "formats.data",
  dist = "parallel",
  env = "tasks.control.env",
  flow = "tasks.flow",
  hub = "formats.hub",
  image = "formats.image",
  json = "base.json",
  kernels = "tensor.kernels",
  models = "models",
  nn = "nn",
  ops = "nn.ops",
  optim = "nn.optim",
  preferences = "tasks.text.preferences",
  rl = "tasks.text",
  rollout = "engine",
  run = "train.run",
  safetensors = "formats.safetensors",
  sft = "tasks.text.sft",
  template = "formats.jinja",
  terminal = "base.terminal",
  tokenizer = "formats.tokenizer",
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
  scope = require("rille.tensor.scope"),
  no_grad = autograd.no_grad,
  _MODULES = MODULES,
}
for name, fn in pairs(tensors) do
  rille[name] = fn
end

--- Starts a built-in recipe or a Lua file in the background, and returns once it has loaded what it needs. It trains
--- whenever the caller waits, as at the REPL's prompt, and shows nothing but warnings and its end. It has its own
--- thread count and default device. A recipe that never calls `run.start` runs to its end in this call.
---@param recipe string
---@param options? table<string, any> by key, as `max_new_tokens` for --max-new-tokens; a list repeats the option
---@return rille.BackgroundRun
local function spawn(recipe, options)
  local BackgroundRun = require("rille.tools.background")
  local arguments = BackgroundRun.arguments_of(check.type(options or {}, "table", "spawn: the options"))
  return BackgroundRun.start(check.type(recipe, "string", "spawn: the recipe"), arguments)
end

function model_hooks.chat(...)
  return require("rille.tasks.text.chat").answer(...)
end

--- `require("rille.rl")` gives the same as `rille.rl`.
for name, path in pairs(MODULES) do
  if name ~= path then
    package.preload["rille." .. name] = function()
      return rille[name]
    end
  end
end

---@type table<string, any>
return setmetatable(rille, {
  __index = function(_, name)
    if not MODULES[name] then
      return nil
    end
    local module = require("rille." .. MODULES[name])
    if name == "run" then
      module.spawn = spawn -- it runs recipes, so it lives above the rest of `run`
    end
    rille[name] = module
    return module
  end,
})
