local files = require("support.files")
local recipes = require("support.recipes")

local NO_PYTHON = { env = { RILLE_PYTHON = "/absent/python" } }

describe("without Python", function()
  it("a run with no .py file works", function()
    assert.equal(0, recipes.run("grpo", { steps = 1 }, NO_PYTHON).status)
  end)

  it("a .py file is an error that says how to name the interpreter", function()
    local run = recipes.run("grpo", { reward = files.write("mine.py", "") .. ":score" }, NO_PYTHON)
    assert.equal(1, run.status)
    assert.matches("cannot start /absent/python: .*RILLE_PYTHON", run.stderr)
  end)

  it("a .py file that does not exist is wrong usage", function()
    local run = recipes.run("grpo", { reward = "absent.py:score" }, NO_PYTHON)
    assert.equal(2, run.status)
    assert.matches("--reward: there is no file absent.py", run.stderr, 1, true)
  end)
end)
