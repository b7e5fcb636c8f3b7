-- Runs a recipe on one rank and in a parallel layout, and compares the two runs.
local files = require("support.files")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local models = require("support.models")
local recipes = require("support.recipes")
local rille = require("rille")

local layouts = {}

local LR = 1e-3

-- Several micro-batches to a rank, of unequal number.
local DEFAULTS =
  { dtype = "f32", lr = LR, ["batch-size"] = 3, ["micro-tokens"] = 40, threads = 1, device = rille.device() }
local OF_RECIPE = {
  grpo = { ["group-size"] = 4 },
  ppo = { ["group-size"] = 2 },
  sft = { reward = false, ["max-new-tokens"] = false, ["batch-size"] = 5 },
  dpo = recipes.on_rows(nil, { ["eval-size"] = 3, ["micro-tokens"] = 200 }),
  reward_model = recipes.on_rows(nil, { ["eval-size"] = 3, ["micro-tokens"] = 200 }),
  distill = { reward = false },
  flow_grpo = {},
  rollout = { ["micro-tokens"] = false, ["group-size"] = 8 },
}

layouts.merged = require("support.merged")

local folders = {}

function layouts.model(name)
  folders[name] = folders[name] or models.deep(name)
  return folders[name]
end

-- A copy of a recipe that first runs some code. That has `rank`, and `note(value)`, which `layouts.notes` reads back.
function layouts.watched(recipe, code)
  local path = files.folder() .. "/" .. recipe .. ".lua"
  local opening = [[
    local rank = require("rille.base.launch").rank()
    local function note(value)
      local file = assert(io.open(arg[0] .. "." .. rank, "a"))
      file:write(require("rille.base.json").encode(value), "\n")
      file:close()
    end
  ]]
  fs.write(path, ("do %s %s end\n%s"):format(opening, code, fs.read("recipes/" .. recipe .. ".lua")))
  return path
end

-- Takes what a rank of a watched recipe has noted.
function layouts.notes(path, rank)
  local notes = {}
  for line in fs.read(path .. "." .. rank):gmatch("[^\n]+") do
    notes[#notes + 1] = json.decode(line)
  end
  os.remove(path .. "." .. rank)
  return notes
end

-- Every collective is checked against the other ranks' unless `env` says otherwise.
function layouts.start(ranks, recipe, flags, env)
  flags = layouts.merged(
    DEFAULTS,
    { model = layouts.model("llama") },
    OF_RECIPE[recipe:match("([%w_]+)%.lua$") or recipe] or {},
    flags
  )
  return recipes.start(recipe, flags, { ranks = ranks, env = env or { RILLE_DIST_CHECK = "1" } })
end

function layouts.complete(ranks, recipe, flags, env)
  local child = layouts.start(ranks, recipe, flags, env).wait()
  assert(child.status == 0, child.stderr)
  return child
end

local references, EVERY_STEP = {}, { ["save-every"] = 1, ["keep-checkpoints"] = 9 }

-- The run on one rank, made once.
function layouts.alone(recipe, flags)
  local key = recipe .. json.encode(flags)
  references[key] = references[key] or layouts.complete(1, recipe, layouts.merged(flags, EVERY_STEP))
  return references[key]
end

function layouts.metrics(run)
  return recipes.lines(run.out .. "/metrics.jsonl")
end

function layouts.tensors(run, path)
  return rille.safetensors.load(run.out .. "/" .. path, { device = "cpu" })
end

function layouts.state(run, step, file)
  return layouts.tensors(run, ("checkpoints/step-%d/%s.safetensors"):format(step, file or "optimizer"))
end

local function assert_same_keys(expected, got)
  assert(table.concat(json.keys(layouts.merged(expected)), " ") == table.concat(json.keys(layouts.merged(got)), " "))
end

local function assert_metrics(expected, got)
  assert(#expected == #got, "the runs have other numbers of lines")
  for i, line in ipairs(expected) do
    assert_same_keys(line, got[i])
    for name, value in pairs(line) do
      local other = got[i][name]
      local is_near = type(value) == "number" and math.abs(value - other) <= 1e-5 + 1e-4 * math.abs(value)
      assert(value == other or is_near, ("line %d: %s is %s, not %s"):format(i, name, other, value))
    end
  end
end

-- AdamW's mean is a sum of gradients. Its first update moves a weight by about the rate however small the gradient, so
-- where that is rounding noise, as for the keys' bias, the weights may differ. Elsewhere they must agree to a hundredth
-- of one update.
local function assert_state(expected, got, first)
  assert_same_keys(expected, got)
  local largest, compared, total = 0, 0, 0
  for key, mean in pairs(expected) do
    largest = key:match("^mean%.") and math.max(largest, mean:abs():max():item()) or largest
  end
  for key, mean in pairs(expected) do
    local name = key:match("^mean%.(.*)")
    if name then
      assert(models.gap(mean, got[key]) <= 1e-4 * largest, key)
      local last = expected["variance." .. name]
      local variance = first["variance." .. name] or last
      local size = rille.where(variance:gt(0), variance, last):sqrt() -- noise can be exactly 0
      local is_noise = size:gt(0) * size:lt(1e-6 * largest)
      local gap = ((expected["weight." .. name] - got["weight." .. name]):abs() * is_noise:eq(0)):max():item()
      assert(gap <= LR / 100, ("weight.%s differs by %g"):format(name, gap))
      compared, total = compared + is_noise:eq(0):to("f32"):sum():item(), total + mean:numel()
    end
  end
  assert(compared > 0.75 * total, ("only %d of %d weights have a gradient above noise"):format(compared, total))
end

-- The same samples, and within rounding the same metrics, gradients and weights.
function layouts.assert_alike(expected, got)
  local samples = recipes.lines(got.out .. "/metrics.jsonl", "reward")[1] and recipes.lines(got.out .. "/samples.jsonl")
  for i, sample in ipairs(samples and recipes.lines(expected.out .. "/samples.jsonl") or {}) do
    local drawn, other = sample.tokens or sample.timesteps or {}, samples[i].tokens or samples[i].timesteps or {}
    assert(json.encode(drawn) == json.encode(other) and sample.place == samples[i].place, i)
  end
  local metrics = layouts.metrics(expected)
  assert_metrics(metrics, layouts.metrics(got))
  for _, file in ipairs({ "optimizer", metrics[#metrics].critic_grad_norm and "critic" }) do
    local last = metrics[#metrics].step
    assert_state(layouts.state(expected, last, file), layouts.state(got, last, file), layouts.state(expected, 1, file))
  end
end

return layouts
