-- What TRL's own code gave for the same files and the same turns: tests/oracles/trl_fixture.py.
local files = require("support.files")
local json = require("rille.base.json")
local numbers = require("support.numbers")
local python = require("support.python")
local rille = require("rille")
local tables = require("rille.base.tables")
local uv = require("luv")

local USER = files.copy("tests/fixtures/trl/user.py")
local SEEN = files.folder() .. "/seen.json"
local FLAGS = { text = { "--chat", "auto" }, messages = {}, environment = { "--episode", USER } }

describe("as in TRL,", function()
  setup(function()
    uv.os_setenv("SPY_FILE", SEEN)
  end)
  teardown(python.stop)

  for name, expected in pairs(json.read("tests/fixtures/trl/expected.json")) do
    it("a reward gets the same arguments and gives the same advantages for " .. name, function()
      local flags = tables.extend({ "--reward", USER, "--reward-weights", "0.5" }, FLAGS[name])
      local job = python.job(expected.rows, flags)
      python.script(job, function(key, member, turn)
        return expected.turns[2 * key + member - 2][turn]
      end)
      local groups = python.roll_out(job)
      assert.same(expected.seen, json.read(SEEN))
      for _, group in ipairs(groups) do
        rille.rl.advantages(group.samples)
      end
      for i, sample in ipairs(rille.rl.samples(groups)) do
        for label, values in pairs(expected.rewards) do
          assert.equal(values[i], sample.rewards[label])
        end
        numbers.close(expected.advantages[i], sample.advantage, 1e-5)
        if name ~= "text" then -- which Rille puts into the chat template
          assert.same(expected.prompt_ids[i], groups[math.ceil(i / 2)].prompt)
        end
        assert.equal(json.encode(expected.tools), json.encode(sample.tools or json.array()))
      end
    end)
  end
end)
