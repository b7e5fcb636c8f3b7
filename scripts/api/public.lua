--- What is public: the modules of `rille`, what they hold, and every type that those mention. A name is left out if it
--- starts with "_", if it is marked `package` or `private`, or if its owner is in `ONLY` and does not list it.
local json = require("rille.base.json")
local rille = require("rille")
local sources = require("api.sources")

--- The public names of the modules and classes that also hold what only Rille itself may use.
local ONLY = {
  ["rille.app"] = "",
  ["rille.async"] = "channel exec map request sleep spawn timeout",
  ["rille.autograd"] = "gradcheck op recompute",
  ["rille.control"] = "backward_of load minibatches moments options task",
  ["rille.env"] = "open",
  ["rille.kernels"] = "get list load",
  ["rille.rollout"] = "new tool_calls",
  ["rille.terminal"] = "print say status",
  ["rille.Activations"] = "",
  ["rille.AdamW"] = "lr steps load_state rate state step with_average zero_grad",
  ["rille.Classifier"] = "config device dtype kind labels hold_weights logits parameters save",
  ["rille.ContextParallel"] = "group plan",
  ["rille.ControlTask"] = "policy rollouts collect evaluate_if_due trainer",
  ["rille.Decoder"] = "config device dtype kind decode hold_weights parameters pictures save",
  ["rille.DeferredTensor"] = "",
  ["rille.Engine"] = "activations episodes generate stats sync_weights",
  ["rille.Env"] = "count close reset step",
  ["rille.EnvRandom"] = "integer normal uniform",
  ["rille.FlowJob"] = "layout model sigmas trained_steps reference_velocity roll_out save with_noise",
  ["rille.FlowSample"] = "advantage failure place prompt reward row timesteps",
  ["rille.Group"] = "discarded indivisible prompt samples",
  ["rille.Job"] = "engine examples held_out layout model prompts teacher tokenizer "
    .. "batch exchange held_out_batch micro_batches reference_logprobs roll_out sample save score",
  ["rille.Layout"] = "rank size adamw each gather load_model max on_first_rank sum",
  ["rille.MicroBatch"] = "[string] groups samples tokens "
    .. "lengths mismatch per_sample per_token sample_means sample_sums sides staleness_weights",
  ["rille.Option"] = "[1] [2] [3] [4] min max escapes file fixed required without_model",
  ["rille.Policy"] = "moments act logprobs save values",
  ["rille.ProcessGroup"] = "rank size "
    .. "all_gather all_reduce all_to_all barrier broadcast recv reduce_scatter send split",
  ["rille.Prompt"] = "ids place row text",
  ["rille.Prompts"] = "count range",
  ["rille.Task"] = "await cancel",
  ["rille.TensorFile"] = "read",
  ["rille.http.Options"] = "body direct headers limit method stall timeout",
}

--- No signature mentions these: `models.load` gives one of the first five, and users' own functions get the others.
local OTHER_TYPES =
  "rille.Model rille.RewardModel rille.FlowModel rille.Decoder rille.Classifier rille.RewardInput rille.EnvRandom"

--- The modules that get the types of these private files.
local HOMES = {
  ["base.options"] = "run",
  ["tensor.deferred"] = "safetensors",
  ["tensor.saved"] = "optim",
  comm = "dist",
  train = "rl",
  tensor = false,
}
for name, path in pairs(rille._MODULES) do
  HOMES[path] = name
end

---@param path string of a source file
---@return string? module
local function home_of(path)
  local name = path:gsub("^lua/rille/", ""):gsub("%.lua$", ""):gsub("/", ".")
  while name and HOMES[name] == nil do
    name = name:match("(.*)%.")
  end
  return HOMES[name] and "rille." .. HOMES[name] or nil
end

--- A module, a class or an alias.
---@class rille.help.Topic
---@field name string
---@field title string as pages show it: a type has no "rille."
---@field text string
---@field module string to which it belongs
---@field value? table the module itself
---@field type? string what an alias stands for
---@field fields rille.help.Slot[]
---@field functions rille.help.Function[] sorted

local public = {
  ONLY = ONLY,
  ---@type rille.help.Topic[] `rille`, and then the others sorted
  modules = {},
  ---@type table<string, rille.help.Topic>
  types = {},
  ---@type rille.help.Topic[] the modules, and then the types
  topics = {},
}

---@param owner string
---@param key any
---@return boolean
local function is_public(owner, key)
  if type(key) ~= "string" or key:find("^_") then
    return false
  end
  return not ONLY[owner] or (" %s "):format(ONLY[owner]):find((" %s "):format(key), 1, true) ~= nil
end

---@param name string
---@param module table
---@param submodules table<string, table> which it holds, by name
---@return rille.help.Topic
local function module_topic(name, module, submodules)
  local file = sources.file_of(name)
  local heading = (file and file.heading or ""):gsub("^`[^`]+`: ", ""):gsub("^%l", string.upper)
  local topic =
    { name = name, title = name, text = heading, module = name, value = module, fields = {}, functions = {} }
  for _, key in ipairs(json.keys(module)) do
    local value = module[key]
    if is_public(name, key) and not submodules[name .. "." .. key] then
      if type(value) == "function" then
        table.insert(topic.functions, sources.describe(name .. "." .. key, sources.of_function(value), value))
      else
        local comment = sources.of_value(name, key, value) or {}
        table.insert(topic.fields, { name = key, type = comment.type or type(value), text = comment.text or "" })
      end
    end
  end
  return topic
end

--- A type with all that it inherits. Of two fields or methods with one name, the heir's counts.
---@param name string
---@param module string
---@return rille.help.Topic
local function type_topic(name, module)
  local own, line, methods, places = sources.types[name], {}, {}, {}
  local topic = { name = name, title = name:match("%.(.*)"), module = module, fields = {}, functions = {} }
  topic.text, topic.type = own.text, own.type
  repeat
    table.insert(line, 1, own)
    own = sources.types[own.parent]
  until not own
  for _, class in ipairs(line) do
    for _, field in ipairs(class.fields) do
      if not field.is_hidden and is_public(name, field.name) then
        places[field.name] = places[field.name] or #topic.fields + 1
        topic.fields[places[field.name]] = field
      end
    end
    for key, comment in pairs(class.methods) do
      methods[key] = not comment.is_hidden and is_public(name, key) and comment or nil
    end
  end
  for _, key in ipairs(json.keys(methods)) do
    local method = sources.describe(topic.title .. ":" .. key, methods[key])
    if method.is_method then
      table.insert(topic.functions, method)
    end
  end
  return topic
end

--- The names of the types that these parameters, results or fields mention, each once.
---@param ... rille.help.Slot[]
---@return string[]
function public.mentioned(...)
  local names, seen = {}, {}
  for _, slots in ipairs({ ... }) do
    for _, slot in ipairs(slots) do
      for name in (slot.type or ""):gmatch("rille[%w_.]*%w") do
        if sources.types[name] and not seen[name] then
          table.insert(names, name)
          seen[name] = true
        end
      end
    end
  end
  return names
end

---@type table<string, table>
local modules = { rille = rille }

--- A type belongs to the module in whose folder it is declared, or else to the first that mentions it.
---@param module string
---@param slots rille.help.Slot[]
---@param functions rille.help.Function[]
local function add_types(module, slots, functions)
  local lists = { slots }
  for _, fn in ipairs(functions) do
    lists[#lists + 1], lists[#lists + 2] = fn.params, fn.returns
  end
  for _, name in ipairs(public.mentioned(unpack(lists))) do
    if not public.types[name] then
      local topic = type_topic(name, home_of(sources.types[name].path) or module)
      public.types[name] = topic
      add_types(topic.module, { { type = topic.type, text = "" }, unpack(topic.fields) }, topic.functions)
    end
  end
end

for name in pairs(rille._MODULES) do
  modules["rille." .. name] = rille[name] --[[@as table]]
end
for i, name in ipairs(json.keys(modules)) do
  local topic = module_topic(name, modules[name], modules)
  public.modules[i], public.topics[i] = topic, topic
  add_types(name, topic.fields, topic.functions)
end
add_types("rille", { { type = OTHER_TYPES, text = "" } }, {})
-- Of the classes that inherit a method, the language model should be the one that it is shown under.
table.insert(public.topics, public.types["rille.Model"])
for _, name in ipairs(json.keys(public.types)) do
  if name ~= "rille.Model" then
    table.insert(public.topics, public.types[name])
  end
end

return public
