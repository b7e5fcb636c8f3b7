-- Made-up machines for the memory plan, and a model that is large enough to matter on them.
local files = require("support.files")
local fixtures = require("support.models")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local merged = require("support.merged")
local rille = require("rille")

local machines = {}

-- A folder that stands for /, with these texts by path. Unless they say otherwise, 64 GB are available.
function machines.root(texts)
  local root = files.folder()
  for path, text in pairs(merged({ ["/proc/meminfo"] = "MemAvailable:   62500000 kB\nSwapFree: 0 kB\n" }, texts)) do
    fs.make_folder(root .. path:match("^(.*)/"))
    fs.append(root .. path, type(text) == "number" and ("%d\n"):format(text) or text)
  end
  return root
end

-- The files of a container that has this many bytes left.
function machines.container(bytes)
  return {
    ["/proc/self/cgroup"] = "0::/\n",
    ["/sys/fs/cgroup/memory.max"] = bytes + 5e6,
    ["/sys/fs/cgroup/memory.current"] = 5e6,
  }
end

-- A copy of a recipe that sees these files. At its end it prints the most bytes that its tensors have held, and what
-- the plan expected with the longest replies. It is from recipes/, unless another folder is given.
function machines.recipe(name, texts, folder)
  local opening = ([[
    require("rille.train.memory_plan.limits").root = %q
    local estimate, planned = require("rille.train.memory_plan.estimate"), 0
    local peak = estimate.peak
    function estimate.peak(...)
      planned = math.max(planned, estimate.total((peak(...))))
      return peak(...)
    end
  ]]):format(machines.root(texts))
  local closing = 'print("tensors", rille.memory().peak, planned)'
  local source = fs.read(("%s/%s.lua"):format(folder or "recipes", name))
  return files.write(name .. ".lua", opening .. source .. closing)
end

-- Those two figures.
function machines.peak_and_plan(child)
  local peak, planned = child.stdout:match("tensors\t(%S+)\t(%S+)")
  return tonumber(peak), tonumber(planned)
end

-- A Llama of 1.5 million parameters, with the tiny one's tokenizer.
function machines.model()
  local config, folder = json.read(fixtures.path("llama") .. "/config.json"), files.folder()
  config.hidden_size, config.head_dim, config.intermediate_size, config.num_hidden_layers = 128, 32, 512, 6
  rille.models.new(config):save(folder)
  rille.tokenizer.load(fixtures.path("llama")):save(folder)
  return folder
end

return machines
