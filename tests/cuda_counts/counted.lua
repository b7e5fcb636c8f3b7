-- Usage: rille run counted.lua RECIPE.lua [its options]
-- Runs a recipe on the counting mock, and marks its steps and phases in the log. It reads no weight and saves none,
-- which at real sizes would take minutes. It also runs on earlier releases, so it keeps to public names.
local ffi = require("ffi")
local rille = require("rille")

ffi.cdef("void log_counts(const char *event)")
local log_counts = ffi.load(assert(os.getenv("RILLE_CUDA_PLUGIN"))).log_counts

local TensorFile = getmetatable(rille.safetensors.open("tests/fixtures/models/llama/model.safetensors")).__index
function TensorFile:read(name, _, range)
  local entry = self.entries[name]
  return entry and rille.zeros(range and { range.count } or entry.shape, { dtype = "bf16", device = "cuda" })
end

-- Nor is the file of weights hashed, where the release does that.
local has_inputs, inputs = pcall(require, "rille.train.run.inputs")
if has_inputs then
  function inputs.hashes()
    return {}
  end
end

local start = rille.run.start
function rille.run.start(...)
  local run = start(...)
  local phase, steps = run.phase, run.steps
  function run.phase(self, name)
    phase(self, name)
    log_counts(name or "none")
  end
  function run.steps(self)
    local next_step, left = steps(self), tonumber(os.getenv("RILLE_COUNTS_STEPS"))
    return function()
      log_counts("step")
      if left == 0 then
        os.exit(0)
      end
      left = left - 1
      return next_step()
    end
  end
  return run
end

dofile(table.remove(arg, 1))
