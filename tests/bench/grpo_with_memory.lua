-- The built-in GRPO recipe, with what its ranks hold after each step added to that step's metrics: the most bytes of
-- live tensors on any rank, and the largest resident size.
local rille = require("rille")
local uv = require("luv")

local start = rille.run.start

function rille.run.start(options, ...)
  local run, layout = start(options, ...), require("rille.parallel.layout").of(options)
  local log = run.log
  function run.log(self, metrics)
    collectgarbage()
    metrics.live_bytes = layout:max(rille.memory().live)
    metrics.resident_bytes = layout:max(uv.resident_set_memory())
    log(self, metrics)
  end
  return run
end

assert(load(require("rille.host").files["recipes/grpo.lua"], "=grpo"))()
