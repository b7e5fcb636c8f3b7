-- Runs the real recipes on the cases of tests/oracles/trl_losses_fixture.py, and compares them with TRL's steps.
local assert = require("luassert")
local classifiers = require("support.classifiers")
local files = require("support.files")
local json = require("rille.base.json")
local merged = require("support.merged")
local models = require("support.models")
local numbers = require("support.numbers")
local recipes = require("support.recipes")
local rille = require("rille")
local tables = require("rille.base.tables")

local trl_losses = {}

local EXPECTED = json.read("tests/fixtures/trl_losses.json")
local OF_RECIPE = {
  reward_model = { model = classifiers.folder("llama") },
  distill = { teacher = models.with_tokenizer(EXPECTED.teacher) },
}

trl_losses.ROWS = EXPECTED.rows
trl_losses.CASES = EXPECTED.cases
trl_losses.NAMES = json.keys(merged(EXPECTED.cases))

-- The path of a new file with the rows of that name.
function trl_losses.data(name)
  return files.write("rows.jsonl", table.concat(tables.map(EXPECTED.rows[name], json.encode), "\n") .. "\n")
end

-- Runs a case with more flags, and the options of `recipes.start`.
function trl_losses.run(case, flags, options)
  local common = { dtype = "f32", steps = #case.steps, threads = 1, ["save-every"] = 0 }
  if case.recipe == "grpo" then
    return recipes.complete("tests/support/replayed_grpo.lua", merged(common, case.flags, flags), options)
  end
  local rows = { data = trl_losses.data(case.rows), ["batch-size"] = #EXPECTED.rows[case.rows] }
  local unused = { reward = false, ["max-new-tokens"] = false }
  local all = merged(common, rows, unused, OF_RECIPE[case.recipe] or {}, case.flags, flags)
  return recipes.complete(case.recipe, all, options)
end

function trl_losses.steps(run)
  return recipes.lines(run.out .. "/metrics.jsonl", "grad_norm")
end

local function rounding_of(value)
  return 2e-5 * math.max(1, math.abs(value))
end

-- Every metric of every step is TRL's, and so is a weight after the last.
function trl_losses.assert_as_trl(case, run)
  local steps = trl_losses.steps(run)
  assert.equal(#case.steps, #steps)
  for step, expected in ipairs(case.steps) do
    for _, name in ipairs(json.keys(expected)) do
      local label = ("%s of step %d"):format(name, step)
      numbers.close(expected[name], assert(steps[step][name], "no " .. label), rounding_of, label)
    end
  end
  local weights = rille.safetensors.load(run.out .. "/final/model.safetensors")
  numbers.close(case.final_norm_weight, weights["model.norm.weight"], 2e-6, "the final norm's weight")
end

return trl_losses
