local json = require("rille.base.json")
local statistics = require("rille.tools.eval.statistics")
local summary = require("rille.tools.eval.summary")

local SCIPY = json.read("tests/fixtures/intervals.json")
local UNIT = { least = 0, greatest = 1 }

describe("the intervals of rille eval", function()
  it("are SciPy's exact binomial ones for scores of 0 and 1", function()
    for _, case in ipairs(SCIPY.binomial) do
      local values = {}
      for i = 1, case.rows do
        values[i] = i <= case.passed and 1 or 0
      end
      local estimate = statistics.estimate(values, UNIT)
      assert.near(case.low, estimate.low, 1e-9)
      assert.near(case.high, estimate.high, 1e-9)
    end
  end)

  it("are Student's for a few unbounded scores, of which one gives none", function()
    for _, case in ipairs(SCIPY.student) do
      local seen = { least = math.min(unpack(case.values)), greatest = math.max(unpack(case.values)), is_open = true }
      local estimate = statistics.estimate(case.values, seen)
      assert.near(case.low, estimate.low, 1e-8)
      assert.near(case.high, estimate.high, 1e-8)
    end
    assert.same({ rows = 1, mean = 7 }, statistics.estimate({ 7 }, { least = 0, greatest = 7, is_open = true }))
  end)

  it("are near Gaffke's bounds for other scores", function()
    for _, case in ipairs(SCIPY.bounded) do
      local estimate = statistics.estimate(case.values, { least = case.least, greatest = 1 })
      assert.near(case.low, estimate.low, 0.03 * (case.high - case.low))
      assert.near(case.high, estimate.high, 0.03 * (case.high - case.low))
    end
  end)

  it("come with the hypergeometric pass@k", function()
    for _, case in ipairs(SCIPY.pass_at) do
      assert.near(case.chance, statistics.pass_at(case.samples, case.passed, case.k), 1e-11)
    end
  end)

  local function bernoulli(chance)
    return math.random() < chance and 1 or 0
  end

  -- `draw(model, hardness)` is a sample's reward on a row whose hardness is uniform. `means` are the true ones.
  for _, case in ipairs({
    {
      name = "rare successes",
      means = { 0.02, 0.1 },
      draw = function(model)
        return bernoulli(model == 1 and 0.02 or 0.1)
      end,
    },
    {
      name = "rows that are either easy or hard",
      means = { 0.9, 0.95 },
      draw = function(model, hardness)
        return hardness < (model == 1 and 0.9 or 0.95) and 1 or 0
      end,
    },
    {
      name = "rows of every hardness",
      means = { 1 / 3, 1 / 2 },
      draw = function(model, hardness)
        return bernoulli(model == 1 and hardness ^ 2 or hardness)
      end,
    },
    {
      name = "scores of -1 and 1",
      means = { -0.9, -0.6 },
      draw = function(model, hardness)
        return hardness < (model == 1 and 0.05 or 0.2) and 1 or -1
      end,
    },
    {
      name = "unbounded scores",
      means = { -45, -44 },
      draw = function(model, hardness)
        return model
          - 51
          + 10 * hardness
          + math.sqrt(-2 * math.log(1 - math.random())) * math.cos(6.283185307 * math.random())
      end,
    },
  }) do
    it("hold the true mean and difference 95 times in 100, with " .. case.name, function()
      local TRIALS = 400
      math.randomseed(1)
      for _, size in ipairs({ { 5, 1 }, { 20, 8 }, { 100, 1 } }) do
        local rows, samples = unpack(size)
        local held = { 0, 0 }
        for _ = 1, TRIALS do
          local results = { { rows = {}, options = {} }, { rows = {}, options = {} } }
          for row = 1, rows do
            local hardness = math.random()
            for model, result in ipairs(results) do
              local list = {}
              for i = 1, samples do
                list[i] = { reward = case.draw(model, hardness), tokens = {}, place = "" }
              end
              result.rows[row] = summary.row(list)
            end
          end
          local second = summary.of(results, { "unused" }, { samples = 1, pass_score = 1 }).models[2].reward
          for i, pair in ipairs({ { second, case.means[2] }, { second.difference, case.means[2] - case.means[1] } }) do
            held[i] = held[i] + (pair[1].low <= pair[2] and pair[2] <= pair[1].high and 1 or 0)
          end
        end
        -- Two standard errors of so many trials are 0.022.
        assert.is_true(math.min(unpack(held)) / TRIALS > 0.928, json.encode({ size, held }))
      end
    end)
  end
end)
