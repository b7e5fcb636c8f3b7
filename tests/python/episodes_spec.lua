local files = require("support.files")
local merged = require("support.merged")
local python = require("support.python")
local recipes = require("support.recipes")
local refuses = require("support.refuses")
local rille = require("rille")

local function samples_of(run)
  return recipes.lines(run.out .. "/samples.jsonl")
end

describe("a Python agent", function()
  local DATA = files.write("rows.jsonl", '{"id": 1}\n{"id": 2}\n')
  local ASK = [[
import urllib.request
def _ask(base_url, api_key, text):
    body = json.dumps({"model": "policy", "messages": [{"role": "user", "content": text}], "max_tokens": 3})
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    request = urllib.request.Request(base_url + "/chat/completions", body.encode(), headers)
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"] or ""
]]
  local PLAIN = [[
def agent(row, base_url, api_key):
    text = _ask(base_url, api_key, f"Row {row['id']}")
%s
    return letters(text)
]]

  local function flags(source, more)
    local own = { episode = python.file(ASK .. source), reward = false, data = DATA, ["group-size"] = 3, steps = 1 }
    return merged(own, more)
  end

  local clean
  setup(function()
    clean = recipes.complete("grpo", flags(PLAIN:format("")))
  end)

  it("is trained on its result, from rows with no prompt, and reaches its endpoint past a proxy", function()
    local line = recipes.lines(clean.out .. "/metrics.jsonl")[1]
    assert.same({ 0, line.reward }, { line.logprob_mismatch, line["reward/episode"] })
    assert.is_true(line.grad_norm > 0)
    assert.matches("^Row %d$", samples_of(clean)[1].prompt)
    local proxy = require("support.http_server").start(function()
      return { status = 502 }
    end)
    finally(proxy.close)
    local variables = { http_proxy = proxy.url, no_proxy = false, NO_PROXY = false }
    recipes.assert_same_run(clean.out, recipes.complete("grpo", flags(PLAIN:format("")), { env = variables }).out, 1)
  end)

  it("may be async, on the openai package", function()
    local run = recipes.complete(
      "grpo",
      flags([[
import openai
async def agent(row, base_url, api_key):
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        messages = [{"role": "user", "content": f"Row {row['id']}"}]
        reply = await client.chat.completions.create(model="policy", messages=messages, max_tokens=3)
    return letters(reply.choices[0].message.content or "")
]])
    )
    recipes.assert_same_run(clean.out, run.out, 1)
  end)

  it("takes rows whose columns only look like a prompt, with or without the chat template", function()
    local data = files.write("rows.jsonl", '{"id": 1, "question": ""}\n{"id": 2, "question": null}\n')
    for _, chat in ipairs({ "on", "off" }) do
      local run = recipes.complete("grpo", flags(PLAIN:format(""), { data = data, chat = chat }))
      assert.equal(samples_of(clean)[1].completion, samples_of(run)[1].completion)
    end
  end)

  it("runs 64 at once", function()
    local source = "import threading\nall_here = threading.Barrier(64)\n" .. PLAIN:format("    all_here.wait(60)")
    assert.equal(64, #samples_of(recipes.complete("grpo", flags(source, { ["group-size"] = 32 }))))
  end)

  it("that raises stops the run with its traceback and the row", function()
    local run = recipes.run("grpo", flags(PLAIN:format("    1 / (row['id'] - 2)")))
    assert.equal(1, run.status)
    assert.matches('rows.jsonl:2: the episode .*mine.py", line %d+, in agent.*ZeroDivisionError', run.stderr)
  end)

  it("that raises because its tokens are used up has only run out", function()
    local run = recipes.complete("grpo", flags(PLAIN:format("    while True: _ask(base_url, api_key, 'More')")))
    for _, sample in ipairs(samples_of(run)) do
      assert.same({ "length", 0, 6 }, { sample.finish, sample.reward, #sample.tokens })
    end
  end)

  it("starts over if Python dies once, and the run has the same bits", function()
    local run = recipes.complete("grpo", flags(PLAIN:format("    if first('died'): os._exit(1)")))
    recipes.assert_same_run(clean.out, run.out, 1)
  end)

  for name, statement in pairs({
    sleeps = "time.sleep(1000)",
    ["loops in C"] = "sum(range(10**15))",
    ["kills Python"] = "os._exit(1)",
  }) do
    it("that always " .. name .. " is left unscored, and costs no other its result", function()
      local source = PLAIN:format(("    if row['id'] == 2: %s\n    time.sleep(0.2)"):format(statement))
      local more = { ["episode-timeout"] = 1.5, ["group-size"] = 1 }
      local expected = samples_of(clean)
      for i, sample in ipairs(samples_of(recipes.complete("grpo", flags(source, more)))) do
        local is_guilty = sample.place:find(":2$") ~= nil
        assert.equal(is_guilty and "timeout" or expected[3 * i - 2].finish, sample.finish)
        assert.equal(is_guilty and rille.json.null or expected[3 * i - 2].reward, sample.reward)
      end
    end)
  end
end)

describe("a TRL environment's instance", function()
  teardown(python.stop)

  it("draws alike whether it is new or used, may return records, and can be scored twice", function()
    local path = python.file([[
import random
class Files:
    def __init__(self):
        self.value = random.random()
    def reset(self, size, **row):
        self.value = random.random()
        return "x" * size
    def list(self) -> list:
        """Lists."""
        return [{"type": "file", "name": "a"}]
def value(environments, **kwargs):
    return [environment.value for environment in environments]
]])
    local job = python.job(
      { { size = 1 }, { size = 5000 } },
      { "--episode", path .. ":Files", "--reward", path .. ":value" }
    )
    python.script(job, function(_, _, turn)
      return turn == 1 and '<tool_call>{"name": "list", "arguments": {}}</tool_call>' or "done"
    end)
    local first, second = python.roll_out(job), python.roll_out(job)
    local sample = second[1].samples[2]
    assert.same(
      { first[1].samples[2].reward, "[{'type': 'file', 'name': 'a'}]" },
      { sample.reward, sample.turns[3].text }
    )
    job:score({ second[1] })
    assert.equal(first[1].samples[2].reward, sample.reward)
    assert.matches("fills the model's context", second[2].samples[1].timed_out)
  end)
end)

describe("a TRL environment", function()
  local COUNTER = [[
import random
class Counter:
    def __init__(self):
        note("made")
    def reset(self, **row):
        self.value = %s
        return f" From {self.value}."
    def run(self, code: str) -> int:
        """Runs it.

        Args:
            code: Python.
        """
        exec(code)
        self.value += 1
        return self.value
    def get_reward(self):
        return self.value
def values(environments, **kwargs):
    return [environment.value for environment in environments]
]]
  local ROWS = { { prompt = "One." }, { prompt = "Two." } }

  after_each(python.stop)

  -- Each episode calls the tool twice; the last one's second call runs that code.
  local function play(path, code, flags)
    local job = python.job(ROWS, { "--episode", path, "--reward", path, "--episode-timeout", "1", unpack(flags or {}) })
    python.script(job, function(key, member, turn)
      local arguments = { code = key == 2 and member == 2 and turn == 2 and code or "pass" }
      local call = ("<tool_call>%s</tool_call>"):format(rille.json.encode({ name = "run", arguments = arguments }))
      return turn < 3 and call or "Done."
    end)
    return rille.rl.samples(python.roll_out(job)), job
  end

  it("may give each episode its own prompt, with no prompt column, and is trained with no mismatch", function()
    local function run(path)
      local data = files.write("rows.jsonl", '{"id": 1}\n{"id": 2}\n')
      local template = "tests/fixtures/trl/template.jinja"
      return recipes.complete("grpo", { episode = path, reward = false, data = data, ["chat-template"] = template })
    end
    local path = python.file(COUNTER:format("random.randrange(1000)"))
    local first = run(path)
    for _, line in ipairs(recipes.lines(first.out .. "/metrics.jsonl")) do
      assert.same({ 0, line.reward }, { line.logprob_mismatch, line["reward/Counter"] })
      assert.is_true(line.grad_norm > 0)
    end
    for _, sample in ipairs(samples_of(first)) do
      assert.same({ role = "user", text = (" From %d."):format(sample.reward) }, sample.turns[1])
    end
    assert.is_true(#python.notes(path, "made") <= 16) -- the second step has the first one's instances
    assert.same(recipes.lines(first.out .. "/metrics.jsonl"), recipes.lines(run(path).out .. "/metrics.jsonl"))
  end)

  for name, code in pairs({
    sleeps = "time.sleep(1000)",
    ["loops in C"] = "sum(range(10**15))",
    ["kills Python"] = "os._exit(1)",
  }) do
    it("whose tool " .. name .. " loses only that episode, and rewards see the others' instances", function()
      local path = python.file(COUNTER:format("random.randrange(1000)"))
      local expected, samples = play(path, "pass"), play(path, code)
      for i = 1, 3 do
        assert.same(expected[i].rewards, samples[i].rewards)
        assert.equal(samples[i].rewards.Counter, samples[i].rewards.values)
      end
      assert.same({ "timeout", nil }, { samples[4].finish, samples[4].reward })
    end)
  end

  it("that does not repeat is never scored from another instance's state", function()
    local samples = play(python.file(COUNTER:format("time.time_ns() % 10**9")), "first('died') and os._exit(1)")
    for _, sample in ipairs(samples) do
      assert.is_true(sample.rewards.values == sample.rewards.Counter or sample.failure ~= nil)
    end
    assert.is_number(samples[4].reward)
  end)

  it("that runs out of tokens still gets its own reward", function()
    local samples = play(python.file(COUNTER:format("10")), "pass", { "--max-new-tokens", "70" })
    assert.same({ "length", 11 }, { samples[1].finish, samples[1].rewards.Counter })
  end)

  it("is refused if a tool has no schema, or there is no reset", function()
    local function load(source)
      return python.job(ROWS, { "--episode", python.file(source) })
    end
    refuses("must have a method `reset`", load, "class Empty: pass")
    local source = "class Mine:\n    def reset(self): pass\n    def go(self, far):\n        'Goes.'"
    refuses('the tool go cannot be shown to the model: its argument "far" has no type hint', load, source)
  end)
end)
