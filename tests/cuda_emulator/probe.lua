-- Runs the program that tests/cuda_emulator/probe builds into. A command is a case and its options, as "copy kind=2".
local assert = require("luassert")
local async = require("rille.base.async")

local probe = {}

-- Options: env, input.
function probe.run(command, options)
  options = options or {}
  local path = os.getenv("RILLE_EMULATOR_PROBE")
  if not path then
    error("set RILLE_EMULATOR_PROBE to the probe that mk/cuda_emulator.mk builds", 0)
  end
  local arguments = { path }
  for word in command:gmatch("%S+") do
    arguments[#arguments + 1] = word
  end
  -- No spec reads a stack trace, and naming its frames would take most of the time.
  local env = { ASAN_OPTIONS = "symbolize=0", UBSAN_OPTIONS = "symbolize=0" }
  for _, name in ipairs({ "CUDA_VISIBLE_DEVICES", "RILLE_EMULATOR_FAIL", "RILLE_EMULATOR_MEGABYTES" }) do
    env[name] = false
  end
  for name, value in pairs(options.env or {}) do
    env[name] = value
  end
  return async.exec(arguments, { env = env, input = options.input })
end

-- The words that a run without complaints prints, joined by spaces.
function probe.output(command, options)
  local result = probe.run(command, options)
  assert.same({ 0, "" }, { result.status, result.stderr }, command)
  return (result.stdout:gsub("%s+$", ""):gsub("\n", " "))
end

function probe.numbers(command, options)
  local numbers = {}
  for word in probe.output(command, options):gmatch("%S+") do
    numbers[#numbers + 1] = tonumber(word) or error(("%s printed %s"):format(command, word))
  end
  return numbers
end

-- The program goes on, but a call says `reason`, and the output is `statuses`.
function probe.refuses(command, statuses, reason)
  local result = probe.run(command)
  assert.same({ 0, statuses }, { result.status, (result.stdout:gsub("%s+$", ""):gsub("\n", " ")) }, command)
  assert.matches(reason, result.stderr, 1, true)
end

function probe.dies(command, reason, options)
  local result = probe.run(command, options)
  assert.are_not.equal(0, result.status, command)
  assert.matches(reason, result.stderr, 1, true)
end

function probe.seed(seed)
  return { env = { RILLE_EMULATOR_SEED = tostring(seed) } }
end

return probe
