-- Usage: rille run tests/bench/gpu_step.lua REPORT [tiny]
-- Times GRPO steps on the GPU with each GEMM, on random weights of real shapes, and adds a table to the file REPORT.
-- It fails if a run does, or has a logprob_mismatch other than 0. A model that the GPU is too small for is left out.
package.path = "tests/?.lua;" .. package.path
local errors = require("rille.base.errors")
local files = require("support.files")
local fs = require("rille.base.fs")
local merged = require("support.merged")
local real_shapes = require("support.real_shapes")
local recipes = require("support.recipes")
local rille = require("rille")
local uv = require("luv")

local report, is_tiny = assert(arg[1], "usage: gpu_step.lua REPORT [tiny]"), arg[2] == "tiny"

local TINY = {
  hidden_size = 64,
  intermediate_size = 64,
  num_hidden_layers = 1,
  num_attention_heads = 1,
  num_key_value_heads = 1,
  vocab_size = 320,
}

---@alias StepModel { name: string, config: table, lora: integer?, least_bytes: number }
---@type StepModel[]
local MODELS = {
  { name = "Qwen2.5-0.5B", config = real_shapes["0.5B"], least_bytes = 0 },
  { name = "Qwen2.5-7B, LoRA 16", config = real_shapes["7B"], lora = 16, least_bytes = 30e9 },
}
local WORK = { prompts = 8, prompt_tokens = 128, samples = 8, new_tokens = 512, steps = 4 }
if is_tiny then
  WORK = { prompts = 1, prompt_tokens = 6, samples = 2, new_tokens = 3, steps = 2 }
end
local GEMMS = { "cublaslt", "own" }
local PHASES = { "step", "rollout", "forward", "backward", "optimizer" }
-- A model's vocabulary may be larger than its tokenizer's.
local TOKENIZER = "tests/fixtures/models/llama"

--- At once, so that a benchmark which is cut short leaves what it has measured.
---@param format string
---@param ... any
local function write(format, ...)
  local line = format:format(...) .. "\n"
  fs.append(report, line)
  io.write(line)
  io.flush()
end

--- All work on the GPU is in children, so that this process holds none of its memory.
---@param arguments string[]
---@param gemm? string
---@return rille.ExecResult
local function run_rille(arguments, gemm)
  local result = rille.async.exec({ uv.exepath(), unpack(arguments) }, { env = { RILLE_CUDA_GEMM = gemm } })
  io.write(result.stdout, result.stderr)
  return result
end

---@param result rille.ExecResult
local function check_status(result)
  if result.status ~= 0 then
    errors.raise("exit status %d: %s", result.status, result.stderr:match("rille: ([^\n]*)") or "no message")
  end
end

---@param model StepModel
---@param folder string
local function write_model(model, folder)
  local config = merged(model.config, is_tiny and TINY or {})
  local code = 'rille.device("cuda") rille.models.new(rille.json.decode(arg[1]), { dtype = "bf16" }):save(arg[2])'
  check_status(run_rille({ "-e", code, rille.json.encode(config), folder }))
  rille.tokenizer.load(TOKENIZER):save(folder)
end

---@return string path
local function write_prompts()
  local path, length = files.folder() .. "/prompts.jsonl", tostring(WORK.prompt_tokens)
  local count = tostring(WORK.prompts * WORK.steps)
  check_status(run_rille({ "run", "tests/bench/write_prompts.lua", TOKENIZER, path, count, length, length }))
  return path
end

--- GRPO with its default options, but for the sizes, and for a reward and a length that leave no token out.
---@param model StepModel
---@param paths { model: string, data: string, out: string }
---@return string[]
local function recipe_arguments(model, paths)
  local flags = merged(paths, {
    device = "cuda",
    lora = model.lora,
    reward = "tests/bench/alternating_reward.lua",
    chat = "off",
    ["batch-size"] = WORK.prompts,
    ["group-size"] = WORK.samples,
    ["max-new-tokens"] = WORK.new_tokens,
    ["ignore-eos"] = "true",
    steps = WORK.steps,
    ["save-every"] = 0,
  })
  local arguments = { "run", "grpo" }
  for name, value in pairs(flags) do
    table.insert(arguments, ("--%s=%s"):format(name, value))
  end
  return arguments
end

--- Trains, and writes the row. Notes, such as one of products that cuBLASLt declined, are added to `remarks`.
---@param model StepModel
---@param gemm string
---@param paths { model: string, data: string }
---@param remarks string[]
local function measure(model, gemm, paths, remarks)
  local out = files.folder() .. "/run"
  local result = run_rille(recipe_arguments(model, merged(paths, { out = out })), gemm)
  fs.remove(out .. "/final") -- as large as the model
  for note in ("\n" .. result.stderr):gmatch("\n(note: [^\n]*)") do
    table.insert(remarks, ("%s, %s: %s"):format(model.name, gemm, note))
  end
  check_status(result)
  local best, mismatch = nil, 0
  for number, step in ipairs(recipes.lines(out .. "/metrics.jsonl", "time_step", true)) do
    if step.trained_tokens ~= WORK.prompts * WORK.samples * WORK.new_tokens or not step.updated then
      errors.raise("step %d did not train on every token", number)
    end
    mismatch = math.max(mismatch, tonumber(step.logprob_mismatch) or math.huge) -- NaN is logged as null
    if number > 1 and (not best or step.time_step < best.time_step) then
      best = step
    end
  end
  local times = {}
  for i, phase in ipairs(PHASES) do
    times[i] = ("%.3f"):format(assert(best)["time_" .. phase])
  end
  write("| %s | %s | %s | %.3g |", model.name, gemm, table.concat(times, " | "), mismatch)
  if mismatch ~= 0 then
    errors.raise("logprob_mismatch is %.3g, and must be 0", mismatch)
  end
end

local remarks, failures, left_out = {}, 0, 0

--- A row that fails does not stop the others.
---@param name string
---@param fn function
---@param ... any
---@return boolean succeeded
local function attempt(name, fn, ...)
  local _, cause = errors.attempt(fn, ...)
  if cause then
    failures = failures + 1
    local without_line = cause:gsub("^%S+%.lua:%d+: ", "")
    write("| %s | **Failed:** %s |", name, (without_line:gsub("|", "/")))
  end
  return not cause
end

local probe = run_rille({ "-e", 'rille.device("cuda") print(require("rille.tensor.gpu").bytes())' })
check_status(probe)
local gpu_bytes, data = tonumber(probe.stdout), write_prompts()

write("## A GRPO step\n")
local text =
  "%d prompts of %d tokens, %d samples of %d tokens for each, beta 0, default options and random bf16 weights."
write(text, WORK.prompts, WORK.prompt_tokens, WORK.samples, WORK.new_tokens)
write("Seconds in the fastest of %d steps after the first.", WORK.steps - 1)
write(is_tiny and "**The sizes are tiny, so the figures mean nothing.**\n" or "")
write("| Shape | GEMM | Step | Rollout | Forward | Backward | Optimizer | `logprob_mismatch` |")
write("%s|", ("|---"):rep(#PHASES + 3))
for _, model in ipairs(MODELS) do
  local folder = files.folder()
  if not is_tiny and gpu_bytes < model.least_bytes then
    left_out = left_out + 1
    table.insert(remarks, ("%s was left out: it needs a GPU of %d GB."):format(model.name, model.least_bytes / 1e9))
  elseif attempt(model.name, write_model, model, folder) then
    for _, gemm in ipairs(GEMMS) do
      attempt(model.name .. " | " .. gemm, measure, model, gemm, { model = folder, data = data }, remarks)
    end
  end
  fs.remove(folder)
end
write("")
for _, remark in ipairs(remarks) do
  write("%s\n", remark)
end

local summary = ("%d rows failed, %d models left out, %d notes"):format(failures, left_out, #remarks - left_out)
if failures > 0 then
  errors.raise("%s", summary)
end
print(summary)
