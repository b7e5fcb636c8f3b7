--- The options of environments, rollouts and networks, and the length of a run that follows from them.
local Folder = require("rille.train.run.folder")
local check = require("rille.base.check")
local env = require("rille.tasks.control.env")
local errors = require("rille.base.errors")
local fs = require("rille.base.fs")
local run = require("rille.train.run")

--- The defaults that depend on the environment. Pendulum's episodes all end together, so a shorter rollout would often
--- hold no swing-up, and the policy would forget it.
local DEFAULTS = { total_steps = 500000, envs = 64, horizon = 64 }
local OWN_DEFAULTS = {
  ["CartPole-v1"] = { total_steps = 130000 },
  ["Pendulum-v1"] = { envs = 20, horizon = 200 },
}

---@param text string
---@param key string
---@return string
local function with_defaults(text, key)
  local parts = { tostring(DEFAULTS[key]) }
  for _, name in ipairs(env.NAMES) do
    local own = (OWN_DEFAULTS[name] or {})[key]
    if own then
      table.insert(parts, name .. ": " .. own)
    end
  end
  return ("%s [%s]"):format(text, table.concat(parts, "; "))
end

-- stylua: ignore
---@type rille.Option[]
local OPTIONS = {
  { "env", "string", "CartPole-v1", table.concat(env.NAMES, ", ") .. ", gym:ID, a Lua file or a shared library",
    file = true },
  { "env-timeout", "number", 300, "Seconds for a step of all copies of gym:ID; 0: no limit", min = 0, max = 1e6 },
  { "total-steps", "integer", nil, with_defaults("Environment steps in all", "total_steps"), min = 0, max = 2 ^ 50 },
  { "steps", "integer", nil, "Rollouts in all, in place of --total-steps", min = 0, max = 2 ^ 31 },
  { "envs", "integer", nil, with_defaults("Copies of the environment", "envs"), min = 1, max = 2 ^ 20, fixed = true },
  { "horizon", "integer", nil, with_defaults("Steps of each copy in a rollout", "horizon"),
    min = 1, max = 2 ^ 20, fixed = true },
  { "minibatches", "integer", 4, "Updates in each pass over a rollout", min = 1 },
  { "width", "integer", 32, "Of each hidden layer of the actor and the critic", min = 1, max = 4096, fixed = true },
  { "layers", "integer", 2, "Hidden layers in each", min = 0, max = 64, fixed = true },
  { "normalize", { "on", "off" }, "on", "Scale observations by their running mean and deviation", fixed = true },
  { "eval-episodes", "integer", 100, "Greedy episodes in an evaluation", min = 1 },
  { "graph-capture", { "on", "off" }, "on", "Replay the policy and the loss from C; the bits are the same" },
  { "threads", "integer", 1, "CPU threads; more pay off with wider layers", min = 1, max = 1024 },
}

--- Whether --steps decides the run's length. A config.json holds both, so what was changed since counts.
---@param options table<string, any>
---@return boolean
local function steps_decide(options)
  local flags = options._run.flags
  if flags.steps and flags.total_steps then
    errors.usage("give --total-steps or --steps, not both")
  elseif flags.steps or flags.total_steps or not options.steps then
    return flags.steps ~= nil
  end
  local path = options.out .. "/config.json"
  return not options.total_steps or fs.kind(path) ~= nil and Folder.read_record(path).steps ~= options.steps
end

--- As `rille.run.options`, with the options of environments and policies, and both `steps` and `total_steps` set.
---@param arguments string[]
---@param description string
---@param ... rille.Option[]
---@return table<string, any>
return function(arguments, description, ...)
  local options = run.options(arguments, description, OPTIONS, ...)
  local is_by_steps = steps_decide(options)
  for key, default in pairs(DEFAULTS) do
    options[key] = options[key] or (OWN_DEFAULTS[options.env:gsub("^gym:", "")] or {})[key] or default
  end
  local rollout_size = options.envs * options.horizon
  if rollout_size > 2 ^ 28 then
    errors.usage("--envs times --horizon is %d, but a rollout holds at most %d steps", rollout_size, 2 ^ 28)
  elseif 2 * options.minibatches > rollout_size then
    errors.usage("--minibatches is %d, but each needs two of a rollout's %d steps", options.minibatches, rollout_size)
  elseif is_by_steps then
    options.total_steps = options.steps * rollout_size
  end
  options.steps = math.ceil(options.total_steps / rollout_size)
  errors.as_usage(check.integer, options.steps, "the number of rollouts", 0, 2 ^ 31)
  return options
end
