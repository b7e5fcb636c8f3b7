local files = require("support.files")
local flux = require("support.flux")
local fs = require("rille.base.fs")
local numbers = require("support.numbers")
local python = require("support.python")
local recipes = require("support.recipes")

local LETTERS = "def score(completions, **kwargs):\n%s\n    return [letters(text) for text in completions]\n"

-- A reward of the share of letters, which first does this.
local function reward_after(statements)
  return python.file(LETTERS:format(statements))
end

local function samples_of(run)
  return recipes.lines(run.out .. "/samples.jsonl")
end

local function assert_has(text, ...)
  for _, part in ipairs({ ... }) do
    assert(text:find(part, 1, true), ("no %q in:\n%s"):format(part, text))
  end
end

describe("a Python reward", function()
  local clean
  setup(function()
    clean = recipes.complete("grpo", { reward = reward_after("    pass") })
  end)

  it("sees each step's whole batch, with every column as it was written, and logs", function()
    local data = files.write(
      "rows.jsonl",
      '{"prompt": "a", "n": 1, "x": {"l": [], "o": {}}}\n{"prompt": "b", "n": 1.0, "big": 12345678901234567890123}\n'
    )
    local path = python.file([[
def score(prompts, completions, n, x, big, trainer_state, log_metric, log_extra, **kwargs):
    note("calls", [trainer_state.global_step, trainer_state.max_steps, len(completions)])
    note("rows", sorted(set(map(repr, zip(prompts, n, x, big)))))
    log_metric("mine", 1)
    log_metric("mine", 2)
    log_extra("upper", [prompt.upper() for prompt in prompts])
    return [letters(text) for text in completions]
]])
    local run = recipes.complete("grpo", { reward = path, data = data, ["eval-data"] = data })
    assert.same({ { 0, 2, 2 }, { 0, 2, 16 }, { 1, 2, 16 }, { 2, 2, 2 } }, python.notes(path, "calls"))
    local rows = { "('a', 1, {'l': [], 'o': {}}, None)", "('b', 1.0, None, 12345678901234567890123)" }
    assert.same(rows, python.notes(path, "rows")[2])
    local lines = recipes.lines(run.out .. "/metrics.jsonl")
    assert.same({ 1.5, 1.5 }, { lines[1].eval_mine, lines[2].mine })
    assert.equal(lines[2].reward, lines[2]["reward/score"])
    for _, sample in ipairs(samples_of(run)) do
      assert.equal(sample.prompt:upper(), sample.extra.upper)
    end
  end)

  it("gets the arguments that its decorator takes, and a seeded generator", function()
    local path = python.file([[
import functools, numpy
def batched(function):
    @functools.wraps(function)
    def wrapper(completions, **kwargs):
        note("seen", [sorted(kwargs)[-1], numpy.random.rand()])
        return [function(text) for text in completions]
    return wrapper
@batched
def score(text):
    return letters(text)
]])
    for _ = 1, 2 do
      recipes.assert_same_run(clean.out, recipes.complete("grpo", { reward = path }).out, 2)
    end
    local seen = python.notes(path, "seen")
    assert.same({ "trainer_state", seen[1][2] }, seen[3])
  end)

  it("is told what there is if it wants a missing column or module", function()
    local function error_of(source)
      return recipes.run("grpo", { reward = python.file(source) }).stderr
    end
    assert_has(error_of("def score(completions, solution, **kwargs): pass"), '"solution"', "prompts, completion_ids")
    assert_has(error_of("import no_such_module"), "No module named", "RILLE_PYTHON")
  end)

  it("gets in rille eval what it got in training", function()
    local data = files.write("rows.jsonl", '{"prompt": [{"role": "user", "content": "a"}], "topic": "b"}\n')
    local path = reward_after("    note('prompts', kwargs['prompts'][0])")
    local run = recipes.complete("grpo", { reward = path, data = data, template = "On {topic}", steps = 1 })
    assert.equal(0, require("support.command").run({ "eval", run.out, "--data", data, "--reward", path }).status)
    assert.same({ "On b", "On b" }, python.notes(path, "prompts"))
  end)

  it("may be async, an object or a partial, and give None, NaN or NumPy's values", function()
    local path = python.file([[
import functools, numpy
async def waits(completions, **kwargs):
    await asyncio.sleep(0)
    return [None, float("nan")] + [True] * (len(completions) - 2)
class Scorer:
    async def __call__(self, completions, **kwargs):
        return numpy.arange(len(completions), dtype="float32")
scorer = Scorer()
def scaled(factor, completions):
    return (numpy.int64(factor) for _ in completions)
tripled = functools.partial(scaled, 3)
]])
    local config = ("return { reward = { '%s:waits', '%s:scorer', '%s:tripled' } }"):format(path, path, path)
    local flags = { reward = false, config = files.write("config.lua", config), ["reward-weights"] = "1,2,10" }
    local samples = samples_of(recipes.complete("grpo", flags))
    assert.same({ 30, 32, 35 }, { samples[1].reward, samples[2].reward, samples[3].reward })
    assert.same({ waits = 1, scorer = 2, tripled = 3 }, samples[3].rewards)
  end)

  it("is imported as people write it, and what it prints is only shown", function()
    local path = python.file([[
import argparse, ctypes, dataclasses, multiprocessing, threading
argparse.ArgumentParser().parse_args()
@dataclasses.dataclass
class Text:
    words: "str"
def _share(text):
    return letters(text.words)
def helper(text):
    return Text(text)
def score(completions, **kwargs):
    assert threading.current_thread() is threading.main_thread()
    print('{"id": 2, "result": 0}')
    ctypes.CDLL(None).printf(b"from C\n")
    os.write(2, b"\xff" + b"x" * 200000 + b"\nno line break")
    try:
        input()
    except EOFError:
        pass
    method = "spawn" if first("spawned") else "fork"
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.map(_share, map(helper, completions))
if __name__ == "__main__":
    raise SystemExit("not to be run")
]])
    local run = recipes.complete("grpo", { reward = path })
    assert_has(run.stderr, '{"id": 2, "result": 0}\n', "from C\n", "no line break")
    recipes.assert_same_run(clean.out, run.out, 2)
  end)

  it("may be in a package, or have the name of another module", function()
    local package = files.folder() .. "/tools"
    fs.make_folder(package)
    fs.write(package .. "/__init__.py", "ONE = 1")
    fs.write(package .. "/graded.py", "from . import ONE\ndef one(completions): return [ONE] * len(completions)")
    local other =
      files.write("json.py", "import json\ndef two(completions): return [json.loads('2')] * len(completions)")
    local config = files.write("config.lua", ("return { reward = { %q, %q } }"):format(package .. "/graded.py", other))
    local run = recipes.complete("grpo", { reward = false, config = config, steps = 1 })
    assert.same({ one = 1, two = 2 }, samples_of(run)[1].rewards)
  end)

  it("that raises stops the run after a checkpoint, with its traceback and the row", function()
    local path = reward_after([[
    if kwargs["trainer_state"].global_step == 1 and not os.path.exists(HERE + "/mended"):
        note("prompts", kwargs["prompts"][-1])
        if json.loads(open(HERE + "/prompts").readline()) in kwargs["prompts"]:
            {}["key"] ]])
    local run = recipes.run("grpo", { reward = path .. ":score" })
    local lines = { hello = 2, ["wide world"] = 3, three = 4, ["four more"] = 5, five = 6 }
    local place = ("rille: %s:%d: the reward"):format(recipes.DATA, lines[python.notes(path, "prompts")[1]])
    assert.equal(1, run.status)
    assert_has(run.stderr, "Step 1 is saved", place, 'mine.py", line 6, in score', "KeyError: 'key'")
    assert.is_nil(run.stderr:find("rille_worker"))
    fs.write(path:gsub("mine.py$", "mended"), "")
    recipes.complete("grpo", { reward = path .. ":score", out = run.out, resume = true })
    recipes.assert_same_run(clean.out, run.out, 2)
  end)

  for name, statement in pairs({
    ["sleeps"] = "time.sleep(1000)",
    ["loops in C"] = "sum(range(10**15))",
    ["waits for a program"] = "os.system(f'echo $$ >> {HERE}/ids; exec sleep 1000')",
    ["crashes"] = "os.kill(os.getpid(), signal.SIGSEGV)",
    ["exits"] = "os._exit(0)",
  }) do
    it("that once " .. name .. " is stopped, and loses nothing", function()
      local path = reward_after('    if first("tried"):\n        note("ids", os.getpid())\n        ' .. statement .. [[

    for id in open(HERE + "/ids").read().split():
        note("states", os.path.exists(f"/proc/{id}") and ") Z" not in open(f"/proc/{id}/stat").read())]])
      local run = recipes.complete("grpo", { reward = path, ["reward-timeout"] = 1 })
      recipes.assert_same_run(clean.out, run.out, 2)
      for _, is_running in ipairs(python.notes(path, "states")) do
        assert.is_false(is_running)
      end
    end)
  end

  it("that always dies on one prompt leaves only its group unscored", function()
    local doomed = samples_of(clean)[1].prompt
    local path = reward_after(('    if "%s" in kwargs["prompts"]: os._exit(3)'):format(doomed))
    local run = recipes.complete("grpo", { reward = path, steps = 1, ["reward-retries"] = 1 })
    assert_has(run.stderr, "gave no answer", "ended with status 3")
    for i, sample in ipairs(samples_of(run)) do
      assert.equal(sample.prompt == doomed, sample.failure ~= nil)
      assert.is_true(sample.prompt == doomed or sample.reward == samples_of(clean)[i].reward)
    end
  end)

  it("gets each round of redraws as a batch, and the same random numbers in every run", function()
    local source = [[
import random
def score(prompts, **kwargs):
    note("sizes", len(prompts))
    return [random.random() if prompt in ("hello", "three") else 0 for prompt in prompts]
]]
    local function run(path)
      return recipes.complete("grpo", { reward = path, ["dynamic-sampling"] = true, ["batch-size"] = 5 })
    end
    local path = python.file(source)
    recipes.assert_same_run(run(path).out, run(python.file(source)).out, 2)
    assert.same({ 40, 24 }, { unpack(python.notes(path, "sizes"), 1, 2) })
  end)

  it("gets whole batches while sampling runs ahead", function()
    local path = reward_after('    note("sizes", len(completions))')
    recipes.complete("grpo", { reward = path, steps = 4, ["max-staleness"] = 2 })
    assert.same({ 16, 16, 16, 16 }, python.notes(path, "sizes"))
  end)

  it("gets pictures as Pillow's images", function()
    local path = python.file([[
import numpy
def red(images, prompts, completions, **kwargs):
    assert images is completions and images[0].size == (20, 12) and isinstance(prompts[0], str)
    return [numpy.asarray(image)[:, :, 0].mean() / 255 for image in images]
]])
    local expected = samples_of(flux.complete({ steps = 1 }))
    for i, sample in ipairs(samples_of(flux.complete({ steps = 1, reward = path }))) do
      numbers.close(expected[i].reward, sample.rewards.red, 1e-6)
    end
  end)

  for message, source in pairs({
    ["it defines a, b; say which, as in"] = "def a(completions): pass\ndef b(completions): pass",
    ["it defines no reward"] = "",
    ["No module named 'absent'"] = "import absent",
    ["SyntaxError"] = "def (",
    ["is a class; name an instance"] = "class Reward: pass",
    ["it returned 1 rewards for 16 completions"] = "def a(completions): return [1]",
    ["must return a list with a reward for each completion, not 1.0"] = "def a(completions): return 1.0",
    ["a finite number or None, but is '1'"] = "def a(completions): return ['1'] * len(completions)",
    ["a finite number or None, but is inf"] = "def a(completions): return [1e999] * len(completions)",
    ["SystemExit: 0"] = "def a(completions): sys.exit(0)",
  }) do
    it("is refused with: " .. message, function()
      local run = recipes.run("grpo", { reward = python.file(source) })
      assert.equal(1, run.status)
      assert_has(run.stderr, message)
    end)
  end

  it("names what a file has, if it lacks the name", function()
    assert_has(
      recipes.run("grpo", { reward = reward_after("    pass") .. ":scor" }).stderr,
      'no "scor"; it has',
      "score"
    )
  end)
end)
