local command = require("support.command")
local files = require("support.files")
local fs = require("rille.base.fs")
local recipes = require("support.recipes")
local rille = require("rille")

local function options(changes)
  local all = { model = "tests/fixtures/models/llama", data = recipes.DATA, reward = { "letters" }, steps = 6 }
  all.lr, all.max_new_tokens, all.batch_size, all.out = 0.01, 6, 2, files.folder()
  for key, value in pairs(changes or {}) do
    all[key] = value
  end
  return all
end

local function weights_in(out)
  return fs.read(out .. "/final/model.safetensors")
end

describe("a run in the background", function()
  local plain

  setup(function()
    rille.async._shared().on_line = function() end
    rille.app.letters = assert(load("local sample = ... " .. recipes.LETTERS))
    plain = recipes.complete("grpo", { steps = 6 }).out
  end)

  teardown(function()
    rille.app.letters, rille.async._shared().on_line = nil, nil
  end)

  it("ends with the command's weights, though it is sampled from all along", function()
    local run, texts = rille.run.spawn("grpo", options()), {}
    while run.status == "running" do
      texts[run:sample("hello", { temperature = 0 })] = true
    end
    assert.equal("finished", run:await())
    assert.is_true(#rille.json.keys(texts) > 1)
    assert.is_true(weights_in(plain) == weights_in(run.options.out))
    assert.equal(recipes.lines(plain .. "/metrics.jsonl")[6].loss, run:latest().loss)
    assert.same({ 6, 6 }, { #run.metrics, run.step })
    assert.equal(3, select("#", run:sample("hello", { n = 3 })))
  end)

  it("stops with a checkpoint, or is cancelled, and resumes to the same weights", function()
    for _, ending in ipairs({ "stop", "cancel" }) do
      local given, letters, calls, run = options({ save_every = 1 }), rille.app.letters, 0, nil
      function rille.app.ending(sample)
        calls = calls + 1
        if calls == 40 then -- in step 3
          run[ending](run)
        end
        return letters(sample)
      end
      given.reward, given.resume = "ending", true
      run = rille.run.spawn("grpo", given)
      assert.same({ "stopped", ending == "stop" and 3 or 2 }, { run:await(), run.step })
      assert.equal("finished", rille.run.spawn("grpo", given):await())
      rille.app.ending = nil
      assert.is_true(weights_in(plain) == weights_in(given.out))
    end
  end)

  it("holds a learning rate against a recipe that sets its own, and keeps its threads to itself", function()
    local threads = rille.threads()
    local run =
      rille.run.spawn("ppo_control", { steps = 2, eval_every = 0, threads = threads + 1, out = files.folder() })
    run:set_lr(0)
    local weight = select(2, rille.nn.parameters(run.model.critic)()):totable()
    run:await()
    assert.same({ 0, threads }, { run:latest().lr, rille.threads() })
    assert.same(weight, select(2, rille.nn.parameters(run.model.critic)()):totable())
    assert.error_matches(function()
      run:sample("hello")
    end, "ppo_control has no language model")
  end)

  it("raises bad options where it is started, and a later failure where it is awaited", function()
    assert.error_matches(function()
      rille.run.spawn("grpo", options({ stepz = 1 }))
    end, "did you mean %-%-steps")
    assert.error_matches(function()
      rille.run.spawn("grpo", options({ reward = print }))
    end, "put that in rille.app")
    local run = rille.run.spawn("grpo", options({ reward = recipes.reward("error('no luck')") }))
    assert.error_matches(function()
      run:await()
    end, "no luck")
    assert.equal("failed", run.status)
  end)

  it("is saved when its script ends, and fails a script that never awaits its failure", function()
    local out = files.folder()
    local code = "run = rille.run.spawn('ppo_control', { steps = 1e6, eval_every = 0, out = %q }) run:await(1)"
    local child = command.run({ "-e", code:format(out) })
    assert.same({ 0, "" }, { child.status, child.stdout })
    local step = child.stderr:match("^ppo_control: interrupted after step (%d+); go on with")
    assert.equal("directory", fs.kind(out .. "/checkpoints/step-" .. step))

    local failing =
      files.write("r.lua", "rille.run.start(rille.run.options(arg, '')) rille.async.sleep(0) error('late')")
    code = "run = rille.run.spawn(%q, { out = %q }) repeat rille.async.sleep(0) until run.status ~= 'running'"
    child = command.run({ "-e", code:format(failing, files.folder()) })
    assert.equal(1, child.status)
    assert.matches("r.lua:1: late", child.stderr)

    local start = "for _ in rille.run.start(rille.run.options(arg, '')):steps() do "
    local wait = "repeat rille.async.sleep(0.005) until %s "
    local until_stopped = "rille.is_in_step = true " .. wait:format("rille.async.interrupt_pending()")
    local paths =
      { files.write("a.lua", start .. wait:format("rille.has_ended and rille.is_in_step") .. "error('early') end") }
    paths[2], out = files.write("b.lua", start .. until_stopped .. "end"), files.folder()
    code = "rille.run.spawn(%q, { out = %q }) rille.run.spawn(%q, { out = %q }) rille.has_ended = true"
    child = command.run({ "-e", code:format(paths[1], files.folder(), paths[2], out) })
    assert.same({ 1, { "step-1" } }, { child.status, fs.list(out .. "/checkpoints") })
  end)
end)
