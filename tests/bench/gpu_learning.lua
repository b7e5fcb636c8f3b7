-- Usage: rille run tests/bench/gpu_learning.lua DEVICE [MODEL]
-- A GRPO run whose reward must rise: the default task on MODEL, or else lower-case letters on the tiny Llama.
package.path = "tests/?.lua;" .. package.path
local errors = require("rille.base.errors")
local recipes = require("support.recipes")

local device, model = arg[1], arg[2]

local TINY = { steps = 40, ["batch-size"] = 4 }
-- False leaves a flag of the tiny run out, so that the recipe's own default counts.
local DEFAULT_TASK = { model = model, data = false, reward = false, steps = false, lr = false }
DEFAULT_TASK["max-new-tokens"], DEFAULT_TASK["batch-size"] = false, false
local LEAST_RISE = 0.1

---@param lines table[]
---@param first integer
---@return number
local function mean_of_five(lines, first)
  local total = 0
  for i = first, first + 4 do
    total = total + lines[i].reward
  end
  return total / 5
end

local flags = model and DEFAULT_TASK or TINY
flags.device, flags["save-every"] = device, 0
flags["keep-activations"] = 0 -- so that every token is scored from scratch
local child = recipes.run("grpo", flags)
io.write(child.stdout, child.stderr)
io.flush()
if child.status ~= 0 then
  errors.raise("the run ended with status %d: %s", child.status, child.stderr:match("[^\n]+") or "no message")
end

local log = child.out .. "/metrics.jsonl"
local steps, mismatch = recipes.lines(log, "reward"), 0
for _, step in ipairs(steps) do
  -- NaN is logged as null.
  mismatch = math.max(mismatch, tonumber(step.logprob_mismatch) or math.huge)
end
local before, after = mean_of_five(steps, 1), mean_of_five(steps, #steps - 4)
if model then
  local evaluations = recipes.lines(log, "eval_reward")
  before, after = evaluations[1].eval_reward, evaluations[#evaluations].eval_reward
end

local summary = ("reward %.2f to %.2f in %d steps, logprob_mismatch %.3g"):format(before, after, #steps, mismatch)
if after < before + LEAST_RISE then
  errors.raise("%s: the reward must rise by %g", summary, LEAST_RISE)
elseif mismatch ~= 0 and (device == "cpu" or os.getenv("RILLE_CUDA_GEMM") == "own") then
  errors.raise("%s: with Rille's own GEMM the mismatch must be 0", summary)
end
print(summary)
