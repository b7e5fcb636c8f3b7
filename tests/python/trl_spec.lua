-- What TRL's own code gave for the same files and the same turns: tests/oracles/trl_fixture.py.
local chats = require("support.chats")
local files = require("support.files")
local json = require("rille.base.json")
local numbers = require("support.numbers")
local python = require("support.python")
local rille = require("rille")
local tables = require("rille.base.tables")
local uv = require("luv")

local USER = files.copy("tests/fixtures/trl/user.py")
local SEEN = files.folder() .. "/seen.json"
local PARSING_MODEL = chats.model(require("rille.base.fs").read("tests/fixtures/trl/template.jinja"), {
  ["tokenizer_config.json"] = function(config)
    config.response_template = { fields = {} }
  end,
})
local FLAGS = { environment = { "--episode", USER }, parsed = { "--model", PARSING_MODEL } }

describe("as in TRL,", function()
  setup(function()
    uv.os_setenv("SPY_FILE", SEEN)
  end)
  teardown(python.stop)

  for name, expected in pairs(json.read("tests/fixtures/trl/expected.json")) do
    it("a reward gets the same arguments and gives the same advantages for " .. name, function()
      local flags = tables.extend({ "--reward", USER, "--reward-weights", "0.5" }, FLAGS[name] or {})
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

describe("examples/trl", function()
  teardown(python.stop)

  it("has its Parquet file scored by math-verify, unedited", function()
    local folder = files.folder()
    local interpreter = os.getenv("RILLE_PYTHON") or "python3"
    assert.equal(0, rille.async.exec({ interpreter, "examples/trl/write_data.py", folder }).status)
    local flags = { "--reward", "examples/trl/rewards.py:correct", "--reward", "examples/trl/rewards.py:brief" }
    local job = python.job(folder .. "/test.parquet", tables.extend(flags, { "--reward-weights", "1,0.2" }))
    local prompt = job.prompts:get(1)
    local top, bottom = prompt.row.solution:match("(%d+)%D*(%d*)")
    local answer = top / (tonumber(bottom) or 1)
    python.script(job, function(_, member)
      return ("So \\boxed{%.2f}."):format(answer + member - 1)
    end)
    local right, wrong = unpack(job:roll_out({ prompt }, {})[1].samples)
    assert.same({ 1, 0 }, { right.rewards.correct, wrong.rewards.correct })
    assert.near(1 + 0.2 * (1 - #right.tokens / 64), right.reward, 1e-12)
  end)
end)
