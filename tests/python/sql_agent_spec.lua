-- examples/sql_agent, on the openai package.
local api = require("support.api")
local async = require("rille.base.async")
local chats = require("support.chats")
local files = require("support.files")
local fs = require("rille.base.fs")
local json = require("rille.base.json")
local recipes = require("support.recipes")
local succeed = require("support.succeed")

local PYTHON, EXAMPLE = os.getenv("RILLE_PYTHON") or "python3", "examples/sql_agent/"

describe("the agent on SQLite", function()
  local folder, template = files.folder(), fs.read(EXAMPLE .. "template.jinja")
  succeed({ PYTHON, "-B", EXAMPLE .. "write_data.py", folder })

  it("scores a right query, whose turns join into the sequence that the warm start shows", function()
    local example = fs.read(folder .. "/warm_start.jsonl"):match("[^\n]+")
    local messages, tokenizer = json.decode(example).messages, chats.tokenizer(template)
    local call = "<tool_call>" .. json.encode(messages[3].tool_calls[1]["function"]):gsub('([:,])([{"])', "%1 %2")
    local engine = api.scripted(tokenizer, { call .. "</tool_call>", messages[5].content })
    local row = { question = messages[2].content, answer = messages[5].content, database = folder .. "/staff.db" }
    local sample = engine:episodes({ "a" }, function(episode)
      local code = "import agent, json, sys; print(agent.agent(json.loads(sys.argv[1]), *sys.argv[2:]))"
      local variables = { PYTHONPATH = EXAMPLE, NO_PROXY = "127.0.0.1" }
      return async.exec({ PYTHON, "-B", "-c", code, json.encode(row), episode:endpoint() }, { env = variables }).stdout
    end, { max_new_tokens = 200 })[1]
    assert.equal("1.0\n", sample.result)
    local shown = chats.example(example, tokenizer).groups[1]
    assert.same({ shown.prompt, shown.samples[1].tokens }, { sample.inserts[1].prompt, sample.tokens })
    sample.inserts[1] = nil
    assert.same(shown.samples[1].inserts, sample.inserts)
  end)

  it("is trained on policy, and to the same bits twice", function()
    local function run()
      local options = { model = chats.model(template), episode = EXAMPLE .. "agent.py", steps = 2 }
      options.data = folder .. "/train.jsonl"
      options.reward = files.write("reward.lua", "return function(sample) return sample.tokens[1] % 2 end")
      local out = recipes.complete("grpo", options).out
      return recipes.lines(out .. "/metrics.jsonl", "reward"), fs.read(out .. "/final/model.safetensors")
    end
    local steps, weights = run()
    assert.same({ 0, true }, { steps[2].logprob_mismatch, steps[2].grad_norm > 0 })
    assert.is_true(weights == select(2, run()))
  end)
end)
