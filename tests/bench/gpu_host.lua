-- Usage: rille run gpu_host.lua CASE [RELEASE]
-- Prints the host's seconds on the counting mock, of this checkout or of a folder from scripts/counted-release.
package.path = "tests/?.lua;" .. package.path
local counts = require("support.counts")
local files = require("support.files")
local json = require("rille.base.json")
local tables = require("rille.base.tables")

local function steps_of(size, flags, count)
  flags.model = counts.model(size)
  local child = counts.run("grpo", counts.workload(flags), { release = arg[2], steps = count })
  return assert(child.steps, child.stderr)
end

-- The first two steps compile Lua and fill the allocator.
local function training(size, flags)
  local steps = steps_of(size, flags, 5)
  return math.min(steps[3].training.seconds, steps[4].training.seconds, steps[5].training.seconds)
end

-- The median for 256 sequences. Equal rewards leave nothing to train on.
local function token(prompt_tokens)
  local flags = { data = counts.rows({ prompt = prompt_tokens }), ["batch-size"] = 32, ["max-new-tokens"] = 128 }
  flags.reward = files.write("reward.lua", "return function() return 0 end")
  local seconds = tables.pluck(steps_of("0.5B", flags, 2)[2].tokens, "seconds")
  table.sort(seconds)
  return seconds[math.ceil(#seconds / 2)]
end

local CASES = {
  ["training-0.5B"] = { training, "0.5B", {} },
  ["training-7B"] = { training, "7B", { lora = 16 } },
  ["token-128"] = { token, 128 },
  ["token-4096"] = { token, 4096 },
}
local case = CASES[arg[1]]
print(json.encode({ seconds = case[1](unpack(case, 2)) }))
